"""The C functions of ggml that llama-cpp-python does not declare. Only the worker imports this."""

import ctypes
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any

import llama_cpp.llama_cpp as llama

__all__ = ["TYPES", "Arena", "Tensor", "ggml", "llama"]

TYPES = {"F32": 0, "F16": 1, "Q8_0": 8, "BF16": 30}


class Arena(ctypes.Structure):
    """`ggml_init_params`."""

    _fields_ = (("size", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


class Tensor(ctypes.Structure):
    """The start of `ggml_tensor`."""

    _fields_ = (("type", c_int), ("buffer", c_void_p), ("shape", c_int64 * 4), ("strides", c_size_t * 4))


_SPAN = c_void_p, c_void_p, c_size_t, c_size_t
_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, and then the arguments
    "ggml_init": (c_void_p, Arena),
    "ggml_tensor_overhead": (c_size_t,),
    "ggml_new_tensor_1d": (c_void_p, c_void_p, c_int, c_int64),
    "ggml_set_name": (c_void_p, c_void_p, c_char_p),
    "ggml_get_name": (c_char_p, c_void_p),
    "ggml_get_data": (c_void_p, c_void_p),
    "ggml_nbytes": (c_size_t, c_void_p),
    "ggml_backend_buffer_is_host": (c_bool, c_void_p),
    "ggml_backend_buffer_get_alignment": (c_size_t, c_void_p),
    "ggml_backend_tensor_get": (None, *_SPAN),
    "ggml_backend_tensor_set": (None, *_SPAN),
    "ggml_backend_dev_count": (c_size_t,),
    "ggml_backend_dev_get": (c_void_p, c_size_t),
    "ggml_backend_dev_type": (c_int, c_void_p),
    "ggml_backend_dev_description": (c_char_p, c_void_p),
    "ggml_backend_dev_memory": (None, c_void_p, POINTER(c_size_t), POINTER(c_size_t)),
    "gguf_init_empty": (c_void_p,),
    "gguf_add_tensor": (None, c_void_p, c_void_p),
    "gguf_set_val_u32": (None, c_void_p, c_char_p, c_uint32),
    "gguf_set_val_f32": (None, c_void_p, c_char_p, c_float),
    "gguf_set_val_str": (None, c_void_p, c_char_p, c_char_p),
}

# A library's handle also finds what it links to, so these are of the very ggml that it uses.
ggml: Any = ctypes.CDLL(llama._lib._name)
for _name, (_result, *_arguments) in _SIGNATURES.items():
    getattr(ggml, _name).restype, getattr(ggml, _name).argtypes = _result, _arguments
