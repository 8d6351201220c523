"""A copy of the last version on the trainer's GPU, so that only changes cross to the host.

The copy is a convenience that training must never pay for. Unless it is asked for, it is made only once
training has shown how much memory it needs, and is given up as soon as that need comes near it.

With the copy, nothing compares the replica with the model, so damage to the replica would be signed for
ever. Each capture therefore carries the copy's checksums, which the replica has to match.
"""

import logging
import math
from collections import Counter
from collections.abc import Iterator

import numpy as np
import torch

import cuda_ops
from pulse_p2p.checkpoints.devices import STEPS_TO_SEE, spare_memory, wait_for
from pulse_p2p.checkpoints.source import Source
from pulse_p2p.checkpoints.tensors import TORCH_DTYPES, TensorSource, to_numpy, to_torch
from pulse_p2p.codec.change import Change
from pulse_p2p.records.layout import SCALES, Block, Layout, TensorSpec
from pulse_p2p.text import size
from pulse_p2p.weights.capture import Capture, Witness
from pulse_p2p.weights.replica import Replica

log = logging.getLogger(__name__)


class GpuCopy:
    def __init__(self, wanted: bool | None) -> None:
        """With None, it is kept while there is room."""
        self._wanted = wanted
        self._blocks: list[torch.Tensor] = []
        self._whole: dict[str, torch.Tensor] = {}  # the codes and the scales, of which those are views
        self._holds: Capture | None = None
        self._base = 0  # the version that it differs from
        self._steps = 0  # captures that have shown training at work
        self._last: tuple[int, int] | None = None  # the base and the number of changes of the last capture
        self._spare: dict[torch.device, float] = {}  # the least seen, since a trainer may reset torch's peak

    def capture(
        self, source: TensorSource, replica: Replica, version: int, published: Source | None = None
    ) -> Capture:
        """As `Capture.take`. `published` is `source` on the 8-bit grid, if it is to be."""
        published = published or source
        held, self._holds = self._holds, None  # an error below leaves the copy half written
        # A capture that never became a version is a step that merges with this one.
        merging = bool(held and held.version is None and self._base == version and not held.fresh)
        self._base = version
        if self._wanted is None and self._blocks and not self._has_room(source, published.layout, 1):
            self._give_up()
        if (
            held
            and (merging or held.version == version)
            and held.layout == published.layout
            and self._is_beside(source, held)
        ):
            try:
                self._holds = self._diff(source, replica, held, merging)
                return self._holds
            except torch.OutOfMemoryError:
                self._give_up()
        self._blocks, self._whole = [], {}
        capture = Capture.take(published, replica, version)
        self._count(capture, version)
        if self._wanted or (
            self._wanted is None
            and self._has_room(source, published.layout, 2)
            and self._steps >= STEPS_TO_SEE
        ):
            self._make(source, capture)
        return capture

    def _diff(self, source: TensorSource, replica: Replica, last: Capture, merging: bool) -> Capture:
        changes = {}
        for block, indices, values in self._changes(source, last.layout):
            change, old = Change(indices.numpy(), to_numpy(values)), replica.read(block)
            if merging:
                change = last.changes[block.key].then(change, old)
            changes[block.key] = change.compact(old)
        witness = Witness(cuda_ops.checksum(self._blocks), self._read)
        return Capture(last.layout, replica, changes, frozenset(), {}, witness=witness)

    def _changes(
        self, source: TensorSource, layout: Layout
    ) -> Iterator[tuple[Block, torch.Tensor, torch.Tensor]]:
        all_scales = self._whole[SCALES].clone() if layout.is_on_grid else torch.empty(0)
        for spec in (spec for spec in layout.tensors if spec.is_codes):
            groups = source.on_device(whole := Block(spec, 0, spec.count)).view(-1, layout.group_in(spec))
            held, codes = layout.scales_of(whole), self._whole[spec.name].view(groups.shape)
            scales = all_scales[held.start : held.stop].to(codes.device)
            indices, values = cuda_ops.grid_diff(groups, codes, scales, TORCH_DTYPES[spec.served.dtype])
            all_scales[held.start : held.stop] = scales
            blocks = spec.blocks()
            cuts = torch.searchsorted(
                indices, torch.tensor([block.stop for block in blocks[:-1]], dtype=torch.int64)
            )
            for block, own, new in zip(
                blocks, indices.tensor_split(cuts), values.tensor_split(cuts), strict=True
            ):
                yield block, (own - block.start).int(), new
        others = [
            pair for pair in zip(layout.blocks, self._blocks, strict=True) if not pair[0].tensor.is_codes
        ]
        pairs = (
            (all_scales[b.start : b.stop] if b.tensor.name == SCALES else source.on_device(b), copy)
            for b, copy in others
        )
        for (block, _), found in zip(others, cuda_ops.diff(pairs), strict=True):
            yield block, *found

    def _read(self, place: int) -> np.ndarray | None:
        return to_numpy(self._blocks[place].to("cpu", copy=True)) if place < len(self._blocks) else None

    def _make(self, source: TensorSource, capture: Capture) -> None:
        try:
            self._blocks = [
                copy for spec in capture.layout.tensors for copy in self._copies(source, capture, spec)
            ]
        except torch.OutOfMemoryError:
            self._give_up()
            return
        wait_for(self._blocks)
        self._holds = capture
        log.info(
            "Keeping a copy of the weights (%s) beside the model, to find changes there.",
            size(capture.layout.nbytes),
        )

    def _copies(self, source: TensorSource, capture: Capture, spec: TensorSpec) -> list[torch.Tensor]:
        """Of its blocks. All the scales lie beside the first codes."""
        blocks, layout = spec.blocks(), capture.layout
        if not (spec.is_codes or (spec.name == SCALES and layout.is_on_grid)):
            return [source.on_device(block).to(TORCH_DTYPES[spec.dtype], copy=True) for block in blocks]
        device = source.device(spec if spec.is_codes else next(s for s in layout.tensors if s.is_codes))
        self._whole[spec.name] = whole = torch.empty(
            spec.count, dtype=TORCH_DTYPES[spec.file_dtype], device=device
        )
        for block in blocks:
            whole[block.start : block.stop] = to_torch(capture.read(block), spec.file_dtype)
        return [whole[block.start : block.stop] for block in blocks]

    def _give_up(self) -> None:
        self._wanted, self._blocks, self._whole = False, [], {}
        log.warning("GPU memory is short, so no copy of the weights is kept there. Publishing takes longer.")

    def _count(self, capture: Capture, version: int) -> None:
        """An evaluation publishes too, but changes nothing."""
        changed = sum(len(change.values) for change in capture.changes.values())
        self._steps += bool(changed and not capture.fresh and (version, changed) != self._last)
        self._last = version, changed

    def _has_room(self, source: TensorSource, layout: Layout, copies: int) -> bool:
        needs: Counter[torch.device] = Counter()
        for spec in source.layout.tensors:
            needs[source.device(spec)] += layout.specs[spec.name].nbytes
        self._spare = {each: min(spare_memory(each), self._spare.get(each, math.inf)) for each in needs}
        return all(copies * need <= self._spare[device] for device, need in needs.items())

    def _is_beside(self, source: TensorSource, held: Capture) -> bool:
        if len(self._blocks) != len(held.layout.blocks):
            return False
        blocks = zip(held.layout.blocks, self._blocks, strict=True)
        return all(
            source.device(block.tensor) == copy.device
            for block, copy in blocks
            if block.tensor.name != SCALES
        )
