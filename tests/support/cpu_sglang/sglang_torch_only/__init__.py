"""A platform plug-in with which SGLang's GPU wheel runs on a CPU. It is slow, and meant for tests."""

import os

import torch


def activate() -> str:
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")  # torch.compile would need a C++ compiler
    # Without a list of cores for each, SGLang allows one rank for each NUMA node. Nothing is bound to them.
    os.environ.setdefault("SGLANG_CPU_OMP_THREADS_BIND", "|".join("0" * 8))
    # SGLang imports torchvision, whose library does not load beside a CPU build of torch. Its Python part
    # imports once these two are declared.
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float overlap) -> Tensor")
    return "sglang_torch_only.device:TorchOnly"
