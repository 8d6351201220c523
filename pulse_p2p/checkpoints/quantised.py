"""Quantised checkpoints, as the matrices of floats that their codes and scales stand for.

Unpacking them here takes no kernel or library of the quantiser's, and gives one model on every device. It
also lets their names and shapes be compared with the config, as any others are.
"""

import json
import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from pulse_p2p.checkpoints.cast import FLOATS, main_dtype
from pulse_p2p.checkpoints.config import settings_of
from pulse_p2p.checkpoints.conversion import Shapes, shapes_of
from pulse_p2p.errors import BadCheckpoint, IncompleteCheckpoint
from pulse_p2p.records.layout import DTYPES, Layout, TensorSpec
from pulse_p2p.text import plain

KEY = "quantization_config"
_SCALE = re.compile(r"(scale|absmax|quant_map|zero|SCB)[^.]*$")
_FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # and a bit for the sign
_MXFP4_BLOCK, _MXFP4_BIAS = 32, 127
_MAX_BLOCK = 4096  # bitsandbytes' own

T = TypeVar("T")
Read = Callable[[str], torch.Tensor]


@dataclass(frozen=True)
class Packed:
    """One of the model's tensors."""

    stored: tuple[str, ...]  # its codes, its scales, and any more that belong to them
    shape: tuple[int, ...]  # flat, if the codes do not tell


class Quantiser:
    """For a method that cannot be unpacked. Its subclasses are those that can."""

    def __init__(self, name: str, settings: Mapping[str, Any]) -> None:
        self.name, self._settings = name, settings

    @property
    def is_known(self) -> bool:
        return type(self) is not Quantiser

    def find(self, shapes: Shapes) -> dict[str, Packed]:
        """By the names that a checkpoint of floats would have."""
        return {}

    def check(self, packed: Packed, specs: Mapping[str, TensorSpec]) -> None:
        if absent := [name for name in packed.stored if name not in specs]:
            raise IncompleteCheckpoint(f"The quantised weights lack {plain(absent[0])}.")
        codes, scales = (specs[name] for name in packed.stored[:2])
        if not self._fits(codes, scales):
            raise BadCheckpoint(
                f"{plain(codes.name)} and its scales are not quantised as {self.name}, as the config says."
                f" Publish the dequantised weights, with no {KEY}."
            )

    def unpack(self, packed: Packed, read: Read) -> torch.Tensor:
        """In fp32."""
        raise NotImplementedError

    def _fits(self, codes: TensorSpec, scales: TensorSpec) -> bool:
        raise NotImplementedError


