"""A model in llama.cpp that has no file: it allocates the tensors, and we fill them. For the worker alone."""

import ctypes
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from pulse_p2p.engines.llama.native import TYPES, Arena, Tensor, ggml, llama
from pulse_p2p.engines.llama.slots import Slot
from pulse_p2p.engines.llama.tensors import Plan
from pulse_p2p.errors import EngineError
from pulse_p2p.records.layout import GROUP

_SETTERS = {int: ggml.gguf_set_val_u32, float: ggml.gguf_set_val_f32, str: ggml.gguf_set_val_str}
# Without a file, llama.cpp makes every optional tensor too. These values leave the result as it is.
_NEUTRAL = {"bias": 0, **dict.fromkeys(["scale", "input_scale", "k_scale", "v_scale"], 1)}
_UNUSED = ("cls.", "dense_2.")  # heads for embeddings


class Model:
    def __init__(self, plan: Plan, device: int | None, *, copies: bool = False) -> None:
        """`device` is ggml's handle, or None for the CPU. If it `copies`, it treats the CPU as a card."""
        made: dict[str, list[int]] = defaultdict(list)
        note = llama.llama_model_set_tensor_data_t(
            lambda tensor, _: made[ggml.ggml_get_name(tensor).decode()].append(tensor)
        )
        options = llama.llama_model_default_params()
        devices = (ctypes.c_void_p * 2)(device, None)
        options.devices, options.n_gpu_layers = ctypes.addressof(devices), -1 if device else 0
        self.handle: Any = llama.llama_model_init_from_user(_metadata(plan), note, None, options)
        if not self.handle:
            raise EngineError("it cannot allocate the weights")
        sizes = Counter[str]()
        for slot in plan.slots:
            sizes[slot.target.name] += slot.nbytes
        self._tensors = {name: made.pop(name, [0])[0] for name in sizes}
        for name, tensor in self._tensors.items():
            if not tensor or ggml.ggml_nbytes(tensor) != sizes[name]:
                raise EngineError(f"it has no {name} of that shape")
        for name, tensors in made.items():
            if name.startswith(_UNUSED):
                continue
            is_scale = name.endswith(".scale") and "_exps" not in name
            weight = self._tensors.get(f"{name.removesuffix('scale')}weight") if is_scale else None
            for tensor in tensors:
                if weight:
                    _widen(Tensor.from_address(tensor), Tensor.from_address(weight))
                _neutralise(name, tensor, plan)
        self._addresses = {
            name: ggml.ggml_get_data(tensor)
            for name, tensor in self._tensors.items()
            if ggml.ggml_backend_buffer_is_host(Tensor.from_address(tensor).buffer) and not copies
        }
        self.is_on_host = len(self._addresses) == len(self._tensors)

    @contextmanager
    def opened(self, slot: Slot, *, is_read: bool, is_written: bool) -> Iterator[np.ndarray]:
        """A card synchronises at each copy, so it is given whole slots rather than single bytes."""
        if address := self._addresses.get(slot.target.name):
            yield np.asarray((ctypes.c_uint8 * slot.nbytes).from_address(address + slot.offset))
            return
        raw = np.empty(slot.nbytes, np.uint8)
        span = self._tensors[slot.target.name], raw.ctypes.data, slot.offset, slot.nbytes
        if is_read:
            ggml.ggml_backend_tensor_get(*span)
        yield raw
        if is_written:
            ggml.ggml_backend_tensor_set(*span)


def _metadata(plan: Plan) -> int:
    """llama.cpp takes only a tensor's type from here, and works its shape out from the settings."""
    metadata, targets = ggml.gguf_init_empty(), {slot.target for slot in plan.slots}
    for key, value in plan.settings.items():
        _SETTERS[type(value)](metadata, key.encode(), value.encode() if isinstance(value, str) else value)
    arena = ggml.ggml_init(Arena(len(targets) * ggml.ggml_tensor_overhead(), None, True))
    for target in targets:
        tensor = ggml.ggml_new_tensor_1d(arena, TYPES[target.kind], GROUP)
        ggml.gguf_add_tensor(metadata, ggml.ggml_set_name(tensor, target.name.encode()))
    return metadata


def _widen(scale: Tensor, weight: Tensor) -> None:
    """A CPU multiplies by a single number one element at a time, which is an eighth of a small model's step.

    So a matrix's scale becomes a short row, in the padding that its buffer gives every tensor.
    """
    if math.prod(scale.shape) == 1 and ggml.ggml_backend_buffer_is_host(scale.buffer):
        count = math.gcd(ggml.ggml_backend_buffer_get_alignment(scale.buffer) // 4, weight.shape[1])
        scale.shape[0], scale.strides[1:] = count, [4 * count] * 3


def _neutralise(name: str, tensor: int, plan: Plan) -> None:
    value = plan.frequency_factors if name == "rope_freqs.weight" else _NEUTRAL.get(name.rpartition(".")[2])
    if value is None:
        raise EngineError(f"the swarm has nothing for its {name}")
    values = np.full(ggml.ggml_nbytes(tensor) // 4, value, np.float32)
    ggml.ggml_backend_tensor_set(tensor, values.ctypes.data, 0, values.nbytes)
