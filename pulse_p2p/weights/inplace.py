"""`pulse_p2p.diff` and `pulse_p2p.apply`: patches between tensors in memory."""

import io
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import torch

import cuda_ops
from pulse_p2p.checkpoints.devices import wait_for
from pulse_p2p.checkpoints.tensors import (
    TensorSource,
    Weights,
    elements,
    flat_bits,
    is_on_host,
    named_tensors,
    to_numpy,
    to_torch,
)
from pulse_p2p.codec import pool, segment
from pulse_p2p.codec.change import Change
from pulse_p2p.codec.patchfile import PatchReader
from pulse_p2p.errors import BadPatch, LayoutChanged, Malformed, WrongBase
from pulse_p2p.records.layout import Block
from pulse_p2p.text import plain
from pulse_p2p.updates.targets import match, overlapping
from pulse_p2p.weights.patching import blame, write_patch


def diff(old: Weights, new: Weights, *, threads: int | None = None) -> bytes:
    """The patch that turns `old` into `new`, bit for bit. Each is a module or a mapping of tensors."""
    out = io.BytesIO()
    before, after = (TensorSource(named_tensors(each)) for each in (old, new))
    write_patch(before, after, out, threads=threads, streaming=False)
    return out.getvalue()


def apply(tensors: Weights, patch: bytes, *, threads: int | None = None) -> None:
    """Patches `tensors` in place, on any device. On any error, nothing has changed.

    Raises `BadPatch`, `WrongBase` or `LayoutChanged`.
    """
    if not isinstance(patch, bytes | bytearray | memoryview):
        raise BadPatch(f"A patch is bytes, not {type(patch).__name__}. Read the file first.")
    reader = PatchReader(io.BytesIO(patch))
    layout = reader.header.layout
    targets = match(layout, named_tensors(tensors), cast=False)
    wait_for(tensor for _, tensor in targets)
    segments = defaultdict(list)
    for block, coded in zip(layout.blocks, reader.segments(), strict=True):
        segments[block.tensor.name].append((block, coded))

    shared = overlapping([tensor for _, tensor in targets])
    parts = []
    for place, (name, tensor) in enumerate(targets):
        parts += [_BlockPatch(tensor, block, coded, place in shared) for block, coded in segments[name]]
    staged = [part for part in parts if not part.direct]
    try:
        pool.run(_BlockPatch.patch, parts, threads)
        _scatter((part, part.change) for part in staged)
        for part in staged:
            part.check_shared()
    except BaseException:
        for part in parts:
            if part.direct and part.undo:
                part.undo.write(part.read())
        if all(part.undo for part in parts):
            _scatter((part, part.undo) for part in staged)
        raise


class _BlockPatch:
    """One block of one tensor. A direct one is patched where it lies, while it is in cache.

    The others (on a device, strided, or sharing memory) are patched in a copy, and their changes are written
    once every block has passed its check. Those are new bits rather than steps, so writing one twice is safe.
    """

    def __init__(self, tensor: torch.Tensor, block: Block, coded: bytes, shared: bool) -> None:
        self.tensor, self.block, self.direct = tensor, block, is_on_host(tensor) and not shared
        self._coded, self._shared = coded, shared
        self.change: Change | None = None
        self.undo: Change | None = None

    def read(self) -> np.ndarray:
        if self.direct:
            return flat_bits(self.tensor)[self.block.start : self.block.stop]
        return to_numpy(elements(self.tensor, self.block.start, self.block.stop).to("cpu", copy=True))

    def patch(self) -> None:
        try:
            bits = self.read()
            change, self.undo = segment.decode(bits, self._coded, self.block.tensor.dtype)
            change.write(bits)
            segment.check(bits, self._coded)
        except (WrongBase, Malformed) as error:
            raise blame(self.block, error) from None
        if not self.direct:
            self.change = change

    def check_shared(self) -> None:
        if self._shared and not segment.matches(self.read(), self._coded):
            raise LayoutChanged(
                f"{plain(self.block.tensor.name)} shares memory with another tensor here,"
                " but the patch gives them different values. Untie them first."
            )


def _scatter(changes: Iterable[tuple[_BlockPatch, Change | None]]) -> None:
    by_dtype, targets = defaultdict(list), {}
    for part, change in changes:
        if change is not None and len(change.values):
            name, dtype = str(id(part.tensor)), part.block.tensor.dtype
            indices, values = torch.from_numpy(change.all_positions()), to_torch(change.values, dtype)
            by_dtype[dtype].append((name, part.block.start, indices, values))
            targets[name] = part.tensor
    for parts in by_dtype.values():
        cuda_ops.scatter(cuda_ops.pack(parts), targets.items())
