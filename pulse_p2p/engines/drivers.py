"""Why torch finds no GPU on a machine that has one."""

import os
from contextlib import suppress
from pathlib import Path

import torch

from pulse_p2p.text import plain

ROOT = Path("/")
_MAKERS = {"0x10de": "NVIDIA", "0x1002": "AMD", "0x8086": "Intel"}
_BUILDS = {"NVIDIA": "CUDA", "AMD": "ROCm", "Intel": "XPU"}
_DISPLAY = "0x03"  # a class of PCI devices
_LEAST_AMD_BYTES = 3 << 30  # a processor's own graphics have less
# WSL shows no PCI bus. It mounts Windows' drivers instead.
_WSL_NVIDIA, _WSL_AMD = "usr/lib/wsl/lib/libcuda.so.1", "opt/rocm/lib/libhsa-runtime64.so"
_HIDING = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def torch_facts() -> list[str]:
    """Its build, and why that does not start. An engine's own Python runs this too, with only torch."""
    build = "ROCm" if torch.version.hip else "CUDA" if torch.version.cuda else "CPU"
    build = "XPU" if getattr(torch.version, "xpu", None) else build
    try:
        (torch.xpu if build == "XPU" else torch.cuda).init()
    except (RuntimeError, AssertionError) as error:
        return [build, str(error)]
    return [build, ""]


def fault(facts: list[str], whose: str = "torch") -> str | None:
    """In two sentences, the cause and the remedy. None if the machine has no GPU to speak of."""
    if not (found := makers()):
        return None
    build, reason = facts
    maker = next((maker for maker in found if _BUILDS[maker] == build), found[0])
    cause, remedy = _explain(maker, build, plain(reason.partition("\n")[0].partition(". ")[0], 160))
    return (
        f"This machine has an {maker} GPU, but {whose} {cause}. {remedy}, or add --device cpu to use the CPU."
    )


def _explain(maker: str, build: str, reason: str) -> tuple[str, str]:
    if build != _BUILDS[maker]:
        return f"is a {build} build", f"Install torch's {_BUILDS[maker]} build from pytorch.org"
    if "driver" not in reason and (hiding := next((name for name in _HIDING if name in os.environ), None)):
        return f"finds none with {hiding}='{plain(os.environ[hiding], 60)}'", "Correct or unset that"
    if maker != "NVIDIA":
        return f"cannot use it ({reason})", "Check its driver, and that this user is in the group `render`"
    if "too old" in reason or "insufficient" in reason:
        where = " in Windows" * (ROOT / _WSL_NVIDIA).exists()
        return (
            "is built for a later CUDA than the driver has",
            f"Update the driver{where}, install torch's build for the CUDA that nvidia-smi shows",
        )
    if "NoNewPrivs:\t1" in _read(ROOT / "proc/self/status") and not (ROOT / "dev/nvidia-uvm").exists():
        return (
            "may not load the driver's modules, since this process can gain no privileges",
            "Take NoNewPrivileges out of the service's unit, run `nvidia-modprobe -u -c 0` first",
        )
    return f"cannot use it ({reason})", "Check the driver with nvidia-smi, give a container `--gpus all`"


def makers() -> list[str]:
    """Of the machine's cards, the likeliest to be meant first."""
    found = {"NVIDIA"} if (ROOT / _WSL_NVIDIA).exists() else set()
    if (ROOT / "dev/dxg").exists() and (ROOT / _WSL_AMD).exists():
        found.add("AMD")
    for device in ROOT.glob("sys/bus/pci/devices/*"):
        maker = _MAKERS.get(_read(device / "vendor"))
        is_built_in = {
            "AMD": int(_read(device / "mem_info_vram_total") or 0) < _LEAST_AMD_BYTES,
            "Intel": device.name.split(":")[1] == "00",  # the processor's own bus
        }
        if maker and _read(device / "class").startswith(_DISPLAY) and not is_built_in.get(maker):
            found.add(maker)
    return [maker for maker in _BUILDS if maker in found]


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text().strip()
    return ""
