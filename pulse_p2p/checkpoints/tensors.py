"""Torch tensors and modules as a source of blocks."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from cuda_ops.changes import as_bits
from pulse_p2p.checkpoints.cast import FLOATS, Cast
from pulse_p2p.checkpoints.devices import wait_for
from pulse_p2p.checkpoints.lora import active_adapter
from pulse_p2p.checkpoints.names import from_peft_module, plain_names, unwrapped
from pulse_p2p.checkpoints.source import Source, find_layout, preference
from pulse_p2p.codec.change import Change, bits_dtype, compare, compare_rounded
from pulse_p2p.errors import InputError
from pulse_p2p.limits import MAX_TENSORS
from pulse_p2p.records.layout import DTYPES, Block, Layout, TensorSpec
from pulse_p2p.text import plain

Weights = torch.nn.Module | Mapping[str, torch.Tensor]

TORCH_DTYPES: dict[str, torch.dtype] = {code: getattr(torch, name) for code, (_, name) in DTYPES.items()}
_CODES = {dtype: code for code, dtype in TORCH_DTYPES.items()}


def named_tensors(weights: Weights, *, sharded: bool = False) -> dict[str, torch.Tensor]:
    """The tensors under their own names, without those of whatever wraps the model."""
    if isinstance(weights, torch.nn.Module):
        module = unwrap(weights)
        weights = {unwrapped(name): value for name, value in module.state_dict(keep_vars=True).items()}
        if adapter := active_adapter(module):
            weights = {name: weights[own] for name, own in from_peft_module(weights, adapter).items()}
    if not isinstance(weights, Mapping):
        raise InputError(
            f"Expected a torch module or a mapping of names to tensors, not {type(weights).__name__}."
        )
    if len(weights) > MAX_TENSORS:
        raise InputError(f"These weights have {len(weights):,} tensors, and the limit is {MAX_TENSORS:,}.")
    for name, tensor in weights.items():
        if not isinstance(name, str) or not isinstance(tensor, torch.Tensor):
            raise InputError(
                f"{plain(repr(name))} must be a name with a torch tensor, not {type(tensor).__name__}."
            )
        if tensor.dtype not in _CODES:
            raise InputError(f"{plain(name)} has the unsupported dtype {tensor.dtype}.")
        if (
            tensor.is_meta
            or tensor.layout != torch.strided
            or ((is_sharded(tensor) or is_partitioned(tensor)) and not sharded)
        ):
            raise InputError(f"{plain(name)} is a meta, sparse or sharded tensor; pass a plain one.")
    if sharded and is_spread(weights):  # detaching is slow for a DTensor, and loses DeepSpeed's attributes
        return dict(weights)
    return {name: t.detach() if t.requires_grad else t for name, t in weights.items()}


def published_tensors(weights: Weights) -> dict[str, torch.Tensor]:
    """As `named_tensors`, but a state dict loses its wrappers' prefixes too, and tensors may be sharded."""
    tensors = named_tensors(weights, sharded=True)
    if isinstance(weights, torch.nn.Module):
        return tensors
    return {name: tensors[own] for name, own in plain_names(tensors).items()}


def is_spread(tensors: Mapping[str, Any]) -> bool:
    """Over the ranks of a torch.distributed run."""
    return any(is_sharded(tensor) or is_partitioned(tensor) for tensor in tensors.values())


