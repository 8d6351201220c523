"""The one writer of a follower's replica. It carries out the planner's writes and commits whole versions.

The planner decides, on the network thread, and this carries out its decisions in order, on the writer's
thread. While blocks are at different versions, the replica is of use only to other joiners. The moment that
the last block reaches the current version is a *commit*: its changes are queued for the engine, whoever
waits for it is woken, and another thread stores it. A reader that needs all the weights at once, such as an
export, holds the replica `frozen`, which keeps the next write waiting.

While a patch arrives, its segments are applied tentatively. Peers are still given the old bits, and anything
but the rest of that patch takes them back first. So a patch that never completes costs no whole version.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from pulse_p2p.checkpoints.source import Source, base_of
from pulse_p2p.checkpoints.tensors import cast_like
from pulse_p2p.codec import pool, segment
from pulse_p2p.errors import (
    Malformed,
    PeerError,
    PulseError,
    WaitTimeout,
    WrongBase,
)
from pulse_p2p.records.budget import Budget
from pulse_p2p.records.layout import SCALES, Block, Layout
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.store.archive import Chunks
from pulse_p2p.store.follower_store import FollowerStore
from pulse_p2p.store.saver import Saver
from pulse_p2p.swarm import bitset
from pulse_p2p.swarm.commands import (
    Advance,
    Holdings,
    Install,
    Installed,
    Prepare,
    ReadBlock,
    Rebase,
    ReplicaWrite,
    Result,
    StartReport,
    Void,
)
from pulse_p2p.versions.supplier import OriginWeights, read_block
from pulse_p2p.weights import transitions
from pulse_p2p.weights.feed import Feed, Intake
from pulse_p2p.weights.grid import GridSource, in_turn
from pulse_p2p.weights.replica import UNKNOWN, Replica, block_hash


@dataclass
class _Begun:
    """A patch to a whole replica."""

    patcher: transitions.Patcher
    intake: Intake | None
    chunks: int = 0  # whose segments have been seen to, as bits


class ReplicaWriter:
    def __init__(
        self,
        store: FollowerStore | None,
        on_commit: Callable[[VersionInfo, str], None],  # and how it came: patch, repair or full
        *,
        verify: bool = False,
        plan: Callable[[int], Budget] = Budget,
    ) -> None:
        self.replica = Replica(store.archive.shelf if store else None, plan)
        self.feed = Feed()
        self.start_from: Source | None = None  # weights that may save fetching some blocks
        self.origin: OriginWeights | None = None  # those weights, if they are version 1
        self.synced: VersionInfo | None = None
        self.on_damage: Callable[[], None] = lambda: None  # must have the planner rebase
        self.admit: Callable[[VersionInfo], None] | None = None  # before a first join fetches anything
        self.voids = 0  # times that the version which it held has been taken back
        self._based: set[bytes] = set()  # blocks that were loaded with the origin's bits
        self._store, self._on_commit, self.verify = store, on_commit, verify
        self._info: VersionInfo | None = None
        self._astray: set[bytes] = set()  # blocks that are not at the current version
        self._ahead: dict[bytes, VersionInfo] = {}  # those of them that came at a later one
        self._chunks: Chunks = ()
        self._fetched = 0  # bytes of blocks since the last commit
        self._rebased = False
        self._begun: _Begun | None = None
        self._saver = Saver(self.replica)
        self._writing = threading.RLock()
        self._changed = threading.Condition()
        self._error: PulseError | None = None

    def resume(self, info: VersionInfo, *, stored: bool) -> Holdings:
        """Takes over a restored replica."""
        with self._writing:
            holdings = self._survey(info)
            if self._store and self._store.is_joining:
                self._rebased = True
                self._fetched = sum(b.nbytes for b in info.layout.blocks if b.key not in self._astray)
            if holdings.whole:
                self._commit(info, None, save=not stored)
            return holdings

    def run(self, write: ReplicaWrite | ReadBlock) -> Result:
        if isinstance(write, ReadBlock):
            return read_block(self.replica, self._ahead.get(write.item.key, self._info), write, self.origin)
        with self._writing:
            if isinstance(write, Prepare):
                self._prepare(write)
                return write
            if not (isinstance(write, Advance) and self._follows(write.info)):
                self._take_back()
                self._saver.finish()
            if isinstance(write, Void):
                self._void()
                return write
            if isinstance(write, Install):
                return self._install(write)
            return self._advance(write) if isinstance(write, Advance) else self._rebase(write)

    def finish_saving(self) -> None:
        with self._writing:
            self._saver.finish()

    def rehouse(self) -> None:
        """After the plan has changed."""
        with self._writing:
            self._saver.finish()
            self.replica.rehouse()

    def lend(self, nbytes: int) -> Path:
        """While it is frozen: a folder where this much may be written, within the disk quota."""
        assert self._store
        self.finish_saving()
        return self._store.lend(nbytes)

    def close(self) -> None:
        """Waits for the disk."""
        self._saver.close()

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
        """Waits until the replica is whole, hashes it in case a bit has flipped, and keeps it so."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            with self._writing:
                if self._info and not self._astray and self._is_sound(self._info):
                    yield self._info
                    return
            with self._changed:
                left = None if deadline is None else deadline - time.monotonic()
                if not self._changed.wait_for(lambda: self._error or (self._info and not self._astray), left):
                    raise WaitTimeout(f"No whole version arrived within {timeout:g} s.")
                if self._error:
                    raise self._error

    def _is_sound(self, info: VersionInfo) -> bool:
        self._take_back()
        transitions.rebase(self.replica, info, keep_ahead=False)
        if not (is_whole := self._survey(info).whole):
            self.on_damage()
        return is_whole

    def _void(self) -> None:
        self.replica.versions = dict.fromkeys(self.replica.versions, UNKNOWN)
        self._info, self._astray, self._based, self._chunks = None, set(), set(), ()
        self.feed.clear()
        with self._changed:
            self.synced, self.voids = None, self.voids + 1
        if self._store:
            self._store.clear()

    def _follows(self, info: VersionInfo) -> bool:
        """Whether it is the next version of a whole replica, with the same layout."""
        held = self._info
        return bool(
            held and not self._astray and (held.version + 1, held.layout) == (info.version, info.layout)
        )

    def _begin(self, info: VersionInfo) -> _Begun:
        if self._begun is None or self._begun.patcher.info.announcement.id != info.announcement.id:
            self._take_back()
            intake = self.feed.intake(info.layout, self.replica.budget.backlog)
            keep, as_stored = intake.add if intake else None, self.feed.as_stored
            self._begun = _Begun(transitions.Patcher(self.replica, info, keep, as_stored=as_stored), intake)
        return self._begun

    def _prepare(self, write: Prepare) -> None:
        info, segments = write.info, write.segments
        if not self._follows(info):
            return
        begun, room = self._begin(info), self.replica.budget.undos
        scales = info.layout.specs[SCALES].blocks() if begun.patcher.needs_scales else ()
        if any(segments.get(block) is None for block in scales):
            return
        here = bitset.of(index for index, chunk in enumerate(segments.chunks) if chunk is not None)
        blocks, begun.chunks = segments.touching(bitset.members(here & ~begun.chunks)), here
        self.replica.tentative = info.version
        begun.patcher.patch(segments, blocks, lambda: self.replica.undo_bytes(0) < room)

    def _take_back(self) -> None:
        self._begun = None
        self.replica.take_back()

    def _keep_up(self) -> bool:
        self._saver.keep_up()
        return True

    def _advance(self, write: Advance) -> Holdings:
        direct = self._info is not None and not self._astray
        begun, intake = self._begin(write.info) if self._follows(write.info) else None, None
        if begun:
            self._begun, intake = None, begun.intake
            self.replica.confirm()
            begun.patcher.patch(write.segments, write.info.layout.blocks, self._keep_up)
        else:
            transitions.advance(self.replica, write.info, write.segments)
        if self.verify:
            transitions.rebase(self.replica, write.info, keep_ahead=True)
        holdings = self._survey(write.info)
        self._chunks = write.segments.chunks
        if holdings.whole:
            self._commit(write.info, intake, by_patch=direct)
        elif self._store:
            self._saver.finish()
            self._store.moved(write.info, self._chunks, self.replica)
        return holdings

    def _rebase(self, write: Rebase) -> Holdings:
        if self.admit and self._info is None:
            self.admit(write.info)
        forward = self._info is None or write.info.version > self._info.version
        is_recheck = write.info is self._info
        report, self.start_from = self._start(self.start_from, write.info) if self.start_from else None, None
        transitions.rebase(self.replica, write.info, keep_ahead=forward)
        holdings = self._survey(write.info)
        self._chunks, self._rebased = (), self._rebased or not is_recheck
        if holdings.whole:
            self._commit(write.info, None)
        elif self._store:
            self._store.moved(write.info, (), self.replica)
        return replace(holdings, start=report)

    def _start(self, given: Source, info: VersionInfo) -> StartReport:
        """Fills the empty blocks from the checkpoint to start from."""
        source, origin, blocks = _like(given, info.layout), info.origin(), info.layout.blocks
        self.replica.reshape(info.layout)

        def load(block: Block) -> bytes:
            if (bits := base_of(source, block)) is None:
                return b""
            found = block_hash(bits)
            if block.key not in self.replica.versions:
                with self.replica.writing(block, UNKNOWN) as target:
                    target[:] = bits
                if found == origin.get(block.key):
                    self._based.add(block.key)
            return found

        loaded = {
            b: found
            for some in in_turn(blocks)
            for b, found in zip(some, pool.run(load, some, None), strict=True)
        }
        hashes = [loaded[block] for block in blocks]
        as_origin = [
            found == origin[b.key] for b, found in zip(blocks, hashes, strict=True) if b.key in origin
        ]
        if as_origin and all(as_origin):
            self.origin = OriginWeights(source, origin)
        return StartReport(
            info.layout.digest(b"".join(hashes)) if all(hashes) else None,
            sum(found == info.table.hash(place) for place, found in enumerate(hashes)),
            self.origin is not None,
        )

    def _install(self, write: Install) -> Installed:
        block, info = write.block, self._info
        assert info is not None, "the planner installs only into a replica that has a version"
        result = Installed(
            write.peer, block.key, honest=True, kept=False, whole=False, shortcut=write.shortcut
        )
        if write.shortcut and not self._is_based(block):  # it has been filled since the request
            return result
        try:
            base = self.replica.read(block) if write.shortcut else None
            bits = transitions.unpack_block(block, write.packed, write.info, base)
        except PeerError:
            return replace(result, honest=False)
        try:
            for coded in write.segments:
                segment.apply(bits, coded, block.tensor.dtype)
            sound = not write.segments or transitions.is_block_of(info, block, bits)
        except (WrongBase, Malformed):
            sound = False
        if sound and block.key in self._astray:
            with self.replica.writing(block, max(write.info.version, info.version)) as target:
                target[:] = bits
            self._fetched += 0 if write.shortcut else block.nbytes
            if self._store:
                self._store.add(block, self.replica.versions[block.key], bits)
            if write.info.version <= info.version:
                self._astray.remove(block.key)
                if not self._astray:
                    self._commit(info, None)
            else:
                self._ahead[block.key] = write.info
        return replace(result, kept=sound, whole=not self._astray)

    def _is_based(self, block: Block) -> bool:
        return block.key in self._based and self.replica.versions.get(block.key) == UNKNOWN

    def _survey(self, info: VersionInfo) -> Holdings:
        held = [self.replica.versions.get(block.key, UNKNOWN) for block in info.layout.blocks]
        self._astray = {
            b.key for b, version in zip(info.layout.blocks, held, strict=True) if version != info.version
        }
        self._ahead = {
            key: later
            for key, later in self._ahead.items()
            if self.replica.versions.get(key) == later.version > info.version
        }
        self._info = info
        missing = [place for place, version in enumerate(held) if version < info.version]
        based = (place for place in missing if self._is_based(info.layout.blocks[place]))
        return Holdings(bitset.of(missing), not self._astray, bitset.of(based))

    def _commit(
        self,
        info: VersionInfo,
        intake: Intake | None,
        *,
        by_patch: bool = False,
        save: bool = True,
    ) -> None:
        fetched, rebased, self._fetched, self._rebased = self._fetched, self._rebased, 0, False
        is_new = self.synced is None or self.synced.version != info.version
        if is_new:
            self.feed.add(info.version, info.layout, intake)
            is_full = rebased and 2 * fetched > info.layout.nbytes
            via = "full" if is_full else "repair" if fetched else "patch"
            self._on_commit(info, via)
        with self._changed:
            self.synced = info
            self._changed.notify_all()
        if is_new and save and self._store:
            self._saver.submit(info.version, partial(self._store.save, info, self._chunks, by_patch=by_patch))


def _like(given: Source, layout: Layout) -> Source:
    """A checkpoint as the trainer would have published it as a first version."""
    if SCALES in given.layout.specs:  # this node's own snapshot
        return given
    source = cast_like(given, layout.served)
    return GridSource(source, layout) if layout.is_on_grid else source
