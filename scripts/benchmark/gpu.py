"""Times the trainer's diff and a volunteer's update on this machine's GPU. `scripts/check-gpu.sh` runs it."""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace

import torch

import cuda_ops
from benchmark import table
from benchmark.seven_billion import CHANGED, ROUNDS, Shape, Volunteer, timed
from cuda_ops.changes import as_bits
from pulse_p2p.checkpoints.cast import Cast
from pulse_p2p.checkpoints.tensors import TensorSource, named_tensors, to_numpy
from pulse_p2p.machine import free_memory
from pulse_p2p.text import size
from pulse_p2p.weights.capture import Capture
from pulse_p2p.weights.mirror import Mirror
from pulse_p2p.weights.replica import Replica

_PAUSE_MS, _PINNED_BYTES = 50, 256 * 10**6
_TRAINER_ROUNDS = 3
_TINY = Shape(layers=2, width=64, inner=96, vocabulary=500)


class Bench:
    def __init__(self, device: torch.device, shape: Shape) -> None:
        self.device, self.shape, self.missed = device, shape, False

    def volunteer(self) -> None:
        volunteer = Volunteer(self._fitting(2.4).module(self.device))
        self._heading("volunteer", volunteer.layout.count)
        _, unprepared = volunteer.time(self._finish)
        volunteer.feed.upload_to = self.device
        before, pause = volunteer.time(self._finish)
        self._row("packing and upload, while the engine generates", before)
        self._row("the engine's pause: scatter and checksums", pause, pause <= _PAUSE_MS, f"{_PAUSE_MS} ms")
        self._row("the pause if there was no room to upload ahead", unprepared)

        volunteer.feed.follow(self, volunteer.version)
        volunteer.receive()
        (changes,) = volunteer.feed.changes(self, volunteer.version) or []
        near, tensors = changes.to(self.device), named_tensors(volunteer.model)
        pieces = [
            (
                tensors[name].view(-1),
                near.indices[run.start : run.stop].long(),
                near.values[run.start : run.stop],
            )
            for name, (run,) in near.runs.items()
        ]
        theirs = self._median(lambda: [tensor.index_copy_(0, at, values) for tensor, at, values in pieces])
        ours = self._median(lambda: cuda_ops.scatter(near, tensors.items()))
        self._row("`index_copy_` on each tensor, from the GPU's memory", theirs)
        self._row("the scatter alone, likewise", ours, ours < theirs, "less than that")
        self._row("the checksums alone", self._median(lambda: cuda_ops.checksum(list(tensors.values()))))
        volunteer.update()
        if self.device.type == "cuda":
            pinned = torch.cuda.memory.host_memory_stats().get("allocated_bytes.peak")
            shown = "unknown" if pinned is None else size(pinned)
            self._row("pinned memory", shown, None if pinned is None else pinned <= _PINNED_BYTES, "256 MB")

    @torch.no_grad()
    def trainer(self) -> None:
        model, replica, mirror = (
            self._fitting(6.6).module(self.device, torch.float32),
            Replica(),
            Mirror(True),
        )
        for tensor in model.parameters():
            tensor.normal_(0, 0.02)
        version = 1
        mirror.capture(TensorSource(model, Cast("BF16")), replica, 0).commit(version)
        self._heading("trainer, fp32 to bf16", replica.layout.count)

        def publish() -> tuple[float, Capture]:
            for tensor in model.parameters():
                tensor.mul_(torch.rand_like(tensor).lt_(CHANGED).mul_(0.02).add_(1))
            self._finish()
            start = time.perf_counter()
            capture = mirror.capture(TensorSource(model, Cast("BF16")), replica, version)
            return 1000 * (time.perf_counter() - start), capture

        rounds = []
        for _ in range(_TRAINER_ROUNDS + 1):
            (first, _), (merged, capture) = publish(), publish()
            rounds.append((first, merged, timed(capture.mend, self._finish)))
            if capture.fresh:
                raise RuntimeError("The changes that the GPU found do not lead to its own checksums.")
            capture.commit(version := version + 1)
        first, merged, checked = map(statistics.median, zip(*rounds[1:], strict=True))
        self._row("`publish` holds up training", first)
        self._row("the same, for a step that merges with one that waits", merged)
        self._row("checking the replica, in the background", checked)
        for name, master in named_tensors(model).items():
            wanted = to_numpy(as_bits(master.bfloat16()).view(-1).cpu())
            if (replica.tensor(replica.layout.specs[name]) != wanted).any():
                raise RuntimeError(f"The replica's {name} is not the model's.")

    def _fitting(self, device_bytes: float) -> Shape:
        """With as many layers as there is room for, at this many bytes a weight."""
        shape, most = self.shape, free_memory() / 2.6
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
            most = min(most, (torch.cuda.mem_get_info(self.device)[0] - 2e9) / device_bytes)
        while shape.layers > 1 and shape.count > most:
            shape = replace(shape, layers=shape.layers - 1)
        if shape != self.shape:
            print(f"\nOnly {shape.layers} of the {self.shape.layers} layers fit. The targets are for all.")
        return shape

    def _finish(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def _median(self, work: Callable[[], object]) -> float:
        return statistics.median([timed(work, self._finish) for _ in range(ROUNDS + 1)][1:])

    def _heading(self, role: str, count: int) -> None:
        table.heading(f"{role}: {count / 1e9:.3g} billion weights, {CHANGED:.0%} changed", "median", "target")

    def _row(self, label: str, figure: float | str, is_met: bool | None = None, target: str = "") -> None:
        is_judged = is_met is not None and self.device.type == "cuda"
        self.missed |= is_judged and not is_met
        verdict = f"{target}: {'met' if is_met else 'MISSED'}" if is_judged else ""
        table.row(label, figure if isinstance(figure, str) else f"{figure:.1f} ms", verdict)


def main() -> int:
    argparse.ArgumentParser(prog="python -m benchmark.gpu", description=__doc__).parse_args()
    if torch.cuda.is_available():
        bench = Bench(torch.device("cuda", torch.cuda.current_device()), Shape())
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    elif os.environ.get("TRITON_INTERPRET") == "1":
        bench = Bench(torch.device("cpu"), _TINY)
        print("No GPU: a tiny model on the CPU, whose times say nothing about one.")
    else:
        sys.exit("Error: torch sees no GPU.")
    bench.volunteer()
    bench.trainer()
    return int(bench.missed)


if __name__ == "__main__":
    sys.exit(main())
