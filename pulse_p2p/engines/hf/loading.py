"""Builds a transformers model from what came through the swarm, running no code from it."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from cuda_ops.changes import as_bits
from pulse_p2p.checkpoints import lora, quantised
from pulse_p2p.checkpoints.cast import main_dtype
from pulse_p2p.checkpoints.conversion import shapes_of
from pulse_p2p.checkpoints.names import adapted_module
from pulse_p2p.checkpoints.skeleton import model_class
from pulse_p2p.checkpoints.tensors import TORCH_DTYPES, elements, named_tensors
from pulse_p2p.engines.hf.deferred import Deferred
from pulse_p2p.engines.hf.isolation import loading_alone
from pulse_p2p.errors import EngineError, LayoutChanged, Unloadable, Unservable
from pulse_p2p.machine import free_memory
from pulse_p2p.records.files import ADAPTER_CONFIG
from pulse_p2p.records.layout import Layout, TensorSpec
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.text import plain, size
from pulse_p2p.updates.targets import Matcher, Targets

_LOGITS_ALONE = {
    "output_attentions": False,
    "output_hidden_states": False,
    "output_router_logits": False,
    "return_dict": True,
}

Read = Callable[[str], torch.Tensor]  # a tensor of the version, by name; it may be a view
_Fetch = Callable[[Callable[[], torch.Tensor], TensorSpec | None], torch.Tensor]  # None: it is unpacked


@dataclass(frozen=True)
class Loaded:
    info: VersionInfo  # that it was built from
    model: Any
    sparse: bool  # each of the checkpoint's tensors is in the module as it is, so changes can be scattered


class _Lazy:
    """A tensor that is fetched only when transformers asks, as a safetensors slice is read."""

    def __init__(self, fetch: Callable[[], torch.Tensor], *, is_tied: bool = False) -> None:
        self._fetch, self._is_tied = fetch, is_tied
        self._lock = threading.Lock()
        self._copy: torch.Tensor | None = None

    def __getitem__(self, _whole: object) -> torch.Tensor:
        if not self._is_tied:
            return self._fetch()
        with self._lock:
            if self._copy is None:
                self._copy = self._fetch()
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


def load(info: VersionInfo, read: Read, device: torch.device) -> Loaded:
    """Tensors go from `read` straight to the device, so a GPU's model takes no host memory."""
    nbytes = loaded_bytes(info, _served(info))
    if device.type == "cpu" and (free := free_memory()) < nbytes:
        raise EngineError(
            f"The engine needs its own copy of the weights, {size(nbytes)},"
            f" and {size(free)} of memory is free. `pulse join` works without."
        )
    try:
        model = _assemble(info, read, lambda make, _: copy_to(make(), device), device)
        return Loaded(info, model, not _packed(info)[1] and _is_faithful(model, info.served, read))
    except torch.OutOfMemoryError:
        raise EngineError(
            f"The model, {size(nbytes)}, does not fit in the free memory of {device}."
            " `pulse join` works without."
        ) from None


def load_deferred(info: VersionInfo, read: Read) -> Any:
    """Its weights are `Deferred`. Meanwhile other threads may train, and build models of their own."""

    def defer(make: Callable[[], torch.Tensor], spec: TensorSpec | None) -> torch.Tensor:
        like = torch.empty(spec.shape, dtype=TORCH_DTYPES[spec.dtype], device="meta") if spec else make()
        return Deferred(make, like)

    return _assemble(info, read, defer, torch.device("cpu"), is_unnoticed=True)


def _served(info: VersionInfo) -> torch.dtype:
    return TORCH_DTYPES[main_dtype(info.served) or "BF16"]


def _assemble(
    info: VersionInfo, read: Read, fetch: _Fetch, device: torch.device, *, is_unnoticed: bool = False
) -> Any:
    """Through `from_pretrained`, so that the model is the one that a cold load of the checkpoint gives."""
    (kind, config), layout = model_class(info.files()), info.served
    for each in (config, config.get_text_config()):  # a trainer may have asked for more than logits
        each.update({name: value for name, value in _LOGITS_ALONE.items() if hasattr(each, name)})
    served, (quantiser, packed) = _served(info), _packed(info)

    def unpack(tensor: quantised.Packed) -> torch.Tensor:
        assert quantiser
        return quantiser.unpack(tensor, read).to(served).contiguous()

    try:
        tied = {tie.target for tie in layout.ties}
        state = {
            s.name: _Lazy(partial(fetch, partial(read, s.name), s), is_tied=s.name in tied)
            for s in layout.tensors
        }
        state |= {tie.alias: state[tie.target] for tie in layout.ties}
        state = quantised.not_packed(state, packed) | {
            name: _Lazy(partial(fetch, partial(unpack, each), None)) for name, each in packed.items()
        }
        adapter = {name: state.pop(name)[...] for name in list(state) if adapted_module(name)}
        with loading_alone(is_unnoticed=is_unnoticed):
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
            lora.attach(model, adapter, info.files()[ADAPTER_CONFIG])
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # noqa: BLE001 - transformers has no error class of its own
        raise Unloadable(f"transformers cannot load this model: {plain(repr(error), 300)}.") from None
    if report["missing_keys"]:
        raise Unloadable(
            f"The weights lack {plain(min(report['missing_keys']))}, which their config calls for."
        )
    return model.eval()


def targets_in(model: torch.nn.Module, layout: Layout) -> Targets:
    tensors = named_tensors(model)
    return Matcher(layout, tensors, model).targets(tensors)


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