class _Fp8(Quantiser):
    """A scale for each rectangle of a matrix, or one for all of it."""

    def find(self, shapes: Shapes) -> dict[str, Packed]:
        found = {}
        for name, shape in shapes.items():
            if (scales := f"{name}_scale_inv") in shapes:
                inputs = [name.removesuffix("weight") + "activation_scale"]  # for kernels that round those
                found[name] = Packed((name, scales, *(each for each in inputs if each in shapes)), shape)
        return found

    def unpack(self, packed: Packed, read: Read) -> torch.Tensor:
        codes, scales = (read(name).float() for name in packed.stored[:2])
        if scales.numel() == 1:
            return codes * scales.reshape(())
        for axis, size in zip((-2, -1), self._block, strict=True):
            scales = scales.index_select(axis, torch.arange(codes.shape[axis], device=codes.device) // size)
        return codes * scales

    @property
    def _block(self) -> list[int]:
        block = self._settings.get("weight_block_size", [128, 128])
        return block if isinstance(block, list) and all(isinstance(n, int) and n > 0 for n in block) else []

    def _fits(self, codes: TensorSpec, scales: TensorSpec) -> bool:
        counts = (-(-length // size) for length, size in zip(codes.shape[-2:], self._block, strict=False))
        has_all = scales.count == 1 or scales.shape == (*codes.shape[:-2], *counts)
        return codes.dtype.startswith("F8") and scales.dtype in FLOATS and has_all


class _Mxfp4(Quantiser):
    """gpt-oss's experts: transposed, two codes to a byte, and a power of two for each 32 of them."""

    def find(self, shapes: Shapes) -> dict[str, Packed]:
        return {
            (own := name.removesuffix("_blocks")): Packed(
                (name, f"{own}_scales"), (shape[0], shape[2] * _MXFP4_BLOCK, shape[1])
            )
            for name, shape in shapes.items()
            if name.endswith("_blocks") and len(shape) == 4
        }

    def unpack(self, packed: Packed, read: Read) -> torch.Tensor:
        blocks, scales = map(read, packed.stored)
        table = torch.tensor([*_FP4, *(-each for each in _FP4)], device=blocks.device)
        values = table[torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2).int()]
        return values.mul_((scales.float() - _MXFP4_BIAS).exp2()[..., None]).flatten(-2).transpose(1, 2)

    def _fits(self, codes: TensorSpec, scales: TensorSpec) -> bool:
        return codes.dtype == scales.dtype == "U8" and codes.shape == (*scales.shape, _MXFP4_BLOCK // 2)


class _FourBits(Quantiser):
    """bitsandbytes' NF4 and FP4: two places in a table to a byte, and scales that may be coded in turn."""

    def find(self, shapes: Shapes) -> dict[str, Packed]:
        found = {}
        for state in shapes:
            name, is_state, _ = state.partition(".quant_state.bitsandbytes__")
            if is_state:
                nested = ("nested_absmax", "nested_quant_map") if f"{name}.nested_absmax" in shapes else ()
                more = (f"{name}.{each}" for each in ("absmax", "quant_map", *nested))
                found[name] = Packed((name, *more, state), (2 * math.prod(shapes.get(name, ())),))
        return found

    def unpack(self, packed: Packed, read: Read) -> torch.Tensor:
        codes, scales, table, *nested, described = map(read, packed.stored)
        state = json.loads(bytes(described.tolist()))
        if nested:
            scales = _scaled(nested[1][scales.int()], nested[0], state["nested_blocksize"])
            scales += state["nested_offset"]
        values = table[torch.stack([codes >> 4, codes & 15], -1).flatten().int()]
        return _scaled(values, scales, state["blocksize"]).reshape(state["shape"])

    def _fits(self, codes: TensorSpec, scales: TensorSpec) -> bool:
        return codes.dtype == "U8" and 0 < scales.count <= codes.count <= scales.count * _MAX_BLOCK


def _scaled(values: torch.Tensor, scales: torch.Tensor, block: int) -> torch.Tensor:
    if not 0 < block <= _MAX_BLOCK or len(scales) != -(-len(values) // block):
        raise ValueError("a quantised tensor has not one scale for each block")
    return values.float() * scales.float().repeat_interleave(block)[: len(values)]


_KNOWN = {"fp8": _Fp8, "mxfp4": _Mxfp4, "nf4": _FourBits, "fp4": _FourBits}


def quantiser_of(files: Mapping[str, bytes]) -> Quantiser | None:
    """The one that the config names."""
    config = settings_of(files)
    levels = [level for level in (config, config.get("text_config")) if isinstance(level, dict)]
    if not (settings := next((level[KEY] for level in levels if level.get(KEY)), None)):
        return None
    settings = settings if isinstance(settings, dict) else {}
    name = settings.get("quant_method", "an unnamed method")
    if settings.get("load_in_4bit"):
        name = settings.get("bnb_4bit_quant_type", "fp4")
    return _KNOWN.get(name := plain(name, 40), Quantiser)(name, settings)


def unpacked_bytes(layout: Layout, files: Mapping[str, bytes], dtype: torch.dtype | None = None) -> int:
    """The size of the weights once any that are quantised have been unpacked."""
    packed = quantiser.find(shapes_of(layout.specs)) if (quantiser := quantiser_of(files)) else {}
    width = dtype.itemsize if dtype else DTYPES[main_dtype(layout) or "BF16"][0]
    codes = (
        layout.specs[each.stored[0]].nbytes for each in packed.values() if each.stored[0] in layout.specs
    )
    return layout.nbytes + width * sum(math.prod(each.shape) for each in packed.values()) - sum(codes)


def not_packed(tensors: Mapping[str, T], packed: Mapping[str, Packed]) -> dict[str, T]:
    """Those that are stored as they are."""
    stored = {name for each in packed.values() for name in each.stored}
    return {name: tensor for name, tensor in tensors.items() if name not in stored}


def scales_among(specs: Collection[TensorSpec]) -> frozenset[str]:
    """Of any quantiser. They are part of the codes, so no cast may round them."""
    if not any(len(spec.shape) > 1 and spec.dtype not in (*FLOATS, "BOOL", "I64") for spec in specs):
        return frozenset()
    return frozenset(spec.name for spec in specs if _SCALE.search(spec.name))
