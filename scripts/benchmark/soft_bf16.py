"""Runs a Python command, with bf16 matrix products taken through fp32 if this CPU has no bf16 instructions.

torch's own loops are many times slower there. The arithmetic is that of bf16 hardware: bf16 factors, sums in
fp32, and one rounding of the result.

    python -m benchmark.soft_bf16 python (SCRIPT | -m MODULE) ARGUMENT...
"""

import runpy
import sys

import torch


def product(left: torch.Tensor, right: torch.Tensor, *, out: torch.Tensor | None = None) -> torch.Tensor:
    dtype = left.dtype
    if dtype == torch.bfloat16:
        left, right = left.float(), right.float()
    wide = torch.addmm(left.new_zeros(()), left, right, beta=0)  # since `mm` is this function
    return wide.to(dtype) if out is None else out.resize_(wide.shape).copy_(wide)


if __name__ == "__main__":
    overrides = torch.library.Library("aten", "IMPL")
    if not torch.cpu.get_capabilities().get("avx512_bf16"):
        torch.backends.cuda.enable_flash_sdp(False)  # on a CPU too; the plain attention works in fp32
        overrides.impl("mm", product, "CPU")
        overrides.impl("mm.out", product, "CPU")
    is_module = sys.argv[2] == "-m"
    del sys.argv[: 2 + is_module]
    (runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")
