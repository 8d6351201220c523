"""Brings the replica to the head. Joining, catching up, repair and resync are all this one loop.

The replica stands at a *current* version. Each of its blocks is at that version, ahead of it, or missing.
Two things happen side by side. Patches move the current version up by one, carrying the blocks that are at
it. Missing blocks are fetched at whatever version a neighbour has, and rolled forward if they are behind. The
replica is *whole* when every block is at the current version; only then does anyone see it. While the next
patch arrives, the writer *prepares* it, so that little is left to do after its last chunk.

When the next patch makes no progress, it climbs a ladder:

    at once               take the chunk from whoever offers it; ask a second holder if it is late
    patience / 2          ask every neighbour that should have it, the trainer too; look for more neighbours
    patience              apply the segments that did arrive, and fetch the other blocks
    patience, no chunks   rebase onto the newest version that a neighbour holds whole

Where chunks are large for the link, each rung waits a few chunks' time longer. The last two rungs wait until
a neighbour holds a later version whole, so a node does not give up the version that it has for one that
nobody can supply.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from pulse_p2p.limits import HISTORY
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.swarm import bitset
from pulse_p2p.swarm.cache import VersionCache
from pulse_p2p.swarm.commands import (
    Advance,
    Holdings,
    Install,
    Installed,
    Prepare,
    Rebase,
    ReplicaWrite,
    Say,
    Void,
)
from pulse_p2p.swarm.gossip.picker import Wants
from pulse_p2p.swarm.messages import Item, Kind, Status
from pulse_p2p.swarm.neighbour import Neighbour
from pulse_p2p.swarm.sync import costs
from pulse_p2p.swarm.sync.arrivals import Arrival, Arrivals
from pulse_p2p.swarm.sync.start import Start
from pulse_p2p.swarm.tuning import Tuning

_SLACK_CHUNKS = 4
_SLOW_RATE = 125_000  # 1 Mbit/s, for a link that has not shown more


@dataclass(frozen=True)
class Supply:
    """What a mirror can do for this node."""

    snapshot: int = 0  # the version whose blocks it has
    is_first: bool = False  # they are to be taken rather than the peers'
    is_awaited: bool = False  # it is too soon to choose between it and the peers
    is_sending: bool = False  # records or chunks
    is_past: bool = False  # it is the only source, and no longer has the next patch


class Planner:
    def __init__(self, cache: VersionCache, tuning: Tuning, *, prepares: bool = True) -> None:
        self._cache = cache
        self._tuning = tuning
        self.info: VersionInfo | None = None  # the current version
        self.status = Status(0, False)  # as of the last write that has finished
        self.synced = 0  # the last version that was whole
        self.missing = self.missing_bytes = 0
        self.is_preparing = False
        self.prepares, self._prepared = prepares, (0, 0)  # a version, and the chunks that it had then
        self.is_suspect = False  # a block has failed its hash, so all are to be hashed again
        self._busy = False  # an Advance or a Rebase is under way
        self._voids = 0  # under way; the writes before them no longer count
        self._target = 0  # a version to rebase onto, once its records are here
        self.start = Start(cache, tuning.patience)
        self.mirror = Supply()
        self._arrivals = Arrivals(cache, tuning.stall)
        self._to_compare: dict[Item, int] = {}  # records that tell whether blocks are cheaper than patches
        self._slack = 0.0
        self._installing: set[bytes] = set()
        self._head, self._supplied = 0, False  # as `writes` last saw them
        self._patch_moved = 0.0  # when the next patch last made progress, or had no need to
        self._rest_moved = 0.0  # the same for blocks and records

    @property
    def current(self) -> int:
        return self.info.version if self.info else 0

    @property
    def _stays(self) -> bool:
        """At a mirror's snapshot, until it has all of it. A mirror has no block at any later version."""
        return bool(self.missing) and self.mirror.is_first and self.mirror.snapshot == self.current

    def resume(self, info: VersionInfo, holdings: Holdings, now: float) -> None:
        self.info = info
        self.moved(holdings, now)

    def suspect(self) -> None:
        self.is_suspect = True

    def progressed(self, item: Item, now: float) -> None:
        if item.kind != Kind.CHUNK:
            self._rest_moved = now
            if item.kind == Kind.SHORTCUT or item in self.start.lacking:
                self.start.progressed(now)
        elif item.version == self.current + 1:
            self._patch_moved = now

    def block_arrived(self, sender: Neighbour, item: Item, reply: bytes, now: float) -> None:
        if item.key not in self._installing:
            self._arrivals.add(Arrival.of(sender, item, reply, now))

    def void(self) -> Iterator[Void]:
        """The ledger has taken manifests back. A replica that is whole at one that it kept can stay."""
        self._target, self._to_compare, self._arrivals.by_key = 0, {}, {}
        self.start.abandon()
        is_settled = self.status.whole and not self._busy and not self._installing
        if self.info and not (is_settled and self._cache.ledger.holds(self.info.announcement)):
            self.info, self.status, self.synced, self.missing = None, Status(0, False), 0, 0
            self._busy, self._voids = True, self._voids + 1
            yield Void()

    def voided(self) -> None:
        self._voids -= 1
        self._busy = self._voids > 0

    def moved(self, holdings: Holdings, now: float) -> None:
        if self._voids:
            return
        self._busy = False
        self._patch_moved = self._rest_moved = now
        self._report(holdings.missing, holdings.whole)
        if self.info:
            starts = self.info.layout.block_starts
            self.missing_bytes = sum(
                starts[stop] - starts[start] for start, stop in bitset.runs(self.missing)
            )
            self.start.moved(holdings, self.info, now)

    def installed(self, result: Installed, now: float) -> None:
        self._installing.remove(result.key)
        self._rest_moved = now
        if result.shortcut and not result.honest:
            self.start.spoiled()
        if result.kept and self.info and not self._busy:  # if busy, the holdings to come include it
            place = self.info.layout.index[result.key]
            self.missing_bytes -= (self.missing >> place & 1) * self.info.layout.blocks[place].nbytes
            self._report(self.missing & ~(1 << place), result.whole)

    def starving(self, now: float) -> bool:
        """Whether more neighbours might help."""
        at_head = self.current >= self._cache.ledger.head  # so only blocks can be lacking
        moved = self._rest_moved if at_head else max(self._patch_moved, self._rest_moved)
        idle = now - moved > self._tuning.patience / 2 + self._slack
        return (idle and not self._busy and self.synced < self._cache.ledger.head) or self.start.starving(now)

    def writes(self, neighbours: list[Neighbour], rate: int, now: float) -> Iterator[ReplicaWrite | Say]:
        """`rate` is this node's uplink, which stands in for those of the peers that it waits on."""
        yield from self._installs(now)
        if self._busy:
            return
        if self.is_suspect and self.info:
            self.is_suspect, self._busy = False, True
            yield Rebase(self.info)
            return
        yield from self.start.poll(now)
        if self.start.found:
            self._target, self.start.found, self._rest_moved = self.start.found, 0, now
        elif self.start.unread and self.missing:  # a join that was interrupted
            self._target = self.current
        following = self.current + 1
        is_held = self._stays or self.mirror.is_sending
        supplied = self._best(neighbours) >= following
        # The ladder starts over when a supplier turns up, since it may well have the patch too.
        if self._head < following or (supplied and not self._supplied) or is_held:
            self._patch_moved = now
        self._head, self._supplied = self._cache.ledger.head, supplied
        self._skip_chunks(neighbours)
        patch = self._cache.patches.get(following)
        self._slack = _SLACK_CHUNKS * patch.info.chunk_size / max(rate, _SLOW_RATE) if patch else 0.0
        write: Advance | Rebase | None = None
        if (
            patch
            and not (self._target or self._stays)
            and self._applies(following)
            and (not patch.wanted or self._repairs(neighbours, now))
        ):
            info, segments = self._cache.info(following), self._cache.segments(following)
            write = Advance(info, segments) if info and segments else None
        if write is None:
            if not self._target or now - self._rest_moved > self._tuning.patience:
                self._target = self._rebase_target(neighbours, now)
            if self._target and (info := self._cache.info(self._target)):
                write = Rebase(info)
        if write:
            self.info, self._busy, self._target = write.info, True, 0
            yield write
        elif patch and self.prepares and self.status.whole and not (self.is_preparing or self._target):
            # Each turn costs a change of threads, so chunks wait until they are an eighth of what is left.
            before = self._prepared[1] if self._prepared[0] == following else 0
            fresh, left = (patch.have & ~before).bit_count(), patch.info.count - patch.have.bit_count()
            is_new = 8 * fresh >= max(left, 1) and self._applies(following)
            if (
                is_new
                and (info := self._cache.info(following))
                and (segments := self._cache.segments(following))
            ):
                self.is_preparing, self._prepared = True, (following, patch.have)
                yield Prepare(info, segments)

    def wants(self, now: float) -> Wants:
        wants, cache = Wants(), self._cache
        wants.records = self._arrivals.lacking() | self.start.lacking | self._to_compare
        if self._target:
            wants.records |= cache.lacking(self._target)
        if self._target or self.info is None:
            return wants

        overdue = now - self._patch_moved > self._tuning.patience / 2 + self._slack and not self._busy
        wants.overdue = [self.current + 1] if overdue else []
        room = cache.cache_bytes
        if cache.ledger.head - self.current < HISTORY and not self._stays:
            for version in range(self.current + 1, cache.ledger.head + 1):
                manifest = cache.manifest(version)
                if manifest is None or version == self.current + 1:
                    # The patch's opening gives the table, which is asked for only when that fails.
                    wants.records |= cache.lacking(version, table=overdue)
                if room >= 0 and (patch_info := cache.patch_of(manifest)):
                    room -= patch_info.size
                    if room >= 0 or version == self.current + 1:
                        wants.patches.append(version)

        if self.missing and not self._busy and not self.start.lacking:
            index = self.info.layout.index
            here = [key for key in (*self._arrivals.by_key, *self._installing) if key in index]
            wants.info, wants.blocks = self.info, self.missing & ~bitset.of(index[key] for key in here)
            wants.waiting_bytes = sum(self.info.layout.blocks[index[key]].nbytes for key in here)
            wants.based, wants.oldest_block = self.start.based, self.current
            while (patch := cache.patches.get(wants.oldest_block)) and not patch.lacking:
                wants.oldest_block -= 1
        return wants

    def _skip_chunks(self, neighbours: list[Neighbour]) -> None:
        """A block that is not asked for yet will come at a later version, so it needs no segments."""
        absent = self.missing
        if absent and self.info:
            asked = (download.item.key for n in neighbours for download in n.downloads.open.values())
            index, keys = self.info.layout.index, (*asked, *self._arrivals.by_key, *self._installing)
            absent &= ~bitset.of(index[key] for key in keys if key in index)
        for version in self._cache.ahead_of(self.current):
            if self.info and (
                patch := self._cache.patch(version) if absent else self._cache.patches.get(version)
            ):
                patch.skipped = absent and costs.needless_chunks(self._cache, self.info, version, absent)

    def _report(self, missing: int, whole: bool) -> None:
        self.missing = missing
        self.start.based &= missing
        self.status = Status(self.current, whole, bitset.to_bytes(missing))
        if whole:
            self.synced = self.current

    def _applies(self, version: int) -> bool:
        manifest = self._cache.manifest(version)
        return bool(
            self.info and manifest and manifest.patch and manifest.patch.base == self.info.manifest.digest
        )

    def _best(self, neighbours: list[Neighbour]) -> int:
        """The newest known version for which a neighbour or the mirror claims every block."""
        claims = [self.mirror.snapshot, *(n.version for n in neighbours if n.whole)]
        return min(max(claims), self._cache.ledger.head)

    def _gave_up(self, neighbours: list[Neighbour], now: float, patiences: int = 1) -> bool:
        """Whether the next patch has stopped, with no offered chunk still on its way."""
        following = self.current + 1
        return now - self._patch_moved > patiences * self._tuning.patience + self._slack and not any(
            download.item.kind == Kind.CHUNK
            and not download.late
            and download.item.version == following
            and neighbour.holds(following) >> download.item.index & 1
            for neighbour in neighbours
            for download in neighbour.downloads.open.values()
        )

    def _repairs(self, neighbours: list[Neighbour], now: float) -> bool:
        begun = self._cache.patches[self.current + 1].have != 0
        return begun and self._best(neighbours) > self.current and self._gave_up(neighbours, now)

    def _rebase_target(self, neighbours: list[Neighbour], now: float) -> int:
        best, current, cache = self._best(neighbours), self.current, self._cache
        self._to_compare = {}
        if self._stays or (self.info is None and self.mirror.is_awaited):
            return 0
        if self.info is None and self.mirror.is_first:
            return self.mirror.snapshot
        if self.info is None:
            return best or min(max((n.version for n in neighbours), default=0), cache.ledger.head)
        if best > current:
            patch = cache.patches.get(current + 1)
            # A patch that has begun is left to repair, unless the records for that cannot be had either.
            stuck = self._gave_up(neighbours, now, 3 if patch and patch.have else 1)
            cheaper, self._to_compare = costs.blocks_are_cheaper(cache, self.info, best)
            return best if stuck or cheaper or self.mirror.is_past else 0
        # Whoever supplied the current version, or the blocks ahead of it, has gone: settle for what is left.
        stalled = now - self._rest_moved > self._tuning.patience and not (
            self._arrivals.by_key or self._installing
        )
        if (
            stalled
            and not self.status.whole
            and best >= max(self.synced, 1)
            and (best < current or not self.missing)
        ):
            return best
        return 0

    def _installs(self, now: float) -> Iterator[Install]:
        for arrival, info in self._arrivals.ready(now):
            if info and (write := self._install(arrival, info)):
                self._installing.add(arrival.item.key)
                yield write
            else:
                arrival.sender.downloads.rest(arrival.item, now)

    def _install(self, arrival: Arrival, info: VersionInfo) -> Install | None:
        """None if the block is of no use any more."""
        key = arrival.item.key
        if self.info is None or key not in self.info.layout.index or key not in info.layout.index:
            return None
        block, segments = self.info.layout.blocks[self.info.layout.index[key]], []
        for version in range(arrival.version + 1, self.current + 1):
            patch = self._cache.segments(version)
            if patch is None or (segment := patch.get(block)) is None:
                return None
            segments += [segment] if segment else []
        shortcut = arrival.item.kind == Kind.SHORTCUT
        return Install(arrival.sender.id, block, arrival.packed, info, tuple(segments), shortcut)
