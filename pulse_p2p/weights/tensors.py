"""Torch tensors and modules as a source of blocks."""

import functools
from collections import Counter
from collections.abc import Mapping

import numpy as np
import torch

from cuda_ops.changes import as_bits
from pulse_p2p.codec.change import Change, bits_dtype, compare, compare_rounded
from pulse_p2p.errors import InputError
from pulse_p2p.records.layout import DTYPES, Block, Layout, TensorSpec
from pulse_p2p.text import plain
from pulse_p2p.weights.devices import wait_for
from pulse_p2p.weights.lora import active_adapter
from pulse_p2p.weights.names import from_peft_module, plain_names, unwrapped
from pulse_p2p.weights.source import Source, find_layout, preference

Weights = torch.nn.Module | Mapping[str, torch.Tensor]

TORCH_DTYPES: dict[str, torch.dtype] = {code: getattr(torch, name) for code, (_, name) in DTYPES.items()}
_CODES = {dtype: code for code, dtype in TORCH_DTYPES.items()}
_CASTABLE = ("F16", "BF16", "F32", "F64")  # fp8 comes with scales, which a cast would ignore


def named_tensors(weights: Weights, *, sharded: bool = False) -> dict[str, torch.Tensor]:
    """The tensors under the names that a checkpoint would give them."""
    if isinstance(weights, torch.nn.Module):
        module = unwrap(weights)
        weights = {unwrapped(name): value for name, value in module.state_dict().items()}
        if adapter := active_adapter(module):
            weights = {name: weights[own] for name, own in from_peft_module(weights, adapter).items()}
    if not isinstance(weights, Mapping):
        raise InputError(
            f"Expected a torch module or a mapping of names to tensors, not {type(weights).__name__}."
        )
    for name, tensor in weights.items():
        if not isinstance(name, str) or not isinstance(tensor, torch.Tensor):
            raise InputError(
                f"{plain(repr(name))} must be a name with a torch tensor, not {type(tensor).__name__}."
            )
        if tensor.dtype not in _CODES:
            raise InputError(f"{plain(name)} has the unsupported dtype {tensor.dtype}.")
        if tensor.is_meta or tensor.layout != torch.strided or (is_sharded(tensor) and not sharded):
            raise InputError(f"{plain(name)} is a meta, sparse or sharded tensor; pass a plain one.")
    return {name: tensor.detach() if tensor.requires_grad else tensor for name, tensor in weights.items()}


def published_tensors(weights: Weights) -> dict[str, torch.Tensor]:
    """As `named_tensors`, but a state dict loses its wrappers' prefixes too, and tensors may be sharded."""
    tensors = named_tensors(weights, sharded=True)
    if isinstance(weights, torch.nn.Module):
        return tensors
    return {name: tensors[own] for name, own in plain_names(tensors).items()}


def is_sharded(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def unwrap(module: torch.nn.Module) -> torch.nn.Module:
    """The model inside `torch.compile` and data-parallel wrappers."""
    if isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return unwrap(module.module)
    inner = module._modules.get("_orig_mod")
    return module if inner is None else unwrap(inner)


def identity(tensor: torch.Tensor) -> tuple[object, ...]:
    """Equal for two tensors that are the same elements in the same order."""
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def dtype_code(tensor: torch.Tensor) -> str:
    return _CODES[tensor.dtype]


def cast_code(dtype: torch.dtype | None) -> str | None:
    """Checks a dtype that weights are to be cast to."""
    if dtype is not None and _CODES.get(dtype) not in _CASTABLE:
        raise InputError(
            f"dtype must be torch.bfloat16, torch.float16, torch.float32 or None, not {dtype!r}."
        )
    return None if dtype is None else _CODES[dtype]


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
    """With `dtype`, floating-point tensors are cast to it as they are read."""

    def __init__(self, weights: Weights, dtype: str | None = None) -> None:
        self._tensors = named_tensors(weights)
        wait_for(self._tensors.values())
        self.layout = find_layout(specs_of(self._tensors, dtype), find_ties(self._tensors), self.read)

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


class CastSource:
    """Another source with its floating-point tensors cast exactly as torch casts them."""

    def __init__(self, source: Source, dtype: str) -> None:
        self._source = source
        ties = {tie.alias: tie.target for tie in source.layout.ties}
        self.layout = Layout.of((_cast(spec, dtype) for spec in source.layout.tensors), ties)

    def read(self, block: Block) -> np.ndarray:
        stored = self._source.layout.specs[block.tensor.name]
        bits = self._source.read(Block(stored, block.start, block.stop))
        return to_numpy(to_torch(bits, stored.dtype).to(TORCH_DTYPES[block.tensor.dtype]))


def cast_like(source: Source, layout: Layout) -> Source:
    """`source` as it would be if it had been published with the dtype that `layout`'s floats all have."""
    dtypes = {spec.dtype for spec in layout.tensors if spec.dtype in _CASTABLE}
    differs = any(spec.dtype in _CASTABLE and spec.dtype not in dtypes for spec in source.layout.tensors)
    return CastSource(source, dtypes.pop()) if len(dtypes) == 1 and differs else source


def specs_of(tensors: dict[str, torch.Tensor], dtype: str | None) -> list[TensorSpec]:
    return _specs(tuple((name, tensor.dtype, tensor.shape) for name, tensor in tensors.items()), dtype)


@functools.lru_cache(maxsize=2)  # one version after another has the same
def _specs(tensors: tuple[tuple[str, torch.dtype, torch.Size], ...], dtype: str | None) -> list[TensorSpec]:
    return [_cast(TensorSpec(name, _CODES[own], tuple(shape)), dtype) for name, own, shape in tensors]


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


def _cast(spec: TensorSpec, dtype: str | None) -> TensorSpec:
    return TensorSpec(spec.name, dtype, spec.shape) if dtype and spec.dtype in _CASTABLE else spec
