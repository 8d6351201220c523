"""`python -m cuda_ops`: checks the kernels on this machine's GPU, and times them beside torch's own ways."""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator

import torch

import cuda_ops
from cuda_ops.changes import as_bits

_SPAN = 1 << 21  # a block of bf16, which is how changes arrive
_TENSORS = 200  # about as many matrices as a 7B model has
_TARGET_MS = 50

_Pair = tuple[torch.Tensor, torch.Tensor]


class Bench:
    """Random bf16 tensors, and new values at random places in them."""

    def __init__(self, device: torch.device, elements: int, tensors: int, share: float, repeats: int) -> None:
        self.device, self.repeats, self.wrong = device, repeats, False
        torch.manual_seed(0)
        size = elements // tensors
        self.old = {str(n): torch.randn(size, device=device).mul_(0.02).bfloat16() for n in range(tensors)}
        self.live = {name: tensor.clone() for name, tensor in self.old.items()}
        self.flat: dict[str, _Pair] = {}
        parts = []
        for name, tensor in self.old.items():
            indices = torch.nonzero(torch.rand(size, device=device) < share)[:, 0]
            values = (as_bits(tensor)[indices] + 1).view(torch.bfloat16).cpu()
            indices = indices.cpu()
            self.flat[name] = self._pinned(indices), self._pinned(values)
            for start in range(0, size, _SPAN):
                first, last = torch.searchsorted(indices, torch.tensor([start, start + _SPAN])).tolist()
                parts.append((name, start, (indices[first:last] - start).int(), values[first:last]))
        self.changes = cuda_ops.pack(parts, pin=device.type == "cuda")

    def run(self) -> None:
        ours = self.time("scatter, with upload", self.scatter, self.restore)
        self.check("scatter", all(self._equal(self.live[name], self._expected(name)) for name in self.old))
        theirs = self.time("index_copy_ per tensor, with upload", self.index_copy, self.restore)

        tensors = list(self.live.values())
        summed = self.time("checksum", lambda: cuda_ops.checksum(tensors, kernel=True))
        self.check(
            "checksum", cuda_ops.checksum(tensors, kernel=True) == cuda_ops.checksum(tensors, kernel=False)
        )

        # The live tensors now hold the new weights. A trainer's are fp32; there is room for one of those.
        wide = next(iter(self.live.values())).float()
        spare = torch.empty_like(wide, dtype=torch.bfloat16)
        reset = lambda: spare.copy_(self.old["0"])  # noqa: E731
        self.time("diff of one fp32 tensor, with download", lambda: self.diff(wide, spare), reset)
        self.time("cast and nonzero, with download", lambda: self.nonzero(wide, spare), reset)
        reset()
        found, (indices, values) = self.diff(wide, spare), self.flat["0"]
        self.check(
            "diff",
            torch.equal(found[0], indices)
            and self._equal(found[1], values)
            and self._equal(spare, self.live["0"]),
        )
        self.time("device copy of all weights", self.restore)
        if self.device.type == "cuda":
            print(f"Scatter and checksum take {ours + summed:.1f} ms; the target for 7B is {_TARGET_MS} ms.")
            print(f"The scatter is {theirs / ours:.2f} times as fast as index_copy_; the target is above 1.")

    def scatter(self) -> None:
        cuda_ops.scatter(self.changes, self.live.items(), kernel=True)

    def index_copy(self) -> None:
        for name, parts in self.flat.items():
            self.live[name].index_copy_(0, *(part.to(self.device, non_blocking=True) for part in parts))

    def restore(self) -> None:
        for name, tensor in self.old.items():
            self.live[name].copy_(tensor)

    def diff(self, new: torch.Tensor, old: torch.Tensor) -> _Pair:
        found = list(cuda_ops.diff(zip(new.split(_SPAN), old.split(_SPAN), strict=True), kernel=True))
        indices = [indices.long() + place * _SPAN for place, (indices, _) in enumerate(found)]
        return torch.cat(indices), torch.cat([values for _, values in found])

    def nonzero(self, new: torch.Tensor, old: torch.Tensor) -> _Pair:
        cast = new.bfloat16()
        indices = torch.nonzero(as_bits(cast) != as_bits(old))[:, 0]
        old[indices] = values = cast[indices]
        return indices.cpu(), values.cpu()

    def time(
        self, label: str, work: Callable[[], object], before: Callable[[], object] = lambda: None
    ) -> float:
        """The median in milliseconds, after one run that compiles."""
        milliseconds = statistics.median(list(self._times(work, before))[1:])
        print(f"{label:<42}{milliseconds:10.2f} ms", flush=True)
        return milliseconds

    def check(self, label: str, right: bool) -> None:
        self.wrong |= not right
        print(f"{label + ' against torch':<42}{'right' if right else 'WRONG':>10}", flush=True)

    def _times(self, work: Callable[[], object], before: Callable[[], object]) -> Iterator[float]:
        finish = torch.cuda.synchronize if self.device.type == "cuda" else lambda: None
        for _ in range(self.repeats + 1):
            before()
            finish()
            start = time.perf_counter()
            work()
            finish()
            yield 1000 * (time.perf_counter() - start)

    def _expected(self, name: str) -> torch.Tensor:
        return self.old[name].index_copy(0, *(part.to(self.device) for part in self.flat[name]))

    def _pinned(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.pin_memory() if self.device.type == "cuda" else tensor

    @staticmethod
    def _equal(one: torch.Tensor, other: torch.Tensor) -> bool:
        return torch.equal(as_bits(one), as_bits(other))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m cuda_ops", description=__doc__)
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    parameters, tensors = (1e5, 4) if interpreted else (7e9, _TENSORS)
    parser.add_argument(
        "--parameters", type=float, default=parameters, help="needs 4 bytes of GPU memory for each"
    )
    parser.add_argument("--tensors", type=int, default=tensors)
    parser.add_argument("--share", type=float, default=0.01, help="of the weights that change")
    parser.add_argument("--repeats", type=int, default=10)
    options = parser.parse_args()
    if not (options.parameters >= options.tensors >= 1 and options.repeats >= 1 and 0 <= options.share <= 1):
        parser.error("counts must be at least 1, with a parameter for each tensor, and the share from 0 to 1")
    if interpreted:
        device, where = torch.device("cpu"), "Triton's interpreter, whose times say nothing about a GPU"
    elif torch.cuda.is_available():
        device, where = torch.device("cuda"), torch.cuda.get_device_name()
        if 4.3 * options.parameters > (free := torch.cuda.mem_get_info()[0]):
            sys.exit(f"Error: {free / 1e9:.0f} GB of GPU memory is free. Try --parameters {free / 5:.1e}.")
    else:
        sys.exit("Error: torch sees no GPU. To check the kernels without one, set TRITON_INTERPRET=1.")
    print(
        f"{options.parameters:.3g} bf16 weights, {options.share:.1%} changed,"
        f" torch {torch.__version__}, on {where}"
    )
    bench = Bench(device, int(options.parameters), options.tensors, options.share, options.repeats)
    bench.run()
    return int(bench.wrong)


if __name__ == "__main__":
    sys.exit(main())
