"""What a node takes from a mirror, which has snapshots and the patches since, and is only ever read.

A joiner takes the newest snapshot, and stays at its version until it has every block. Then it takes the
patches. Otherwise peers come first: the mirror is asked for a patch once none of it has come for a while.
Neighbours that share a mirror wait for different times, so one fetches the patch and passes it on.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from logging import WARNING
from random import Random

from pulse_p2p.limits import HISTORY, MAX_MIRROR_REQUESTS, MAX_RECORD_REQUESTS, MIRROR_BYTES
from pulse_p2p.records.manifest import Announcement
from pulse_p2p.swarm import bitset
from pulse_p2p.swarm.cache import VersionCache
from pulse_p2p.swarm.commands import Fetch, Say
from pulse_p2p.swarm.gossip.picker import Wants
from pulse_p2p.swarm.messages import Item, Kind
from pulse_p2p.swarm.neighbour import Neighbour
from pulse_p2p.swarm.sync.planner import Planner, Supply
from pulse_p2p.swarm.tuning import Tuning

_FETCHING = 1  # the turn of a node that is fetching a patch
_FIRST_SECONDS, _SUPPLIED_SECONDS, _TURN_SECONDS, _TURNS = 0.5, 2.0, 1.5, 2
_NEAR = 8  # versions
_REACH = HISTORY - _NEAR  # the planner follows no patches towards a head that is further off
_STRIKES, _LONGEST_REST = 3, 30.0
_STALE_SECONDS = 60.0


@dataclass(frozen=True)
class Stock:
    """It has each version from its first snapshot to the newest, and the patches between them."""

    newest: Announcement
    snapshots: tuple[int, ...]
    blobs: frozenset[bytes]


class Mirror:
    def __init__(
        self, cache: VersionCache, planner: Planner, tuning: Tuning, random: Random, *, is_only: bool
    ) -> None:
        self.sender = Neighbour("mirror", False, 0.0)  # of what it supplies; it is nobody's neighbour
        self.stock: Stock | None = None
        self.is_watching = True  # whether news from it is wanted at once
        self._cache, self._planner, self._tuning, self._is_only = cache, planner, tuning, is_only
        self._turn = random.randrange(_FETCHING + 1, 1 << 30)
        self._asked: dict[Item, tuple[int, float]] = {}  # with its size, and when
        self._failed: dict[Item, tuple[int, float]] = {}  # how often, and when to ask again
        self._taking: set[int] = set()  # the versions whose patches come from here
        self._has_answered = self._is_slow = False
        self._began: float | None = None
        self._idle_since = self._deferred_at = self._delivered_at = self._fresh_at = 0.0
        self._said: set[str] = set()
        self._told: Announcement | None = None
        self._first_seen = 0

    @property
    def last(self) -> int:
        return self.stock.newest.version if self.stock else 0

    @property
    def goal(self) -> int:
        """The version at which a joiner has caught up: the newest when it first looked."""
        return min(self._first_seen, self.last)

    @property
    def turn(self) -> int:
        """For its neighbours: the lowest goes first, and 0 has no mirror to go to."""
        if self.stock is None or any(count >= _STRIKES for count, _ in self._failed.values()):
            return 0
        return _FETCHING if any(item.kind == Kind.CHUNK for item in self._asked) else self._turn

    def news(self) -> Announcement | None:
        """Its newest manifest, once. For a node that is further back, the head first moves up in steps."""
        if self.stock is None or (newest := self.stock.newest) is self._told:
            return None
        if self._shown() < self.last and not 0 < self._cache.ledger.epoch < newest.manifest.epoch:
            return None
        self._told = newest
        return newest

    def stocked(self, stock: Stock | None, now: float) -> None:
        if stock and (self.stock is None or self.stock.snapshots != stock.snapshots):
            self._failed = {}
        if stock and stock.newest.version > self.last:
            self._fresh_at = now
        self.stock, self._has_answered = stock, True
        self._first_seen = self._first_seen or self.last

    def peers_moved(self, now: float) -> None:
        self._idle_since = now

    def failures(self, item: Item) -> int:
        return self._failed.get(item, (0, 0.0))[0]

    def answered(self, item: Item, now: float, *, is_sound: bool) -> None:
        self._asked.pop(item, None)
        if is_sound:
            self._delivered_at = now
            self._failed.pop(item, None)
        else:
            count = self.failures(item) + 1
            self._failed[item] = count, now + min(2 ** min(count, 16) / 4, _LONGEST_REST)

    def lied(self, reason: str) -> Iterator[Say]:
        yield from self._say("lied", f"The mirror has been altered, and its data is refused: {reason}.")

    def spoiled(self, key: bytes, now: float) -> Iterator[Say]:
        """A block that it sent has failed its hash."""
        if (info := self._planner.info) and key in info.layout.index:
            item = Item(Kind.BLOCK, info.version, info.layout.index[key], key)
            self._failed[item] = _STRIKES, now + _LONGEST_REST
        yield from self.lied("a block fails its hash")

    def supply(self, neighbours: list[Neighbour], now: float) -> Supply:
        planner, head = self._planner, self._cache.ledger.head
        self._began = now if self._began is None else self._began
        is_early = now - self._began < self._tuning.patience / 2
        peers = max((n.version for n in neighbours if n.whole), default=0)
        # Only peers make shortcuts. A seed wants no blocks, and so starts at the newest version.
        prefers_peers = not self._is_only and (planner.start.unread or not planner.prepares)
        is_awaited = is_early and (not self._has_answered or (prefers_peers and not peers))
        if self.stock is None:
            return Supply(is_awaited=is_awaited)
        snapshot = self._snapshot()
        is_fit = self.last >= peers - _NEAR and head - snapshot < _REACH and not self._lacks_blocks()
        return Supply(
            snapshot,
            is_first=peers < snapshot or (is_fit and not (prefers_peers and planner.info is None)),
            is_awaited=is_awaited,
            is_sending=any(item.kind != Kind.BLOCK and not self.failures(item) for item in self._asked),
            is_past=self._is_only and planner.current < self.stock.snapshots[0],
        )

    def pick(self, wants: Wants, neighbours: list[Neighbour], now: float) -> Iterator[Fetch | Say]:
        """Takes out of `wants` what is to come from here."""
        ledger, synced = self._cache.ledger, self._planner.synced
        near = [n for n in neighbours if n.turn and n.whole and abs(n.version - synced) <= _NEAR]
        self.is_watching = synced < ledger.head or not synced or all(n.turn > self._turn for n in near)
        if self.stock is None:
            return
        yield from self._check_freshness(now)
        yield from self._check_size(neighbours)
        self._failed = {item: entry for item, entry in self._failed.items() if now < entry[1] + _LONGEST_REST}
        resting = {item for item, (_, until) in self._failed.items() if now < until}
        resting |= self.sender.downloads.refused(now).keys()
        before = set(self._asked)
        self._records(self.stock, wants, resting, now)
        self._chunks(self.stock, wants, neighbours, near, resting, now)
        self._blocks(wants, resting, now)
        if fresh := [(item, size) for item, (size, _) in self._asked.items() if item not in before]:
            yield Fetch(tuple(fresh))

    def _snapshot(self) -> int:
        """The newest, unless the node has begun on one before it."""
        assert self.stock is not None
        planner = self._planner
        is_begun = planner.missing and planner.current in self.stock.snapshots and not self._lacks_blocks()
        return planner.current if is_begun else self.stock.snapshots[-1]

    def _shown(self) -> int:
        return min(max(self._planner.current, self._snapshot()) + _REACH - 1, self.last) if self.stock else 0

    def _lacks_blocks(self) -> bool:
        return any(item.is_block and count >= _STRIKES for item, (count, _) in self._failed.items())

    def _records(self, stock: Stock, wants: Wants, resting: set[Item], now: float) -> None:
        records = wants.records
        if (shown := self._shown()) > self._cache.ledger.head:
            records = self._cache.lacking(shown) | records
        room = MAX_RECORD_REQUESTS - sum(item.kind in (Kind.MANIFEST, Kind.BLOB) for item in self._asked)
        for item, limit in list(records.items()):
            is_blob = item.kind == Kind.BLOB
            is_held = item.key in stock.blobs if is_blob else stock.snapshots[0] <= item.version <= self.last
            if is_held and room > 0 and item not in resting and item not in self._asked:
                self._asked[item], room = (limit, now), room - 1
            if self._is_coming(item, now):
                wants.records.pop(item, None)

    def _chunks(
        self,
        stock: Stock,
        wants: Wants,
        neighbours: list[Neighbour],
        near: list[Neighbour],
        resting: set[Item],
        now: float,
    ) -> None:
        held = (version for version in wants.patches if stock.snapshots[0] < version <= self.last)
        patches = {v: patch for v in held if (patch := self._cache.patch(v)) and patch.wanted}
        self._taking &= patches.keys()
        if not patches or self._taking:
            self._idle_since = now
        turns = [n.turn for n in near if n.version < min(patches, default=0)]
        if _FETCHING in turns and now - self._idle_since < self._tuning.stall / 2:
            self._deferred_at = now
        waited = now - max(self._idle_since, self._deferred_at)
        if patches and waited >= self._wait(min(patches), neighbours, turns):
            self._taking |= patches.keys()
        room = MIRROR_BYTES - sum(size for item, (size, _) in self._asked.items() if item.kind == Kind.CHUNK)
        for version in sorted(self._taking):
            patch, around = patches[version], 0
            for neighbour in () if version in wants.overdue else neighbours:
                around |= neighbour.holds(version)
            for index in bitset.members(patch.wanted & ~around):
                if room <= 0 or len(self._asked) >= MAX_MIRROR_REQUESTS:
                    break
                if (item := Item(Kind.CHUNK, version, index)) not in self._asked and item not in resting:
                    self._asked[item], room = (patch.info.chunk_size, now), room - patch.info.chunk_size
        for item in self._asked:
            if item.kind == Kind.CHUNK and self._is_coming(item, now):
                wants.coming[item.version] = wants.coming.get(item.version, 0) | 1 << item.index

    def _wait(self, version: int, neighbours: list[Neighbour], turns: list[int]) -> float:
        """For a chunk from a peer, before the mirror is asked."""
        if not neighbours:
            return 0.0
        is_supplied = any(n.is_trainer or n.version >= version for n in neighbours)
        ahead = min(sum(turn < self._turn for turn in turns), _TURNS)
        return (_SUPPLIED_SECONDS if is_supplied else _FIRST_SECONDS) + ahead * _TURN_SECONDS

    def _blocks(self, wants: Wants, resting: set[Item], now: float) -> None:
        """Peers get only what it fails to send, or all once it has been slow."""
        info = wants.info
        if info is None or info.version != self._snapshot():
            self._is_slow = False
            return
        asked = {item: entry for item, entry in self._asked.items() if item.is_block}
        since = max(self._delivered_at, min((at for _, at in asked.values()), default=now))
        self._is_slow |= now - since > self._tuning.patience
        failed = bitset.of(item.index for item in resting if item.is_block and item.version == info.version)
        own = wants.blocks & ~failed & ~(0 if self._is_only else wants.based)
        room = max(self._cache.budget.blocks, MIRROR_BYTES) - wants.waiting_bytes
        room -= sum(size for size, _ in asked.values())
        for place in bitset.members(own):
            if room <= 0 or len(self._asked) >= MAX_MIRROR_REQUESTS:
                break
            block = info.layout.blocks[place]
            if (item := Item(Kind.BLOCK, info.version, place, block.key)) not in self._asked:
                self._asked[item], room = (block.nbytes, now), room - block.nbytes
        wants.blocks &= -1 if self._is_slow else ~own

    def _is_coming(self, item: Item, now: float) -> bool:
        """Whether it can still be counted on."""
        return item in self._asked and now - self._asked[item][1] < self._tuning.patience

    def _check_freshness(self, now: float) -> Iterator[Say]:
        assert self.stock is not None
        head = self._cache.ledger.get(self._cache.ledger.head)
        if head is None or head.order <= self.stock.newest.order:
            self._fresh_at = now
            self._said.discard("stale")
        elif self._is_only or now - self._fresh_at > _STALE_SECONDS:
            behind = f"it has version {self.last}, and this node knows of {head.version}"
            yield from self._say("stale", f"The mirror is stale, or has been rolled back: {behind}.")

    def _check_size(self, neighbours: list[Neighbour]) -> Iterator[Say]:
        """Peers would send such a version as blocks."""
        manifest = self._cache.manifest(self._planner.current + 1)
        is_too_large = manifest and manifest.patch and not self._cache.patch_of(manifest)
        if manifest and is_too_large and not neighbours and self._snapshot() < manifest.version:
            words = f"The patch of version {manifest.version} does not fit this node's memory"
            yield from self._say("large", f"{words}, so it waits for the next snapshot. Raise --max-memory.")

    def _say(self, topic: str, text: str) -> Iterator[Say]:
        if topic not in self._said:
            self._said.add(topic)
            yield Say(WARNING, text)
