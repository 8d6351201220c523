"""Builds a transformers model from what came through the swarm, running no code from it."""

import copy
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers

from cuda_ops.changes import as_bits
from pulse_p2p.engines.language import Language
from pulse_p2p.errors import EngineError, LayoutChanged
from pulse_p2p.machine import free_memory
from pulse_p2p.records.files import ADAPTER_CONFIG
from pulse_p2p.records.layout import Layout
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.text import plain, size
from pulse_p2p.weights import lora
from pulse_p2p.weights.names import adapted_module
from pulse_p2p.weights.targets import match
from pulse_p2p.weights.tensors import TORCH_DTYPES, elements, named_tensors

_SPARE_ELEMENTS = 1 << 27  # for masks and position tables, which no checkpoint holds
_LOADING = threading.Lock()  # meanwhile transformers changes torch's default dtype, and then puts it back

Read = Callable[[str], torch.Tensor]  # a tensor of the version, by name; it may be a view


@dataclass(frozen=True)
class Loaded:
    model: Any
    sparse: bool  # the module's tensors are the checkpoint's, so changes can be scattered into them


def recipe(info: VersionInfo | None) -> object:
    """When this changes, so may the module."""
    return info and (info.manifest.layout, info.manifest.files)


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


def load(info: VersionInfo, read: Read, device: torch.device, dtype: torch.dtype | None = None) -> Loaded:
    """Through `from_pretrained`, so that the model is the one that a cold load of the checkpoint gives.

    Tensors go from `read` straight to the device, so a GPU's model takes no host memory.
    """
    config, layout = copy.deepcopy(Language.of(info).config), info.layout
    transformers.logging.disable_progress_bar()
    if device.type == "cpu" and (free := free_memory()) < layout.nbytes:
        raise EngineError(
            f"The engine needs its own copy of the weights, {size(layout.nbytes)},"
            f" and {size(free)} of memory is free. `pulse join` works without."
        )
    try:
        floats = [spec for spec in layout.tensors if TORCH_DTYPES[spec.dtype].is_floating_point]
        tied = {tie.target for tie in layout.ties}
        state = {s.name: _Lazy(partial(read, s.name), device, is_tied=s.name in tied) for s in layout.tensors}
        state |= {tie.alias: state[tie.target] for tie in layout.ties}
        adapter = {name: state.pop(name)[...] for name in list(state) if adapted_module(name)}
        with _LOADING:
            _check_size(kind := transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config, layout)
            model, report = kind.from_pretrained(
                None,
                config=config,
                state_dict=state,
                dtype=dtype or TORCH_DTYPES[max(floats, key=lambda spec: spec.count).dtype],
                device_map={"": device},
                use_kernels=False,  # they would be fetched from the hub
                output_loading_info=True,
            )
        if adapter:
            adapter = {name: tensor.to(dtype or tensor.dtype) for name, tensor in adapter.items()}
            lora.attach(model, adapter, info.files()[ADAPTER_CONFIG])
        sparse = _is_faithful(model.eval(), layout, read)
    except Exception as error:  # noqa: BLE001 - transformers has no error class of its own
        raise EngineError(f"transformers cannot load this swarm's model: {plain(repr(error), 300)}") from None
    if report["missing_keys"]:
        raise EngineError(
            f"The swarm's weights lack {plain(min(report['missing_keys']))}, which its config calls for."
            " The trainer must publish the whole model under its checkpoint names."
        )
    return Loaded(model, sparse)


def _check_size(kind: Any, config: Any, layout: Layout) -> None:
    """transformers would allocate whatever the config calls for, and only then report what is missing."""
    with torch.device("meta"):
        model = kind(copy.deepcopy(config))
    if (
        count := sum(t.numel() for t in (*model.parameters(), *model.buffers()))
    ) > 2 * layout.count + _SPARE_ELEMENTS:
        raise ValueError(f"its config calls for {count} values, and its weights have {layout.count}")


def _is_faithful(model: torch.nn.Module, layout: Layout, read: Read) -> bool:
    """False where the loader renames, fuses or transposes what it is given."""
    try:
        targets = match(layout, named_tensors(model), cast=True)
    except LayoutChanged:
        return False
    for name, tensor in targets:
        stored = read(name)
        for block in layout.specs[name].blocks():  # so that neither side needs room for a whole tensor
            held, wanted = (elements(each, block.start, block.stop) for each in (tensor, stored))
            if not torch.equal(as_bits(held), as_bits(wanted.to(held.device).to(held.dtype))):
                return False
    return True
