import os

import torch
from vllm.platforms import cpu, interface

from pulse_cpu_vllm import batching, layers


class TorchOnlyCpu(cpu.CpuPlatform):
    @classmethod
    def import_kernels(cls):
        torch.cpu._is_amx_tile_supported = lambda: False  # or small layers need vLLM's compiled kernels
        for module in (batching, layers):
            for name, function in vars(module).items():
                if getattr(function, "__module__", None) == module.__name__ and name[0] != "_":
                    setattr(torch.ops._C, name, function)

    @classmethod
    def get_cpu_architecture(cls):
        """Owning up to x86 would make vLLM demand Triton's CPU compiler."""
        return interface.CpuArchEnum.OTHER

    @classmethod
    def check_and_update_config(cls, vllm_config):
        super().check_and_update_config(vllm_config)
        # The CPU backend has just chosen "spawn". Ranks on GPUs are forked, which also starts them sooner.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"

    @classmethod
    def register_triton_kernel_overrides(cls):
        """The interpreter fails on the kernel for top-k, and vLLM has one in torch too."""
        import vllm.v1.sample.ops.topk_topp_sampler as truncation

        truncation.HAS_TRITON = False
