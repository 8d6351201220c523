"""The one writer of a follower's replica. It carries out the planner's jobs and commits whole versions."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from pulse_p2p.codec import planes, segment
from pulse_p2p.errors import Malformed, PeerError, PulseError, WaitTimeout, WrongBase
from pulse_p2p.protocol import bitset
from pulse_p2p.protocol.commands import (
    Advance,
    BlockRead,
    Holdings,
    Install,
    Installed,
    Job,
    ReadBlock,
    Rebase,
)
from pulse_p2p.protocol.messages import VERSION_BYTES
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.store.archive import Archive, Chunks
from pulse_p2p.weights import transitions
from pulse_p2p.weights.feed import Feed
from pulse_p2p.weights.replica import UNKNOWN, Replica
from pulse_p2p.weights.source import Source


@dataclass(frozen=True)
class Commit:
    info: VersionInfo
    via: str  # patch, repair or full


def read_block(replica: Replica, command: ReadBlock) -> BlockRead:
    """Safe on any thread."""
    found = replica.copy(command.key)
    return BlockRead(command, found and found[0].to_bytes(VERSION_BYTES, "little") + planes.pack(found[1]))


class Keeper:
    def __init__(
        self, archive: Archive | None, on_commit: Callable[[Commit], None], *, verify: bool = False
    ) -> None:
        self.replica = Replica()
        self.feed = Feed()
        self.start_from: Source | None = None  # weights that may save fetching some blocks
        self.synced: VersionInfo | None = None
        self._archive, self._on_commit, self._verify = archive, on_commit, verify
        self._info: VersionInfo | None = None
        self._astray: set[bytes] = set()  # blocks that are not at the current version
        self._chunks: Chunks = ()
        self._fetched = 0  # bytes of blocks since the last commit
        self._rebased = False
        self._writing = threading.RLock()
        self._changed = threading.Condition()
        self._error: PulseError | None = None

    def resume(self, info: VersionInfo, *, stored: bool) -> Holdings:
        """Takes over a restored replica."""
        with self._writing:
            holdings = self._survey(info)
            if holdings.whole:
                self._commit(info, None, save=not stored)
            return holdings

    def run(self, job: Job) -> Holdings | Installed:
        with self._writing:
            if isinstance(job, Install):
                return self._install(job)
            return self._advance(job) if isinstance(job, Advance) else self._rebase(job)

    def stop(self, error: PulseError) -> None:
        """Wakes all who wait, with this error."""
        with self._changed:
            self._error = self._error or error
            self._changed.notify_all()

    def wait(self, version: int, timeout: float | None) -> VersionInfo:
        """The last whole version, once that is `version` or later."""
        with self._changed:
            self._changed.wait_for(
                lambda: self._error or (self.synced and self.synced.version >= version), timeout
            )
            if self.synced and self.synced.version >= version:
                return self.synced
            raise self._error or WaitTimeout(f"Version {version} did not arrive within {timeout:g} s.")

    @contextmanager
    def frozen(self, timeout: float | None = None) -> Iterator[VersionInfo]:
        """Waits until the replica is whole, and keeps it so."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            with self._writing:
                if self._info and not self._astray:
                    yield self._info
                    return
            with self._changed:
                left = None if deadline is None else deadline - time.monotonic()
                if not self._changed.wait_for(lambda: self._error or (self._info and not self._astray), left):
                    raise WaitTimeout(f"No whole version arrived within {timeout:g} s.")
                if self._error:
                    raise self._error

    def _advance(self, job: Advance) -> Holdings:
        direct = self._info is not None and not self._astray
        keep = direct and self.feed.wanted
        changes = transitions.advance(self.replica, job.info, job.segments, keep_changes=keep)
        if self._verify:
            transitions.rebase(self.replica, job.info, keep_ahead=True)
        holdings = self._survey(job.info)
        self._chunks = job.segments.chunks
        if holdings.whole:
            self._commit(job.info, changes if keep else None, by_patch=direct)
        return holdings

    def _rebase(self, job: Rebase) -> Holdings:
        forward = self._info is None or job.info.version > self._info.version
        if self.start_from:
            self.replica.reshape(job.info.layout)
            transitions.load(self.replica, self.start_from, UNKNOWN)
            self.start_from = None
        transitions.rebase(self.replica, job.info, keep_ahead=forward)
        holdings = self._survey(job.info)
        self._chunks, self._rebased = (), True
        if holdings.whole:
            self._commit(job.info, None)
        return holdings

    def _install(self, job: Install) -> Installed:
        block, info = job.block, self._info
        assert info is not None, "the planner installs only into a replica that has a version"
        try:
            bits = transitions.unpack_block(block, job.packed, job.info)
        except PeerError:
            return Installed(job.peer, block.key, honest=False, kept=False, whole=False)
        try:
            for coded in job.segments:
                segment.apply(bits, coded, block.tensor.dtype)
            sound = not job.segments or transitions.is_block_of(info, block, bits)
        except (WrongBase, Malformed):
            sound = False
        if sound and block.key in self._astray:
            with self.replica.writing(block, max(job.info.version, info.version)) as target:
                target[:] = bits
            self._fetched += block.nbytes
            if job.info.version <= info.version:
                self._astray.remove(block.key)
                if not self._astray:
                    self._commit(info, None)
        return Installed(job.peer, block.key, honest=True, kept=sound, whole=not self._astray)

    def _survey(self, info: VersionInfo) -> Holdings:
        held = [self.replica.versions.get(block.key, UNKNOWN) for block in info.layout.blocks]
        self._astray = {
            b.key for b, version in zip(info.layout.blocks, held, strict=True) if version != info.version
        }
        self._info = info
        return Holdings(
            bitset.of(place for place, version in enumerate(held) if version < info.version), not self._astray
        )

    def _commit(
        self,
        info: VersionInfo,
        changes: list[transitions.Patched] | None,
        *,
        by_patch: bool = False,
        save: bool = True,
    ) -> None:
        fetched, rebased, self._fetched, self._rebased = self._fetched, self._rebased, 0, False
        is_new = self.synced is None or self.synced.version != info.version
        if is_new:
            if self._archive and save:
                self._archive.save(info, self._chunks, self.replica, by_patch=by_patch)
            self.feed.add(info.version, info.layout, changes)
            via = (
                "patch"
                if not fetched
                else "full"
                if rebased and 2 * fetched > info.layout.nbytes
                else "repair"
            )
            self._on_commit(Commit(info, via))
        with self._changed:
            self.synced = info
            self._changed.notify_all()
