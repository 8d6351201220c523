"""Compiles each kernel to machine code for each GPU architecture, and prints what was built. Needs no GPU."""

import re

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from cuda_ops import kernels
from cuda_ops.scatter import TILE


def signatures(element):
    yield (
        kernels.scatter_kernel,
        {"tiles": "*i64", "indices": "*i32", "values": f"*{element}"},
        {"TILE": TILE},
    )


for architecture in (80, 86, 90, 120):
    for element in ("u8", "i16", "i32", "i64"):
        for kernel, pointers, constants in signatures(element):
            source = ASTSource(kernel, pointers | dict.fromkeys(constants, "constexpr"), constants)
            built = triton.compile(source, target=GPUTarget("cuda", architecture, 32))
            assert built.asm["cubin"].startswith(b"\x7fELF")
            print(kernel.__name__, element, re.search(r"\.target (sm_\d+)", built.asm["ptx"])[1])
