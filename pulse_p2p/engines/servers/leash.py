"""A script that ends an engine's processes and removes what they leave. Usage: leash.py SESSION FOLDER.

It acts when its input closes, which also happens if the node is killed. Engines clean up badly after a crash
or a kill, and their shared memory would stay taken until the machine restarts. So this notes the shared
memory that they map while they live. FOLDER is the engine's temporary folder, which has its sockets.
The first line of input lists the inodes of the shared memory that is older than the engine.
"""

import os
import select
import shutil
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

SHARED = Path("/dev/shm")
_LOOK_SECONDS = 0.5
_DYING_SECONDS = 3.0


def processes() -> Iterator[tuple[int, int]]:
    """The id and the session of each one that lives."""
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            state, _, _, session, *_ = (folder / "stat").read_bytes().rpartition(b")")[2].split()
            if state != b"Z":
                yield int(folder.name), int(session)


def members(session: int) -> list[int]:
    return [process for process, own in processes() if own == session]


def segments() -> dict[int, str]:
    """By inode, because a semaphore is mapped under a name that it no longer has."""
    with suppress(OSError), os.scandir(SHARED) as entries:
        return {entry.inode(): entry.path for entry in entries}
    return {}


def mapped(by: list[int]) -> set[int]:
    found: set[int] = set()
    for process in by:
        with suppress(OSError):
            lines = Path(f"/proc/{process}/maps").read_bytes().splitlines()
            found.update(int(line.split()[4]) for line in lines if b" %s/" % bytes(SHARED) in line)
    return found


def main(session: int, folder: str) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # a service manager signals all at once
        signal.signal(number, signal.SIG_IGN)
    older, own, is_held = set(map(int, sys.stdin.readline().split())), set[int](), True
    while is_held:
        is_held = not select.select([sys.stdin], [], [], _LOOK_SECONDS)[0]
        if new := segments().keys() - older - own:
            own |= new & mapped(members(session))
    deadline = time.monotonic() + _DYING_SECONDS
    while (left := members(session)) and time.monotonic() < deadline:
        for process in left:
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
        time.sleep(0.02)
    if own:  # what another program has mapped is not the engine's alone
        own -= mapped([process for process, other in processes() if other != session])
    for inode, path in segments().items():
        if inode in own:
            with suppress(OSError):
                os.unlink(path)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
