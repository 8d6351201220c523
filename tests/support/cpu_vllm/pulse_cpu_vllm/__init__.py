"""Lets the vLLM wheel from PyPI run on a CPU, so that tests can meet the real engine.

That wheel has vLLM's CPU backend, but only CUDA kernels. This platform plug-in supplies the missing kernels
in plain torch, enough for Llama, Qwen3 and Qwen3-MoE. Everything else is vLLM's own.

vLLM then uses its CPU model runner. With `TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES=` it uses the runner that
GPUs get, whose Triton kernels are interpreted: that is practical only for a tiny vocabulary.
"""

import os

_DEFAULTS = {
    "TORCHDYNAMO_DISABLE": "1",  # or the sampler needs a C++ compiler
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # binding to cores needs a compiled kernel
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # a single rank then shares the core's process, as on a GPU
}


def register():
    os.environ.update(_DEFAULTS | dict(os.environ))
    return f"{__name__}.platform.TorchOnlyCpu"
