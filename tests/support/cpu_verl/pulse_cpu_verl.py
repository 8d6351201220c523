"""Lets the real verl train on a CPU. Ray is told that it has GPUs, and the ranks talk through gloo."""

import functools
from contextlib import nullcontext
from types import SimpleNamespace

import ray._private.node
import torch
from torch.distributed.fsdp import FullStateDictConfig, _init_utils
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import PlatformRegistry


def nothing(*_, **__):
    return 0


COUNTS = ("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved")
DEVICE = SimpleNamespace(
    **dict.fromkeys(
        [*COUNTS, "empty_cache", "ipc_collect", "manual_seed", "set_device", "synchronize"], nothing
    ),
    is_available=lambda: False,
    current_device=lambda: "cpu",
    get_device_name=lambda: "CPU",
    mem_get_info=lambda *_: (1, 1),
    get_rng_state=torch.get_rng_state,
    set_rng_state=torch.set_rng_state,
)


class Here(str):
    """verl takes it for a device, and also writes it after "cpu:"."""

    def __format__(self, _):
        return "0"


@PlatformRegistry.register(platform="cpu")
class Cpu(PlatformCUDA):
    device_name, vendor_name, device_module = "cpu", "none", DEVICE
    set_device = synchronize = set_allocator_settings = empty_cache = nothing

    def is_available(self):
        return True

    def current_device(self):
        return Here("cpu")

    def communication_backend_name(self):
        return "gloo"

    def nvtx_range(self, _):
        return nullcontext()


# verl would ask for "cpu:gloo,cpu:gloo".
initialise = torch.distributed.init_process_group
torch.distributed.init_process_group = functools.wraps(initialise)(
    lambda backend=None, **named: initialise("gloo", **named)
)
# FSDP1 would refuse to broadcast the first weights from a CPU.
_init_utils._check_module_states_for_sync_module_states = nothing
# To save a model it would "move" the weights to the CPU, and then free what it has moved.
FullStateDictConfig.offload_to_cpu = property(lambda _: False, nothing)
# Ray's API server asks the clouds' metadata addresses where it runs, even with usage statistics off.
ray._private.node.Node.start_api_server = nothing
