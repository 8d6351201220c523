"""How much memory this process can count on."""

import os
import re
from contextlib import suppress
from pathlib import Path


def free_memory() -> int:
    """What Linux says is available, within the container's limit. Elsewhere, all of the memory."""
    found = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    with suppress(OSError):
        found += [
            1024 * int(kb) for kb in re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())
        ]
    with suppress(OSError, ValueError):  # without a limit, the file says "max"
        own = Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip()
        group = Path("/sys/fs/cgroup") / own
        used = re.findall(r"^anon (\d+)", (group / "memory.stat").read_text(), re.MULTILINE)
        found.append(int((group / "memory.max").read_text()) - sum(map(int, used)))
    return min(found)
