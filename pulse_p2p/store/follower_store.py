"""A follower's weights on disk. They only save a download, so it carries on when they do not fit."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from pulse_p2p.checkpoints.source import Source
from pulse_p2p.errors import NoRoom
from pulse_p2p.limits import MIB
from pulse_p2p.records.layout import Block
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.store.archive import Archive, Chunks
from pulse_p2p.store.partial import Partial
from pulse_p2p.store.restore import OnFound, Restored, restore, restore_partial
from pulse_p2p.text import size
from pulse_p2p.weights.replica import Replica

log = logging.getLogger(__name__)

JOIN_MODELS = 2.6  # the blocks, half as much in patches, and then the snapshot beside them
SHELF_MODELS = 2.25  # the least for a replica on disk: the snapshot, its patches, and every block anew
_ENGINE_BYTES = 3 * MIB  # its logs and plug-in
_MOST_SKIPPED = 64  # versions between tries, while the disk takes none


class FollowerStore:
    def __init__(self, home: Path, swarm: bytes, quota: int | None) -> None:
        self.archive = Archive(home / "weights", swarm, quota=quota)
        self._partial: Partial | None = Partial(home / "joining", swarm)  # until the first whole version
        self._quota, self._home = quota, home
        self._failures = self._to_skip = 0

    @property
    def is_joining(self) -> bool:
        return self._partial is not None

    @property
    def room(self) -> int:
        """That the weights could take in all, with what they have now. From any thread."""
        try:
            free = shutil.disk_usage(self._home).free + self.archive.shelf.disk_bytes
        except OSError:  # the home has gone
            return 0
        for path in (*self._home.glob("weights/*"), *self._home.glob("joining/*")):
            with suppress(OSError):  # the saver has just replaced it
                free += path.stat().st_size
        return (free if self._quota is None else min(free, self._quota)) - self.archive.aside

    def restore(self, replica: Replica, on_found: OnFound = lambda _: None) -> Restored:
        if self._partial and not self.archive.newest:
            return restore_partial(self._partial, replica, on_found)
        self._end_join()
        return restore(self.archive, replica, settle=True, on_found=on_found)

    def moved(self, info: VersionInfo, chunks: Chunks, replica: Replica) -> None:
        """While the replica is not whole."""
        models = JOIN_MODELS + replica.budget.is_on_disk
        if self._quota is not None and models * self.archive.least_room(info) > self._quota:
            self._end_join()
        if self._partial:
            with self._ending_join_on_failure():
                self._partial.moved(info, chunks, replica)

    def add(self, block: Block, version: int, bits: np.ndarray) -> None:
        if self._partial:
            with self._ending_join_on_failure():
                self._partial.add(block, version, bits)

    def save(self, info: VersionInfo, chunks: Chunks, replica: Source, *, by_patch: bool) -> None:
        if self._to_skip:
            self._to_skip -= 1
            return
        try:
            self.archive.save(info, chunks, replica, by_patch=by_patch and not self._failures)
        except (OSError, NoRoom) as error:
            if self._partial:  # its room may be what is lacking
                self._end_join()
                self.save(info, chunks, replica, by_patch=False)
                return
            if not self._failures:
                log.warning(
                    "Version %d was not stored: %s. The node carries on, but a restart will fetch more.",
                    info.version,
                    getattr(error, "strerror", None) or str(error).rstrip("."),
                )
            self._failures += 1
            self._to_skip = min(2 ** min(self._failures - 1, 16) - 1, _MOST_SKIPPED)
            if self._quota is not None and self.archive.used() > self._quota:
                self.clear()
        else:
            self._failures = 0
            self._end_join()

    def lend(self, nbytes: int) -> Path:
        """A folder for an engine's checkpoint, which comes before the stored weights in the quota."""
        self.archive.aside = needed = nbytes + _ENGINE_BYTES
        if self._quota is not None and self.archive.used() > self._quota:
            self.clear()
            if self.archive.used() > self._quota:
                raise NoRoom(f"The engine needs {size(needed)} of disk for its checkpoint. Raise --max-disk.")
        return self._home / "engine"

    def clear(self) -> None:
        self._end_join()
        with suppress(OSError):
            self.archive.prune(None)

    def _end_join(self) -> None:
        if self._partial:
            self._partial.clear()
            self._partial = None

    @contextmanager
    def _ending_join_on_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            log.warning("The join goes on, but could not be resumed after a restart: %s.", error.strerror)
            self._end_join()
