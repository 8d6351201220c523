"""Compiles each kernel to machine code for each GPU architecture, and prints what was built. Needs no GPU."""

import re
from itertools import product

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from cuda_ops import kernels
from cuda_ops.attention import PAGE
from cuda_ops.checksum import STEP
from cuda_ops.checksum import TILE as CHECKSUM_TILE
from cuda_ops.diff import TILE as DIFF_TILE
from cuda_ops.gumbel import TILE as GUMBEL_TILE
from cuda_ops.scatter import TILE


def signatures(element):
    spans = {"spans": "*i64"}
    yield (
        kernels.checksum_kernel,
        spans | {"sums": "*i64", "like": f"*{element}"},
        {"STEP": STEP, "TILE": CHECKSUM_TILE},
    )
    outputs = spans | {"counts": "*i32", "indices": "*i32", "values": f"*{element}"}
    for write, to_bf16 in product((False, True), {False, element == "i16"}):
        yield kernels.diff_kernel, outputs, {"TO_BF16": to_bf16, "WRITE": write, "TILE": DIFF_TILE}
    yield (
        kernels.scatter_kernel,
        {"tiles": "*i64", "indices": "*i32", "values": f"*{element}"},
        {"TILE": TILE},
    )
    if element == "i32":  # these have types of their own
        arguments = {
            "scores": "*fp32",
            "states": "*i64",
            "best": "*fp32",
            "tokens": "*i64",
            "vocabulary": "i32",
        }
        rule = {"LARGEST": 127, "RENEWED": 1 / 120, "SMALLEST": 60, "TINY": 1e-30}
        for (new, scales, width), write in product(
            (("*i16", "*i32", 4096), ("*i32", "*i16", 32)), (False, True)
        ):
            given = {"new": new, "codes": "*i8", "scales": scales, "counts": "*i32", "indices": "*i32"}
            modes = {"TO_BF16": new == "*i32", "WRITE": write}
            tile = {"ROWS": 1024 // min(width, 1024), "COLUMNS": min(width, 1024), "WIDTH": width}
            yield kernels.grid_kernel, given | {"values": "*i8", "height": "i32"}, rule | modes | tile
        yield kernels.gumbel_kernel, arguments, {"TILE": GUMBEL_TILE}
        arguments = dict.fromkeys(["query", "keys", "values"], "*bf16") | {"table": "*i32"}
        arguments |= dict.fromkeys(["owners", "firsts", "lasts"], "*i64") | {
            "means": "*fp32",
            "logs": "*fp32",
        }
        arguments |= {"page_stride": "i32", "table_stride": "i32", "scale": "fp32"}
        sizes = dict.fromkeys(["KEY", "VALUE", "KEY_TILE", "VALUE_TILE"], 256) | {
            "GROUP": 4,
            "GROUP_TILE": 16,
        }
        yield kernels.attention_kernel, arguments, sizes | {"CAP": 50.0, "PAGE": PAGE, "PRECISION": "tf32"}


for architecture in (80, 86, 90, 120):
    for element in ("u8", "i16", "i32", "i64"):
        for kernel, pointers, constants in signatures(element):
            source = ASTSource(kernel, pointers | dict.fromkeys(constants, "constexpr"), constants)
            built = triton.compile(source, target=GPUTarget("cuda", architecture, 32))
            assert built.asm["cubin"].startswith(b"\x7fELF")
            assert built.metadata.shared <= 99 * 1024  # what a home card gives one block
            print(kernel.__name__, element, re.search(r"\.target (sm_\d+)", built.asm["ptx"])[1])
