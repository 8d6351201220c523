"""Builds a transformers model from what came through the swarm, running no code from it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch.overrides import TorchFunctionMode

from cuda_ops.changes import as_bits
from pulse_p2p.checkpoints import lora, quantised
from pulse_p2p.checkpoints.cast import main_dtype
from pulse_p2p.checkpoints.conversion import shapes_of
from pulse_p2p.checkpoints.names import adapted_module
from pulse_p2p.checkpoints.skeleton import model_class
from pulse_p2p.checkpoints.tensors import TORCH_DTYPES, elements, named_tensors
from pulse_p2p.errors import EngineError, LayoutChanged, Unloadable, Unservable
from pulse_p2p.machine import free_memory
from pulse_p2p.records.files import ADAPTER_CONFIG
from pulse_p2p.records.layout import Layout
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.text import plain, size
from pulse_p2p.updates.targets import Matcher, Targets

_LOADING = threading.Lock()  # meanwhile transformers changes torch's default dtype, and then puts it back
_LOGITS_ALONE = {
    "output_attentions": False,
    "output_hidden_states": False,
    "output_router_logits": False,
    "return_dict": True,
}

Read = Callable[[str], torch.Tensor]  # a tensor of the version, by name; it may be a view


@dataclass(frozen=True)
class Loaded:
    info: VersionInfo  # that it was built from
    model: Any
    sparse: bool  # each of the checkpoint's tensors is in the module as it is, so changes can be scattered


class _Lazy:
    """A tensor that is copied to its device only when transformers asks, as a safetensors slice is read."""

    def __init__(self, read: Callable[[], torch.Tensor], device: torch.device, *, is_tied: bool) -> None:
        self._read, self._device, self._is_tied = read, device, is_tied
        self._lock = threading.Lock()
        self._copy: torch.Tensor | None = None

    def __getitem__(self, _whole: object) -> torch.Tensor:
        if not self._is_tied:
            return copy_to(self._read(), self._device)
        with self._lock:
            if self._copy is None:
                self._copy = copy_to(self._read(), self._device)
            return self._copy


def copy_to(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Even on the CPU: transformers keeps what it is given, and the replica's memory must stay its own."""
    return tensor.to(device, copy=True)


def loaded_bytes(info: VersionInfo, dtype: torch.dtype | None = None) -> int:
    """More than the version's own if it is quantised, since it is unpacked."""
    _packed(info)  # which refuses a quantiser that it cannot unpack
    return quantised.unpacked_bytes(info.served, info.files(), dtype)


def _packed(info: VersionInfo) -> tuple[quantised.Quantiser | None, dict[str, quantised.Packed]]:
    quantiser = quantised.quantiser_of(info.files())
    if quantiser and not quantiser.is_known:
        raise Unservable(f"This engine cannot read weights that are quantised with {quantiser.name}.")
    return quantiser, quantiser.find(shapes_of(info.served.specs)) if quantiser else {}


