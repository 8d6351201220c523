"""The host's side of a volunteer's update, with a mock in place of the GPU.

All of the product's own code runs. The kernels and the bus take no time, and the device's memory is never
touched, so a 7B model fits on any machine.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import torch

from benchmark import table
from benchmark.seven_billion import Shape, Volunteer
from cuda_ops.upload import relay
from pulse_p2p.text import size
from pulse_p2p.updates import sites


class _Kernel:
    def __getitem__(self, _grid: object) -> object:
        return lambda *_, **__: None


@contextmanager
def _mock_gpu() -> Iterator[list[int]]:
    """Yields the sizes that are pinned."""
    pinned: list[int] = []
    first_wrong = sites.Sites.first_wrong

    def pin(count: int, dtype: torch.dtype) -> torch.Tensor:
        pinned.append(count * dtype.itemsize)
        return torch.zeros(count, dtype=dtype)

    def upload(tensor: torch.Tensor, _device: torch.device) -> torch.Tensor:
        if not hasattr(tensor, "is_uploaded"):
            relay(tensor, torch.empty_like(tensor, device="meta"))
            vars(tensor := tensor.detach())["is_uploaded"] = True
        return tensor

    kernels = mock.Mock(scatter_kernel=_Kernel(), checksum_kernel=_Kernel())
    with ExitStack() as stack:
        enter = stack.enter_context
        sys.modules["cuda_ops.kernels"] = kernels  # patch.dict would also undo every import meanwhile
        stack.callback(sys.modules.pop, "cuda_ops.kernels")
        for module in ("cuda_ops.scatter", "cuda_ops.checksum"):
            enter(mock.patch.object(sys.modules[module], "use_kernel", lambda *_: True))
        enter(mock.patch("cuda_ops.upload.pinned", pin))
        enter(mock.patch("cuda_ops.changes.upload", upload))
        enter(mock.patch("torch.cuda.current_stream", mock.Mock()))
        enter(mock.patch("pulse_p2p.updates.binding.spare_memory", lambda _: sys.maxsize))
        enter(mock.patch.object(sites, "is_on_host", lambda _: False))
        enter(mock.patch.object(sites.Sites, "first_wrong", lambda *given: first_wrong(*given) and None))
        yield pinned


def report(_work: Path) -> None:
    table.heading(
        "weights",
        "blocks",
        "packing and upload, while the engine generates",
        "the host's part of the pause",
        "the same, if there was no room to upload ahead",
        "pinned",
    )
    with _mock_gpu() as pinned:
        for shape in (Shape(layers=3, vocabulary=11000), Shape()):
            with mock.patch.object(torch.Tensor, "copy_", lambda tensor, _: tensor):
                volunteer = Volunteer(shape.module("cpu"))
            _, unprepared = volunteer.time()
            volunteer.feed.stage = partial(
                volunteer.feed._bindings[volunteer.model].upload, device=torch.device("cpu")
            )
            before, pause = volunteer.time()
            table.row(
                f"{shape.count / 1e9:.1f} billion",
                f"{len(volunteer.layout.blocks):,}",
                f"{before:.0f} ms",
                f"**{pause:.1f} ms**",
                f"{unprepared:.0f} ms",
                size(sum(pinned)),
            )
