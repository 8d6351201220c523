"""The names, dtypes, shapes and ties of a model's tensors, and their division into blocks."""

import math
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Annotated

from pulse_p2p.errors import Malformed
from pulse_p2p.limits import (
    BLOCK_BYTES,
    MAX_BLOCKS,
    MAX_DIMENSIONS,
    MAX_LAYOUT_BYTES,
    MAX_TENSOR_NAME,
    MAX_TENSORS,
)
from pulse_p2p.records import blobs, wire
from pulse_p2p.records.wire import Length, appended
from pulse_p2p.text import plain

FORMAT = 1
ROWS_FORMAT, GRID_FORMAT = 2, 3  # of a layout with codes: with a scale for each row, and for each group
GROUP = 32  # codes with one fp16 scale, as in llama.cpp's Q8_0

# Dtypes go by their safetensors names: the width in bytes, and torch's name.
DTYPES: dict[str, tuple[int, str]] = {
    "BOOL": (1, "bool"),
    "U8": (1, "uint8"),
    "I8": (1, "int8"),
    "F8_E4M3": (1, "float8_e4m3fn"),
    "F8_E4M3FNUZ": (1, "float8_e4m3fnuz"),
    "F8_E5M2": (1, "float8_e5m2"),
    "F8_E5M2FNUZ": (1, "float8_e5m2fnuz"),
    "F8_E8M0": (1, "float8_e8m0fnu"),
    "U16": (2, "uint16"),
    "I16": (2, "int16"),
    "F16": (2, "float16"),
    "BF16": (2, "bfloat16"),
    "U32": (4, "uint32"),
    "I32": (4, "int32"),
    "F32": (4, "float32"),
    "U64": (8, "uint64"),
    "I64": (8, "int64"),
    "F64": (8, "float64"),
    "C64": (8, "complex64"),
}

# Tensors of 8-bit codes, each with the dtype that it is served in. Another has all their scales.
GRID_DTYPES = {"Q8_BF16": "BF16", "Q8_F16": "F16"}
SCALES = "#scales"

_Name = Annotated[str, Length(MAX_TENSOR_NAME)]


@dataclass(frozen=True)
class TensorSpec:
    name: _Name
    dtype: str
    shape: Annotated[tuple[int, ...], Length(MAX_DIMENSIONS)]

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES and not self.is_codes:
            raise Malformed(f"tensor {plain(self.name)} has the unsupported dtype {plain(self.dtype, 20)}")

    @property
    def width(self) -> int:
        return DTYPES[self.file_dtype][0]

    @property
    def is_codes(self) -> bool:
        return self.dtype in GRID_DTYPES

    @property
    def file_dtype(self) -> str:
        """As safetensors knows it."""
        return "I8" if self.is_codes else self.dtype

    @property
    def served(self) -> "TensorSpec":
        return TensorSpec(self.name, GRID_DTYPES[self.dtype], self.shape) if self.is_codes else self

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.count * self.width

    def blocks(self) -> list["Block"]:
        return Block(self, 0, self.count).touched()