def load(info: VersionInfo, read: Read, device: torch.device, dtype: torch.dtype | None = None) -> Loaded:
    """Through `from_pretrained`, so that the model is the one that a cold load of the checkpoint gives.

    Tensors go from `read` straight to the device, so a GPU's model takes no host memory.
    """
    (kind, config), layout = model_class(info.files()), info.served
    transformers.logging.disable_progress_bar()
    for each in (config, config.get_text_config()):  # a trainer may have asked for more than logits
        each.update({name: value for name, value in _LOGITS_ALONE.items() if hasattr(each, name)})
    served = dtype or TORCH_DTYPES[main_dtype(layout) or "BF16"]
    (quantiser, packed), nbytes = _packed(info), loaded_bytes(info, served)

    def unpack(tensor: quantised.Packed) -> torch.Tensor:
        assert quantiser
        return quantiser.unpack(tensor, read).to(served).contiguous()

    if device.type == "cpu" and (free := free_memory()) < nbytes:
        raise EngineError(
            f"The engine needs its own copy of the weights, {size(nbytes)},"
            f" and {size(free)} of memory is free. `pulse join` works without."
        )
    try:
        tied = {tie.target for tie in layout.ties}
        state = {s.name: _Lazy(partial(read, s.name), device, is_tied=s.name in tied) for s in layout.tensors}
        state |= {tie.alias: state[tie.target] for tie in layout.ties}
        state = quantised.not_packed(state, packed) | {
            name: _Lazy(partial(unpack, each), device, is_tied=False) for name, each in packed.items()
        }
        adapter = {name: state.pop(name)[...] for name in list(state) if adapted_module(name)}
        with _LOADING, _whole(), _own_default_dtype() if dtype else nullcontext():
            model, report = kind.from_pretrained(
                None,
                config=config,
                state_dict=state,
                dtype=served,
                device_map={"": device},
                use_kernels=False,  # they would be fetched from the hub
                output_loading_info=True,
            )
        if adapter:
            adapter = {name: tensor.to(dtype or tensor.dtype) for name, tensor in adapter.items()}
            lora.attach(model, adapter, info.files()[ADAPTER_CONFIG])
        model.eval()
        sparse = not packed and _is_faithful(model, layout, read)
    except torch.OutOfMemoryError:
        raise EngineError(
            f"The model, {size(nbytes)}, does not fit in the free memory of {device}."
            " `pulse join` works without."
        ) from None
    except Exception as error:  # noqa: BLE001 - transformers has no error class of its own
        raise Unloadable(f"transformers cannot load this model: {plain(repr(error), 300)}.") from None
    if report["missing_keys"]:
        raise Unloadable(
            f"The weights lack {plain(min(report['missing_keys']))}, which their config calls for."
        )
    return Loaded(info, model, sparse)


def targets_in(model: torch.nn.Module, layout: Layout) -> Targets:
    tensors = named_tensors(model)
    return Matcher(layout, tensors, model).targets(tensors)


@contextmanager
def _whole() -> Iterator[None]:
    """In a ZeRO-3 trainer's process, transformers would spread the auditor's model over the ranks too."""
    from transformers.integrations import deepspeed

    held, deepspeed._hf_deepspeed_config_weak_ref = deepspeed._hf_deepspeed_config_weak_ref, None
    try:
        yield
    finally:
        deepspeed._hf_deepspeed_config_weak_ref = held


class _Making(TorchFunctionMode):
    """Gives new tensors a dtype, on this thread alone."""

    def __init__(self, dtype: torch.dtype, *_: object) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (torch.empty, torch.zeros, torch.ones, torch.randn) and kwargs.get("dtype") is None:
            kwargs = kwargs | {"dtype": self._dtype}
        return function(*args, **kwargs)


@contextmanager
def _own_default_dtype() -> Iterator[None]:
    """transformers builds a model under torch's default dtype, which a trainer's threads would get too."""
    from transformers import modeling_utils

    shared, loader = modeling_utils.local_torch_dtype, threading.current_thread()
    modeling_utils.local_torch_dtype = lambda *given: (
        _Making if threading.current_thread() is loader else shared
    )(*given)
    try:
        yield
    finally:
        modeling_utils.local_torch_dtype = shared


def _is_faithful(model: torch.nn.Module, layout: Layout, read: Read) -> bool:
    """Whether the loader put each tensor where its rules say, with no other change."""
    try:
        targets = targets_in(model, layout)
    except LayoutChanged:
        return False
    for name, tensor in targets:
        stored = read(name)
        for block in layout.specs[name].blocks():  # so that neither side needs room for a whole tensor
            held, wanted = (elements(each, block.start, block.stop) for each in (tensor, stored))
            if not torch.equal(as_bits(held), as_bits(wanted.to(held.device).to(held.dtype))):
                return False
    return True
