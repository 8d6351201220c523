"""Decides whom to ask for what: the rarest first, the fastest neighbour first, and the trainer last.

Most chunks come by offer: a neighbour names some that it could send now, and this node takes the one that the
fewest of its neighbours have, so that rare chunks multiply first. Asking without an offer is the fallback,
for a patch that has stopped moving and for a last chunk that is late. Such a request jumps the sender's
queue, so few are open at a time.

Manifests, tables and a joiner's blocks are never offered, and are always asked for. A request that runs far
slower than usual is written off: someone else is asked, and its holder is passed over for a while.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from random import Random

from pulse_p2p.limits import BLOCK_BYTES, MAX_SEGMENT_BYTES
from pulse_p2p.records.layout import Block
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.swarm import bitset
from pulse_p2p.swarm.cache import Patch, VersionCache
from pulse_p2p.swarm.commands import Send
from pulse_p2p.swarm.gossip.downloads import Download
from pulse_p2p.swarm.messages import Cancel, Item, Kind
from pulse_p2p.swarm.neighbour import Neighbour

_UNOFFERED_DEPTH = 2  # such requests jump their sender's plans, so there are few at a time
_LATE = 3  # times the usual time for a chunk
_LEAST_LATE_SECONDS = 0.2
_LEAST_WRITE_OFF_SECONDS = 1.0
# Both are below that, so a neighbour that waits for a chunk through this node does not write this node off.
_IMMINENT_USUAL_SECONDS, _IMMINENT_SECONDS = 0.5, 0.8
_DOUBT_SECONDS = 60.0  # for which nothing is promised on the word of a neighbour that has failed
_FAR_SLOWER = 16  # than the usual sender
_CRAWL = 1000  # bytes a second


@dataclass
class Wants:
    records: dict[Item, int] = field(default_factory=dict)  # manifests and blobs, with their size limits
    patches: list[int] = field(default_factory=list)
    overdue: list[int] = field(default_factory=list)  # of those, the ones not to await offers for
    coming: dict[int, int] = field(default_factory=dict)  # their chunks that a mirror is sending
    info: VersionInfo | None = None  # the version whose layout `blocks` counts in
    blocks: int = 0
    based: int = 0  # of those, the ones to fetch as shortcuts
    oldest_block: int = 0  # a block from before this version could not be rolled forward
    waiting_bytes: int = 0  # of blocks that have arrived and are not in the replica yet


def reply_limit(block: Block) -> int:
    return block.nbytes + MAX_SEGMENT_BYTES - BLOCK_BYTES


class Picker:
    def __init__(self, cache: VersionCache, patience: float, random: Random) -> None:
        self._cache, self._patience, self._random = cache, patience, random
        self.coming: dict[int, int] = {}  # the chunks that are asked for, by version
        self._last_block = -2
        self._usual = 0.5  # seconds from asking for a chunk to having it
        self._usual_rate = 0.0  # of blocks
        self._unoffered: set[int] = set()  # versions that have been overdue, and not offered since

    def is_asking(self, version: int) -> bool:
        """Whether its chunks are asked for without waiting for offers."""
        return version in self._unoffered

    def imminent(self, neighbours: list[Neighbour], now: float) -> dict[int, int]:
        """By version, the chunks that are about to come, and so may be offered already.

        They must come from a neighbour that holds them. Otherwise one false claim could run through the whole
        swarm, and nodes could wait for each other in a ring.
        """
        chunks: dict[int, int] = {}
        for neighbour in neighbours if self.coming and self._usual <= _IMMINENT_USUAL_SECONDS else ():
            downloads = neighbour.downloads
            for download in downloads.open.values() if now - downloads.failed_at > _DOUBT_SECONDS else ():
                item, is_fresh = download.item, now - download.asked_at < _IMMINENT_SECONDS
                if item.kind == Kind.CHUNK and is_fresh and not download.cancelled:
                    held = neighbour.holds(item.version) & 1 << item.index
                    chunks[item.version] = chunks.get(item.version, 0) | held
        return chunks

    def write_off_late(self, neighbours: list[Neighbour], now: float) -> None:
        """So a peer that withholds or trickles holds up each thing for a moment, and is then passed over."""
        for neighbour in neighbours:
            for download in neighbour.downloads.open.values():
                if download.late or (age := now - download.asked_at) < _LEAST_WRITE_OFF_SECONDS:
                    continue
                # All that the neighbour has sent since counts, because a request may wait behind others.
                rate = (neighbour.downloads.received - download.received_before) / age
                if download.item.kind == Kind.CHUNK:
                    is_late = age > _LATE * self._usual and rate * self._usual < download.limit / _FAR_SLOWER
                else:
                    is_late = age > self._patience and rate < max(self._usual_rate / _FAR_SLOWER, _CRAWL)
                if is_late:
                    neighbour.downloads.write_off(download, now)

    def take_offers(
        self, wants: Wants, neighbours: list[Neighbour], offering: list[Neighbour], now: float
    ) -> Iterator[Send]:
        self.coming = dict(wants.coming)
        for download in _asked(neighbours):
            if (item := download.item).kind == Kind.CHUNK:
                self.coming[item.version] = self.coming.get(item.version, 0) | 1 << item.index
        for neighbour in offering:
            yield from self._take_offers(neighbour, wants, neighbours, now)

    def pick(self, wants: Wants, neighbours: list[Neighbour], now: float) -> Iterator[Send]:
        """All that is asked for without an offer. Call it after `take_offers`."""
        asked = _asked(neighbours)
        if wants.records:
            yield from self._records(wants, {download.item for download in asked}, neighbours, now)
        self._unoffered = self._unoffered.union(wants.overdue).intersection(wants.patches)
        for version in wants.patches:
            if (patch := self._cache.patch(version)) and patch.wanted:
                if version in self._unoffered:
                    yield from self._ask_all(version, patch, neighbours, version in wants.overdue, now)
                if not patch.wanted & ~self.coming.get(version, 0):
                    yield from self._ask_again(version, asked, neighbours, now)
        if wants.info and wants.blocks:
            yield from self._blocks(wants, wants.info, asked, neighbours, now)

    def arrived(self, download: Download, neighbours: Iterable[Neighbour], now: float) -> Iterator[Send]:
        """Calls off any other request for the same thing."""
        if download.item.kind == Kind.CHUNK:
            self._usual += (min(now - download.asked_at, _LATE * self._usual + 0.01) - self._usual) / 8
        elif download.item.is_block:
            self._usual_rate += (download.size / max(now - download.asked_at, 0.01) - self._usual_rate) / 8
        return call_off(neighbours, lambda other: other.item == download.item)

    def _order(self, neighbours: Iterable[Neighbour]) -> list[Neighbour]:
        def rank(n: Neighbour) -> tuple[float, ...]:
            load = len(n.downloads.open)
            return n.is_trainer, n.hops, load / (n.rate or 1), -n.rate, self._random.random()

        return sorted(neighbours, key=rank)

    def _ask_chunk(self, neighbour: Neighbour, version: int, index: int, now: float) -> Send:
        self.coming[version] = self.coming.get(version, 0) | 1 << index
        size = self._cache.patches[version].info.chunk(index).size
        return Send(neighbour.id, neighbour.downloads.ask(Item(Kind.CHUNK, version, index), size, now))

    def _askable(self, neighbour: Neighbour, version: int, patch: Patch, now: float) -> int:
        downloads = neighbour.downloads
        if downloads.is_shunned(now):
            return 0
        tried = [*downloads.refused(now), *(each.item for each in downloads.open.values() if each.late)]
        resting = bitset.of(
            item.index for item in tried if item.kind == Kind.CHUNK and item.version == version
        )
        return patch.wanted & ~self.coming.get(version, 0) & ~resting

    def _take_offers(
        self, neighbour: Neighbour, wants: Wants, neighbours: list[Neighbour], now: float
    ) -> Iterator[Send]:
        offers, neighbour.downloads.offers = neighbour.downloads.offers, []
        for offer in offers:
            version = offer.version
            patch = self._cache.patch(version) if version in wants.patches else None
            if patch and neighbour.downloads.has_room(Kind.CHUNK):
                offered, exchange = bitset.from_bytes(offer.chunks), neighbour.exchange(version)
                exchange.have, exchange.has_offered = exchange.have | offered & ~exchange.coming, True
                if chunks := offered & self._askable(neighbour, version, patch, now):
                    self._unoffered.discard(version)
                    claims = (n.claimed(version) for n in neighbours if not n.is_trainer)
                    chunks = chunks & patch.opening or chunks  # no segment can be applied without the table
                    # The trainer sends them in order, so the last has had the least time to spread.
                    last = bitset.all_rarest(chunks, claims).bit_length() - 1
                    yield self._ask_chunk(neighbour, version, last, now)

    def _ask_all(
        self, version: int, patch: Patch, neighbours: list[Neighbour], overdue: bool, now: float
    ) -> Iterator[Send]:
        """Every neighbour that has the chunks or should have them.

        Once chunks move again, only those that make no offers. A node that went on asking the others would be
        offered nothing, being ahead, and would crowd new chunks out of the trainer's uplink.
        """
        claims = [n.claimed(version) for n in neighbours]
        for neighbour in self._order(n for n in neighbours if overdue or not n.exchange(version).has_offered):
            held = patch.wanted if neighbour.version >= version else neighbour.holds(version)
            while neighbour.downloads.count(Kind.CHUNK) < _UNOFFERED_DEPTH and (
                chunks := held & self._askable(neighbour, version, patch, now)
            ):
                likely = chunks & neighbour.holds(version) or chunks
                yield self._ask_chunk(neighbour, version, bitset.rarest(likely, claims, self._random), now)

    def _ask_again(
        self, version: int, asked: list[Download], neighbours: list[Neighbour], now: float
    ) -> Iterator[Send]:
        """When only chunks that are on their way are lacking, one that is late is asked of another too."""
        late: dict[Item, bool] = {}
        for download in asked:
            if download.item.kind == Kind.CHUNK and download.item.version == version:
                age = now - download.asked_at
                left = age * (download.limit - download.size) / download.size if download.size else age
                is_late = age > max(_LATE * self._usual, _LEAST_LATE_SECONDS) and left > self._usual
                late[download.item] = late.get(download.item, True) and is_late
        for item in (item for item, is_late in late.items() if is_late):
            holders = (n for n in neighbours if n.holds(version) >> item.index & 1)
            if chosen := next((n for n in self._order(holders) if _may_ask(n, item, now)), None):
                yield self._ask_chunk(chosen, version, item.index, now)

    def _records(
        self, wants: Wants, asked: set[Item], neighbours: list[Neighbour], now: float
    ) -> Iterator[Send]:
        for item, limit in wants.records.items():
            if item not in asked:
                willing = (n for n in neighbours if n.version and _may_ask(n, item, now))
                if chosen := next(iter(self._order(willing)), None):
                    yield Send(chosen.id, chosen.downloads.ask(item, limit, now))

    def _blocks(
        self, wants: Wants, info: VersionInfo, asked: list[Download], neighbours: list[Neighbour], now: float
    ) -> Iterator[Send]:
        blocks = [download for download in asked if download.item.is_block]
        room = (
            self._cache.plan(info.layout.nbytes).blocks - wants.waiting_bytes - sum(d.limit for d in blocks)
        )
        if room <= 0:
            return
        wanted = wants.blocks & ~_places((download.item for download in blocks), info)
        offers = {n: self._blocks_offered(n, wants, info, now) for n in neighbours} if wanted else {}
        while room > 0:
            willing = (n for n, offer in offers.items() if wanted & offer and n.downloads.keeps_up(now))
            if not (neighbour := next(iter(self._order(willing)), None)):
                return
            choice = wanted & offers[neighbour]
            # Adjacent blocks share their chunks, so a joiner that takes them in order skips more.
            choice, following = choice & wants.based or choice, self._last_block + 1
            self._last_block = place = bitset.rarest(choice, offers.values(), self._random, following)
            block, wanted = info.layout.blocks[place], wanted & ~(1 << place)
            room -= block.nbytes
            item = Item(Kind.SHORTCUT if wants.based >> place & 1 else Kind.BLOCK, key=block.key)
            yield Send(neighbour.id, neighbour.downloads.ask(item, reply_limit(block), now))

    def _blocks_offered(self, neighbour: Neighbour, wants: Wants, info: VersionInfo, now: float) -> int:
        if neighbour.version < wants.oldest_block or neighbour.downloads.is_shunned(now):
            return 0
        asked = (download.item for download in neighbour.downloads.open.values())
        offer = blocks_held(neighbour, info, self._cache) & ~_places(asked, info)
        offer &= ~_places(neighbour.downloads.refused(now), info)
        return offer if neighbour.shortcuts else offer & ~wants.based


def call_off(neighbours: Iterable[Neighbour], which: Callable[[Download], bool]) -> Iterator[Send]:
    for neighbour in neighbours:
        for download in neighbour.downloads.open.values():
            if which(download) and not download.cancelled:
                download.cancelled = True
                yield Send(neighbour.id, Cancel(download.id))


def blocks_held(neighbour: Neighbour, info: VersionInfo, cache: VersionCache) -> int:
    """The blocks of `info`'s layout that a neighbour claims, at whatever version."""
    everything = bitset.full(len(info.layout.blocks))
    if neighbour.whole:
        return everything
    theirs = cache.manifest(neighbour.version)
    return everything & ~neighbour.missing if theirs and theirs.layout == info.manifest.layout else 0


def _asked(neighbours: list[Neighbour]) -> list[Download]:
    """What can still be counted on."""
    downloads = (download for n in neighbours if n.downloads.open for download in n.downloads.open.values())
    return [download for download in downloads if not (download.cancelled or download.late)]


def _may_ask(neighbour: Neighbour, item: Item, now: float) -> bool:
    downloads = neighbour.downloads
    return (
        downloads.has_room(Kind(item.kind))
        and not downloads.is_shunned(now)
        and item not in downloads.refused(now)
        and all(download.item != item for download in downloads.open.values())
    )


def _places(items: Iterable[Item], info: VersionInfo) -> int:
    index = info.layout.index
    return bitset.of(index[item.key] for item in items if item.is_block and item.key in index)