@dataclass(frozen=True)
class Block:
    """The elements `start` to `stop` of a tensor, in row-major order."""

    tensor: TensorSpec
    start: int
    stop: int

    @property
    def count(self) -> int:
        return self.stop - self.start

    @property
    def nbytes(self) -> int:
        return self.count * self.tensor.width

    def touched(self) -> list["Block"]:
        """For any range: those of its tensor's `blocks` that it has a part of."""
        step, count = BLOCK_BYTES // self.tensor.width, self.tensor.count
        starts = range(self.start // step * step, self.stop, step)
        return [Block(self.tensor, start, min(start + step, count)) for start in starts]

    @cached_property
    def key(self) -> bytes:
        """Names the block in every layout that has this tensor."""
        return blobs.hash_of(wire.pack(self))[:16]


@dataclass(frozen=True)
class Tie:
    """`alias` is another name for the tensor `target`."""

    alias: _Name
    target: _Name


@dataclass(frozen=True)
class Layout:
    format: int
    tensors: Annotated[tuple[TensorSpec, ...], Length(MAX_TENSORS)]
    ties: Annotated[tuple[Tie, ...], Length(MAX_TENSORS)]
    group: int = appended(0)  # codes that share a scale; 0 for a whole row

    def __post_init__(self) -> None:
        stored = {spec.name for spec in self.tensors}
        if any(tie.target not in stored for tie in self.ties):
            raise Malformed("the layout ties a name to a tensor that it does not have")
        if len(self.specs) != len(self.tensors) + len(self.ties) or "__metadata__" in self.specs:
            raise Malformed("the layout repeats a name, or uses a reserved one")
        if sum(-(-spec.nbytes // BLOCK_BYTES) for spec in self.tensors) > MAX_BLOCKS:
            raise Malformed(f"the layout has over {MAX_BLOCKS} blocks")
        codes = [spec for spec in self.tensors if spec.is_codes]
        is_even = all(s.shape and s.count and not s.shape[-1] % (self.group or 1) for s in codes)
        if (
            not is_even
            or self.group not in (0, GROUP * bool(codes))
            or self.format != _format(codes, self.group)
        ):
            raise Malformed("the layout's codes do not fit its format")
        if codes and (
            self.specs.get(SCALES) != _scales_for(codes, self.group)
            or any(t.target == SCALES for t in self.ties)
        ):
            raise Malformed("the layout does not have a scale for each group of codes")

    @classmethod
    def of(cls, specs: Iterable[TensorSpec], ties: Mapping[str, str], group: int = 0) -> "Layout":
        """The one layout for these tensors, whatever their order. `specs` may include the aliases."""
        stored = sorted((spec for spec in specs if spec.name not in ties), key=lambda spec: spec.name)
        format = _format([spec for spec in stored if spec.is_codes], group)
        return cls(format, tuple(stored), tuple(Tie(*tie) for tie in sorted(ties.items())), group)

    @classmethod
    def from_blob(cls, blob: bytes) -> "Layout":
        return wire.unpack(cls, blobs.decompress(blob, MAX_LAYOUT_BYTES), format=GRID_FORMAT, oldest=FORMAT)

    def with_codes(self, names: Container[str], group: int) -> "Layout":
        """With these tensors on the grid."""
        kinds = {served: code for code, served in GRID_DTYPES.items()}
        specs = [replace(s, dtype=kinds[s.dtype]) if s.name in names else s for s in self.tensors]
        codes = [spec for spec in specs if spec.is_codes]
        ties = {tie.alias: tie.target for tie in self.ties}
        return Layout.of([*specs, _scales_for(codes, group)], ties, group) if codes else self

    @property
    def is_on_grid(self) -> bool:
        return self.format != FORMAT

    @cached_property
    def served(self) -> "Layout":
        """What engines and exports get."""
        if not self.is_on_grid:
            return self
        return Layout(FORMAT, tuple(spec.served for spec in self.tensors if spec.name != SCALES), self.ties)

    def group_in(self, spec: TensorSpec) -> int:
        """How many of its codes share a scale."""
        return self.group or spec.shape[-1]

    def scales_of(self, codes: Block) -> Block:
        """The range of `SCALES` that a range of codes needs. A row may lie across two blocks."""
        first, group = self._first_scales[codes.tensor.name], self.group_in(codes.tensor)
        return Block(self.specs[SCALES], first + codes.start // group, first - (-codes.stop // group))

    @cached_property
    def _first_scales(self) -> dict[str, int]:
        codes = [spec for spec in self.tensors if spec.is_codes]
        starts = accumulate((spec.count // self.group_in(spec) for spec in codes), initial=0)
        return dict(zip((spec.name for spec in codes), starts, strict=False))

    @cached_property
    def blob(self) -> bytes:
        return blobs.compress(wire.pack(self))

    @cached_property
    def specs(self) -> dict[str, TensorSpec]:
        """Every name, aliases too, with the tensor that is stored for it."""
        specs = {spec.name: spec for spec in self.tensors}
        return specs | {tie.alias: specs[tie.target] for tie in self.ties}

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        return tuple(block for spec in self.tensors for block in spec.blocks())

    @cached_property
    def index(self) -> dict[bytes, int]:
        """From a block's key to its place in `blocks`."""
        return {block.key: place for place, block in enumerate(self.blocks)}

    @cached_property
    def block_starts(self) -> list[int]:
        """The bytes before each block, and last those of all."""
        return list(accumulate((block.nbytes for block in self.blocks), initial=0))

    @cached_property
    def nbytes(self) -> int:
        return sum(spec.nbytes for spec in self.tensors)

    @cached_property
    def count(self) -> int:
        return sum(spec.count for spec in self.tensors)

    def batches(self, nbytes: int, blocks: Iterable[Block] | None = None) -> Iterator[list[Block]]:
        """These blocks or all, in runs that end as soon as they have this many bytes."""
        batch, held = [], 0
        for block in self.blocks if blocks is None else blocks:
            batch.append(block)
            if (held := held + block.nbytes) >= nbytes:
                yield batch
                batch, held = [], 0
        if batch:
            yield batch

    def digest(self, block_hashes: bytes) -> bytes:
        """The digest of the weights that have this layout and these blocks."""
        return blobs.hash_of(blobs.hash_of(wire.pack(self)) + block_hashes)


def _format(codes: list[TensorSpec], group: int) -> int:
    return FORMAT if not codes else GRID_FORMAT if group else ROWS_FORMAT


def _scales_for(codes: list[TensorSpec], group: int) -> TensorSpec:
    count = sum(spec.count // (group or spec.shape[-1]) for spec in codes)
    return TensorSpec(SCALES, "F16" if group else "F32", (count,))
