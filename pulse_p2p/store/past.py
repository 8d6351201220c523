"""A trainer's earlier versions, in about one model's worth of disk.

What the archive drops is moved here: a snapshot, and the patches that follow it. That snapshot alone would
fill the allowance. So a thread turns the patches round, to lead back from the next snapshot, and the old one
goes. The oldest versions can then go one at a time. The archive takes back whatever room it needs.
"""

import logging
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np

from pulse_p2p.checkpoints import atomic
from pulse_p2p.codec import segment
from pulse_p2p.errors import HomeError, Malformed, PulseError, WrongBase
from pulse_p2p.limits import MAX_PAST_VERSIONS, MIB
from pulse_p2p.machine import allow_open_files
from pulse_p2p.store.archive import write_announcement
from pulse_p2p.store.stored import FIRST, PAST, SIZE, Stored, StoredVersion

log = logging.getLogger(__name__)

_AWAITED_MODELS, _LEAST_AWAITED = 2.6, 64 * MIB  # that it may hold while a mirror has yet to take them
_GROWTH = 1.1  # a patch is at most about this much larger backwards
_CLOSING_SECONDS = 3.0


class Past:
    def __init__(self, home: Path, swarm: bytes) -> None:
        self.awaited: Callable[[], int | None] = lambda: None  # the first version that a mirror lacks
        self._folder, self._stored = home / PAST, Stored(home, swarm)
        self._model = self._room = self._reserved = 0
        self._lock, self._woken = threading.RLock(), threading.Event()
        self._is_closing = self._must_stop = False
        self._unturned: set[int] = set()  # snapshots whose patches cannot be turned
        for leftover in self._folder.glob(f"{atomic.TEMPORARY}*"):
            leftover.unlink()
        self.used = self._measure()
        self._thread = threading.Thread(target=self._run, name="pulse-past", daemon=True)
        self._thread.start()

    def take(self, paths: Iterable[Path]) -> None:
        """Moves those that it can."""
        with self._lock:
            for path in paths:
                with suppress(OSError, HomeError):
                    self._folder.mkdir(exist_ok=True)
                    if path.name == "1.version":
                        with self._stored.open(1) as first, atomic.replacing(self._folder / FIRST) as file:
                            write_announcement(file, first.announcement)
                    path.rename(self._folder / path.name)
            self.used = self._measure()

    def fit(self, room: int, model_bytes: int) -> None:
        """At once, since the archive is about to use all but `room`."""
        with self._lock:
            self._room, self._model = room, model_bytes
            if self.used + self._reserved > max(room, 0):
                self._must_stop = True
                self._drop(room)
        self.wake()

    def wake(self) -> None:
        if self.used:
            self._woken.set()

    def close(self) -> None:
        """What takes long is left to the next start."""
        self._is_closing = True
        self._woken.set()
        self._thread.join(_CLOSING_SECONDS)
        with self._lock:
            self._room, self._must_stop = 0, True
        self._thread.join()

    def _run(self) -> None:
        is_last = False
        while not is_last:
            self._woken.wait()
            self._woken.clear()
            is_last = self._is_closing
            try:
                self._tidy()
            except OSError as error:
                log.warning("Earlier versions were not tidied: %s.", error.strerror)

    def _tidy(self) -> None:
        while self.used:
            with self._lock:
                if self._room <= 0:
                    return
                own, awaited = self._numbers("version"), self.awaited()
                is_awaited = awaited is not None and awaited <= max(own, default=0)
                if is_awaited and self.used <= max(_AWAITED_MODELS * self._model, _LEAST_AWAITED):
                    return
                first = min(self._numbers("safetensors") - self._unturned, default=0)
                if self.used <= self._model or not first:
                    self._drop(self._model)
                    return
                self._must_stop = False
            try:
                self._turn(first)
            except (PulseError, OSError):
                self._unturned.add(first)
            finally:
                with self._lock:
                    self._reserved, self.used = 0, self._measure()

    def _turn(self, first: int) -> None:
        """From this snapshot to the next, a block at a time."""
        found = self._stored.listing()
        last = min((version for version in found.snapshots if version > first), default=0)
        if not 0 < last - first <= MAX_PAST_VERSIONS:
            raise HomeError("no snapshot follows")
        allow_open_files(2 * (last - first) + 1024)
        with ExitStack() as stack:
            versions = [
                stack.enter_context(self._stored.open(v, weights=v == first)) for v in range(first, last + 1)
            ]
            if any(each.manifest.layout != versions[0].manifest.layout for each in versions):
                raise Malformed("the layout changes")
            kept = self._reserve(versions)
            files = {}
            for each in versions[len(versions) - 1 - kept : -1]:
                path = self._folder / f"{each.manifest.version}.back"
                write_announcement(file := stack.enter_context(atomic.replacing(path)), each.announcement)
                files[each.manifest.version] = file, list[int]()
            for block in versions[0].layout.blocks if files else ():
                bits, dtype = versions[0].checked(block), block.tensor.dtype
                for each in versions[1:]:
                    if self._must_stop:
                        raise HomeError("the room is needed")
                    back, into = b"", files.get(each.manifest.version - 1)
                    if coded := each.segment(block):
                        change, undo = segment.decode(bits, coded, dtype)
                        change.write(new := bits.copy())
                        if not segment.matches(new, coded):
                            raise WrongBase("a patch is damaged")
                        back, bits = segment.encode(new, bits, dtype, undo)[0] if into else b"", new
                    if into:
                        into[0].write(back)
                        into[1].append(len(back))
            for file, sizes in files.values():
                file.write(np.array(sizes, SIZE).tobytes())
        with self._lock:
            for name in (f"{first}.safetensors", *(f"{version}.version" for version in range(first, last))):
                (self._folder / name).unlink(missing_ok=True)

    def _reserve(self, versions: list[StoredVersion]) -> int:
        """Makes room for as many of their latest patches as may be kept, and returns that number."""
        sizes = [
            int(_GROWTH * (each.starts[-1] - each.starts[0]))
            + len(each.announcement.raw)
            + each.starts.nbytes
            for each in reversed(versions[1:])
        ]
        with self._lock:
            room = self._room - self._model // 16 - self.used  # patches go on arriving meanwhile
            for path in (self._folder / f"{older}.back" for older in sorted(self._numbers("back"))):
                if room >= sum(sizes):
                    break
                room += path.stat().st_size
                path.unlink()
            kept = int(np.searchsorted(np.cumsum(sizes), room, side="right"))
            self._reserved, self.used = sum(sizes[:kept]), self._measure()
        return kept

    def _drop(self, most: int) -> None:
        """What cannot be rebuilt, and then the oldest versions."""
        if not self._folder.exists():
            return
        found, files = self._stored.listing(), dict[int, list[Path]]()
        for path in self._folder.iterdir():
            if path.suffix in (".version", ".safetensors", ".back") and path.stem.isdecimal():
                files.setdefault(int(path.stem), []).append(path)
        found.has_origin = False
        ways, gone = found.bases(), set[int]()
        for version in sorted(files):
            is_lost = version not in ways or ways[version] in gone
            if is_lost or self.used > most or len(files) - len(gone) > MAX_PAST_VERSIONS:
                gone.add(version)
                for path in files[version]:
                    self.used -= _own_bytes(path)
                    path.unlink()
        if gone or self.used > most:
            self._drop_blobs(most)

    def _drop_blobs(self, most: int) -> None:
        if blobs := set(self._folder.glob("*.blob")):
            named = {ref.hash.hex() for manifest in self._stored.manifests() for ref in manifest.refs}
            for path in blobs:
                if path.stem not in named:
                    path.unlink()
        if self._measure() > most:  # only version 1's record and blobs are left
            for path in (self._folder / FIRST, *blobs):
                path.unlink(missing_ok=True)
        self.used = self._measure()

    def _numbers(self, suffix: str) -> set[int]:
        return {int(path.stem) for path in self._folder.glob(f"*.{suffix}") if path.stem.isdecimal()}

    def _measure(self) -> int:
        return sum(map(_own_bytes, self._folder.glob("[0-9a-f]*.*")))


def _own_bytes(path: Path) -> int:
    """The snapshot of version 1 takes none, where it is another name for the origin."""
    with suppress(FileNotFoundError):
        return status.st_size if (status := path.stat()).st_nlink == 1 else 0
    return 0