def is_sharded(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def is_partitioned(tensor: Any) -> bool:
    """Whether ZeRO-3 has left a parameter's values on the ranks, and an empty placeholder in it."""
    return hasattr(tensor, "ds_shape") and tuple(tensor.shape) != tuple(tensor.ds_shape)


def unwrap(module: torch.nn.Module) -> torch.nn.Module:
    """The model inside `torch.compile` and data-parallel wrappers."""
    if isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return unwrap(module.module)
    if type(module).__name__ == "DeepSpeedEngine":
        return unwrap(module.get_submodule("module"))
    inner = module._modules.get("_orig_mod")
    return module if inner is None else unwrap(inner)


def rules_of(weights: Weights) -> Any | None:
    """The transformers model that this is, or wraps, whose rules say how its checkpoints name its tensors."""
    if not isinstance(weights, torch.nn.Module):
        return None
    module: Any = unwrap(weights)
    module = module.get_base_model() if hasattr(module, "get_base_model") else module
    return module if hasattr(module, "base_model_prefix") and hasattr(module, "save_pretrained") else None


def identity(tensor: torch.Tensor) -> tuple[object, ...]:
    """Equal for two tensors that are the same elements in the same order."""
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def dtype_code(tensor: torch.Tensor) -> str:
    return _CODES[tensor.dtype]


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """A CPU tensor's bits, in the same memory."""
    return as_bits(tensor).numpy().view(bits_dtype(tensor.element_size()))


def is_on_host(tensor: torch.Tensor) -> bool:
    """Whether the codec can work on it where it lies, through `flat_bits`."""
    return tensor.is_cpu and tensor.is_contiguous()


def flat_bits(tensor: torch.Tensor) -> np.ndarray:
    """Torch's own views release the GIL for a microsecond, and a thread sleeps far longer to get it back."""
    if type(tensor) is not torch.Tensor or tensor.is_neg() or tensor.is_conj() or not tensor.data_ptr():
        return to_numpy(tensor).reshape(-1)
    return np.asarray(_Memory(tensor))


class _Memory:
    """A contiguous CPU tensor as numpy wants it described. The array keeps this, and so the tensor, alive."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "shape": (tensor.numel(),),
            "typestr": f"<u{tensor.element_size()}",
        }


def to_torch(bits: np.ndarray, dtype: str) -> torch.Tensor:
    """An array's bits as a dtype, in the same memory."""
    return torch.from_numpy(bits).view(TORCH_DTYPES[dtype])


def elements(tensor: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    """A contiguous range in row-major order. Of a strided tensor, only the rows in the range are copied."""
    if tensor.is_contiguous():
        return tensor.view(-1)[start:stop]
    row = tensor.numel() // len(tensor)
    first = start // row
    rows = as_bits(tensor)[first : -(-stop // row)].contiguous()
    return rows.view(-1)[start - first * row : stop - first * row].view(tensor.dtype)


class TensorSource:
    """Tensors that `named_tensors` would pass. With a `cast`, floats are cast as they are read."""

    def __init__(self, tensors: dict[str, torch.Tensor], cast: Cast | None = None) -> None:
        self._tensors = tensors
        wait_for(self._tensors.values())
        self.layout = find_layout(specs_of(self._tensors, cast), find_ties(self._tensors), self.read)

    def read(self, block: Block) -> np.ndarray:
        if (bits := self._on_host(block, block.tensor.dtype)) is not None:
            return bits
        return to_numpy(self.on_device(block).to(TORCH_DTYPES[block.tensor.dtype]).cpu())

    def changes(self, block: Block, old: np.ndarray) -> Change:
        """As comparing with `read`. For fp32 on the CPU, published as bf16, it saves writing the cast out."""
        wide = self._on_host(block, "F32") if block.tensor.dtype == "BF16" else None
        return (wide is not None and compare_rounded(old, wide)) or compare(old, self.read(block))

    def _on_host(self, block: Block, dtype: str) -> np.ndarray | None:
        tensor = self._tensors[block.tensor.name]
        usable = tensor.dtype == TORCH_DTYPES[dtype] and is_on_host(tensor)
        return flat_bits(tensor)[block.start : block.stop] if usable else None

    def on_device(self, block: Block) -> torch.Tensor:
        """The block where it lies, not yet cast."""
        return elements(self._tensors[block.tensor.name], block.start, block.stop)

    def device(self, spec: TensorSpec) -> torch.device:
        return self._tensors[spec.name].device


class View:
    """Stored tensors under the names and in the dtypes of `layout`. Floats are cast as torch casts them."""

    def __init__(self, places: Mapping[str, tuple[Source, str]], layout: Layout | None = None) -> None:
        """`places` has where each is read, and under which name. By default they keep their dtypes."""
        self._places = {name: (source, source.layout.specs[own]) for name, (source, own) in places.items()}
        specs = (replace(spec, name=name) for name, (_, spec) in self._places.items())
        self.layout = layout or find_layout(specs, {}, self.read)

    def read(self, block: Block) -> np.ndarray:
        source, stored = self._places[block.tensor.name]
        bits = source.read(Block(stored, block.start, block.stop))
        if stored.dtype == block.tensor.dtype:
            return bits
        return to_numpy(to_torch(bits, stored.dtype).to(TORCH_DTYPES[block.tensor.dtype]))


def recast(source: Source, cast: Callable[[TensorSpec], TensorSpec]) -> Source:
    stored = source.layout
    layout = Layout.of(map(cast, stored.tensors), {tie.alias: tie.target for tie in stored.ties})
    return source if layout == stored else View({name: (source, name) for name in stored.specs}, layout)


def cast_like(source: Source, layout: Layout) -> Source:
    """`source` with each of its floats in the dtype that `layout` has for that name."""

    def cast(spec: TensorSpec) -> TensorSpec:
        dtype = layout.specs.get(spec.name, spec).dtype
        return Cast(dtype).of(spec) if dtype in FLOATS else spec

    return recast(source, cast)


def specs_of(tensors: dict[str, torch.Tensor], cast: Cast | None) -> list[TensorSpec]:
    return _specs(tuple((name, t.dtype, t.shape) for name, t in tensors.items()), cast or Cast())


@functools.lru_cache(maxsize=2)  # one version after another has the same
def _specs(tensors: tuple[tuple[str, torch.dtype, torch.Size], ...], cast: Cast) -> list[TensorSpec]:
    return [cast.of(TensorSpec(name, _CODES[own], tuple(shape))) for name, own, shape in tensors]


def find_ties(tensors: dict[str, torch.Tensor]) -> dict[str, str]:
    """From each further name of a tensor to the one that is stored."""
    addresses = {name: tensor.data_ptr() for name, tensor in tensors.items()}
    uses = Counter(addresses.values())
    stored: dict[object, str] = {}
    suspects = [name for name, address in addresses.items() if uses[address] > 1 and tensors[name].numel()]
    targets = {
        name: stored.setdefault(identity(tensors[name]), name) for name in sorted(suspects, key=preference)
    }
    return {name: target for name, target in targets.items() if name != target}
