"""Keeps a trainer whose home is a copy, such as a restored backup, from signing a number a second time.

The original may have signed more since the copy was made, and the peers that know of that may be offline. So
a copy skips as many numbers as could have been signed meanwhile. It is known by a mark, which is renewed with
each version: moving a folder leaves the time at which its files last changed, and no copy can be given that.
"""

import time
from contextlib import suppress
from dataclasses import dataclass

from pulse_p2p.store.home import FORMAT, Home

NAME = "signed"
_VERSION_NANOSECONDS = 1_000_000  # no version is encoded, signed and synced to disk in less


@dataclass(frozen=True)
class _Signed:
    format: int
    used: int
    at: int  # Unix nanoseconds, which also name the mark
    changed: int  # the mark's ctime


class Numbers:
    def __init__(self, home: Home, newest: int) -> None:
        """`newest` is the highest version that the home has stored."""
        self._home, record = home, home.read(NAME, _Signed)
        self.used, self.is_copy = max(newest, record.used if record else 0), False
        if record:
            mark = home.path / f"{NAME}-{record.at}"
            self.is_copy = not mark.exists() or mark.stat().st_ctime_ns != record.changed
            self.used += self.is_copy * (1 + max(time.time_ns() - record.at, 0) // _VERSION_NANOSECONDS)
        with suppress(OSError):  # the first version tries again, and says what is wrong
            self.renew()

    def renew(self) -> None:
        """Before each version is signed."""
        (mark := self._home.path / f"{NAME}-{(now := time.time_ns())}").touch()
        self._home.write(NAME, _Signed(FORMAT, self.used, now, mark.stat().st_ctime_ns))
        for earlier in set(self._home.path.glob(f"{NAME}-[0-9]*")) - {mark}:
            earlier.unlink()
