"""Where a range of a stored tensor lies in llama.cpp's, and in what form."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pulse_p2p.codec import checksum
from pulse_p2p.codec.change import bits_dtype
from pulse_p2p.records.layout import GROUP, Block

Q8_0, F32 = "Q8_0", "F32"
_GROUP_BYTES = 2 + GROUP  # its scale, and then its codes


@dataclass(frozen=True)
class Target:
    """One of llama.cpp's tensors."""

    name: str
    kind: str  # `Q8_0`, or a dtype

    def nbytes(self, count: int) -> int:
        return count // GROUP * _GROUP_BYTES if self.kind == Q8_0 else count * (4 if self.kind == F32 else 2)


@dataclass(frozen=True)
class Slot:
    """Whole rows. `raw` is always the slot's own bytes in its target."""

    source: Block
    first_scale: int  # of its codes, if it has any
    target: Target
    offset: int  # in bytes
    head: int = 0  # rows whose two halves llama.cpp interleaves, as it rotates neighbouring pairs

    @cached_property
    def nbytes(self) -> int:
        return self.target.nbytes(self.source.count)

    def fill(self, raw: np.ndarray, bits: np.ndarray, scales: np.ndarray | None) -> None:
        if scales is not None:
            groups = np.empty(len(scales), [("scale", "<u2"), ("codes", f"V{GROUP}")])
            groups["scale"], groups["codes"] = scales, bits.view(f"V{GROUP}")
        held = (self._widened(bits) if scales is None else groups).view(np.uint8)
        rows = self._in_order(raw)
        rows[:] = held.reshape(rows.shape)

    def write(self, raw: np.ndarray, positions: np.ndarray, values: np.ndarray) -> None:
        """`positions` count from the slot's start."""
        positions = self._moved(positions, self._width)
        if self.target.kind == Q8_0:
            raw[positions + 2 * (positions // GROUP + 1)] = values
        else:
            wide = self._widened(values)
            raw.view(wide.dtype)[positions] = wide

    def write_scales(self, raw: np.ndarray, groups: np.ndarray, scales: np.ndarray) -> None:
        raw.view(np.uint16)[self._moved(groups, self._width // GROUP) * (_GROUP_BYTES // 2)] = scales

    def sums(self, raw: np.ndarray) -> tuple[int, int]:
        """What it adds to the checksums of its stored tensor and of the scales."""
        raw, spec = self._in_order(raw).reshape(-1), self.source.tensor
        if self.target.kind == Q8_0:
            return checksum.of_groups(raw, self.source.start, self.first_scale)
        if self.target.kind != spec.dtype:
            wide = raw.view(np.uint32)
            raw = (wide >> 16).astype(np.uint16) if spec.dtype == "BF16" else raw.view("f4").astype("f2")
        return checksum.of(raw.view(bits_dtype(spec.width)), self.source.start), 0

    @property
    def _width(self) -> int:
        """Of a row, which in a bias is one element."""
        return self.source.tensor.shape[-1] if len(self.source.tensor.shape) > 1 else 1

    def _widened(self, bits: np.ndarray) -> np.ndarray:
        dtype = self.source.tensor.dtype
        if self.target.kind == dtype:
            return bits
        return (
            bits.astype(np.uint32) << 16 if dtype == "BF16" else bits.view("f2").astype("f4").view(np.uint32)
        )

    def _in_order(self, raw: np.ndarray) -> np.ndarray:
        """A view with the rows as they are stored."""
        if not self.head:
            return raw
        return raw.reshape(-1, self.head // 2, 2, self.target.nbytes(self._width)).swapaxes(1, 2)

    def _moved(self, positions: np.ndarray, width: int) -> np.ndarray:
        if not self.head:
            return positions
        within = positions // width % self.head
        half, pair = np.divmod(within, self.head // 2)
        return positions + (2 * pair + half - within) * width
