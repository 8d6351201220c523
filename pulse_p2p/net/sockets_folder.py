"""A private folder for a daemon's sockets. One that a killed node has left goes at the next start."""

import fcntl
import os
import re
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX, _HELD = "p2pd-", "held"
_SHARED = Path("/tmp")
_SHORT_PATH = re.compile(r"[A-Za-z0-9_./-]{1,62}")  # a socket's path has 104 bytes, and 41 are added to this


@contextmanager
def sockets_folder(home: Path | None) -> Iterator[Path]:
    """In the home folder, which the caller has locked, if sockets work there."""
    for leftover in home.glob(f"{_PREFIX}*") if home else ():
        shutil.rmtree(leftover, ignore_errors=True)
    for leftover in _SHARED.glob(f"{_PREFIX}*"):
        with suppress(OSError), (leftover / _HELD).open("rb") as file:
            if leftover.lstat().st_uid == os.getuid():
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(leftover)
    # TemporaryDirectory recurses without end if the folder cannot be written to when it is removed.
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=home if home and _takes_sockets(home) else _SHARED))
    try:
        with (folder / "new").open("wb") as held:
            fcntl.flock(held, fcntl.LOCK_EX)
            (folder / "new").rename(folder / _HELD)  # only now, or another node could find it free
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _takes_sockets(folder: Path) -> bool:
    if not _SHORT_PATH.fullmatch(str(folder)):
        return False
    try:
        with (
            tempfile.TemporaryDirectory(prefix=_PREFIX, dir=folder) as name,
            socket.socket(socket.AF_UNIX) as probe,
        ):
            probe.bind(f"{name}/probe")
    except OSError:  # some network and WSL file systems
        return False
    return True
