"""What a process can count on from this machine: memory, files that lie in it, and open files."""

import ctypes
import os
import platform
import re
import resource
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

_CLOSE_ON_EXEC = 1
_USABLE = 0.9  # of all memory, beside the system itself


def free_memory() -> int:
    """What the system says is available, within the container's limit."""
    found = [psutil.virtual_memory().available]
    with suppress(OSError, ValueError):  # without a limit, the file says "max"
        own = Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip()
        group = Path("/sys/fs/cgroup") / own
        used = re.findall(r"^anon (\d+)", (group / "memory.stat").read_text(), re.MULTILINE)
        found.append(int((group / "memory.max").read_text()) - sum(map(int, used)))
    return min(found)


def more_memory(needed: int) -> str | None:
    """What would free that much, if anything would."""
    whole = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if is_wsl() and needed > whole * _USABLE:
        return "Give WSL more memory in .wslconfig, if Windows has it"
    return "Close other programs, or raise the container's limit" if needed <= whole * _USABLE else None


def is_wsl() -> bool:
    return "microsoft" in platform.release().lower()


def release_free_memory() -> None:
    """glibc keeps what is freed between blocks that are still in use. Other C libraries have no such call."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def memory_file() -> int:
    """The descriptor of a file with no name, which on Linux never touches a disk.

    Some builds of Python, such as conda-forge's, lack `os.memfd_create`, and /dev/shm is tiny in containers.
    """
    if sys.platform != "linux":
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"pulse", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def allow_open_files(count: int) -> int:
    """Raises this process's limit, as far as it may, and returns it. Many systems start it at 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:  # no limit is -1 on Linux
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(count, hard) if hard >= 0 else count, hard))
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return soft if soft >= 0 else count
