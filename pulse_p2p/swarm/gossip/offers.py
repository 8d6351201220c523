"""Whom a node's uplink serves next.

A request that waits in a busy neighbour's queue is a chunk that an idle one could have sent. So chunks are
not asked for: a node offers them just before its uplink has room, and the neighbour takes one that nobody
else is sending it. Every uplink then works at its own pace, and a slow one holds only the chunk or two that
it sends.

An offer and its answer take a round trip, which for a small chunk is most of a hop's time. So a node also
offers the chunks that it is about to get, and the request for one is waiting when it comes.

A follower deals its offers out in proportion to how many of its chunks each neighbour lacks. The trainer
names a single chunk, the one that the fewest neighbours have, so every chunk leaves it once before any leaves
it twice. It deals the first copies out in proportion to its neighbours' uplinks, since each must pass its
chunks on. Later copies go to whoever lacks most, which is often a peer that few others can reach.

On a slow uplink, the packets of offers and their answers take a twentieth of the time. There a node favours a
neighbour to which a piece is just leaving, since the offer then shares its packet, and the answer its Ack's.
"""

import statistics
from collections.abc import Collection, Iterator
from random import Random

from pulse_p2p.swarm import bitset
from pulse_p2p.swarm.cache import VersionCache
from pulse_p2p.swarm.commands import Send
from pulse_p2p.swarm.gossip.uplink import Uplink
from pulse_p2p.swarm.neighbour import Neighbour

_HOARD = 4  # chunks
_MANIFEST_CHUNKS = 12  # that a neighbour counts as having had while it lacks the manifest
_RIDE_CHUNKS, _RIDE_SHARE = 2.5, 2.5  # how far the trainer, and a follower, favour an offer beside a piece
_CUT_OFF_SHARE = 2 / 3  # of the most chunks that any neighbour has had from peers
_UNSENT_TIERS = 2  # see `Offers._tiers`
_MOST_FAVOUR = 8  # a rate is only a claim, so it counts for at most this many times the median
_JOINER_SHARE = 1 / 2  # its downlink is full of blocks, so what goes through it spreads late

_Choice = tuple[Neighbour, int, int]  # with a version, and chunks of it


class Offers:
    def __init__(self, cache: VersionCache, uplink: Uplink, random: Random, *, is_trainer: bool) -> None:
        self._cache, self._uplink, self._random = cache, uplink, random
        self._is_trainer = is_trainer
        self._favoured: Collection[Neighbour] = ()
        self._spread: dict[int, int] = {}  # of the newest version, the chunks that peers have passed on

    def make(
        self, neighbours: list[Neighbour], served: Collection[Neighbour], imminent: dict[int, int], now: float
    ) -> Iterator[Send]:
        """A window's worth, which is what the uplink sends while an offer goes out and is answered.

        Those who are `served` are being sent a piece at this moment.
        """
        head, self._favoured = self._cache.ledger.head, served if self._uplink.is_slow else ()
        if self._is_trainer:
            self._spread = {head: _find_hoarders(neighbours, head)}
        room, free = self._uplink.window.size, []
        for neighbour in neighbours:
            if 0 < neighbour.version < head and not neighbour.is_trainer:
                uploads = neighbour.uploads
                if promised := uploads.promised if uploads.queue or uploads.offers else 0:
                    room -= min(promised, uploads.window.size) * self._uplink.weight(neighbour, now)
                if promised < uploads.window.size:
                    free.append(neighbour)
        while room > 0 and (choice := self._choose(free, neighbours, imminent, now)):
            neighbour, version, chunks = choice
            size, uploads = self._cache.patches[version].info.chunk_size, neighbour.uploads
            room -= min(size, uploads.window.size) * self._uplink.weight(neighbour, now)
            yield Send(neighbour.id, uploads.offer(version, chunks, size, self._uplink.position, now))
            if uploads.promised >= uploads.window.size:
                free.remove(neighbour)

    def _choose(
        self, free: list[Neighbour], neighbours: list[Neighbour], imminent: dict[int, int], now: float
    ) -> _Choice | None:
        useful = [(n, *found) for n in free if (found := self._useful(n, imminent, now))]
        if not useful:
            return None
        return self._deal(useful, neighbours) if self._is_trainer else max(useful, key=self._need)

    def _need(self, choice: _Choice) -> tuple[float, float]:
        neighbour, _, chunks = choice
        share = (1 if neighbour.whole else _JOINER_SHARE) / (len(neighbour.uploads.offers) + 1)
        share *= _RIDE_SHARE if neighbour in self._favoured else 1
        return share * chunks.bit_count(), self._random.random()

    def _deal(self, useful: list[_Choice], neighbours: list[Neighbour]) -> _Choice:
        """The trainer's choice."""
        tiers = {
            version: self._tiers(version, neighbours) for version in {version for _, version, _ in useful}
        }
        usual = statistics.median([n.rate for n in neighbours if n.rate] or [1])
        most = {version: max(_from_peers(n, version) for n in neighbours) for version in tiers}

        def rank(entry: _Choice) -> tuple[float, ...]:
            neighbour, version, chunks = entry
            rarity = next(count for count, tier in enumerate(tiers[version]) if tier & chunks)
            if rarity >= _UNSENT_TIERS:
                # One that others have dropped lacks most, but cannot pass on what has yet to spread.
                is_stuck = tiers[version][rarity] & chunks & ~self._spread.get(version, -1)
                is_cut_off = _from_peers(neighbour, version) < _CUT_OFF_SHARE * most[version]
                hoards = neighbour.hoards or bool(is_stuck and is_cut_off)
                return rarity, hoards, not neighbour.whole, -chunks.bit_count(), self._random.random()
            given = neighbour.exchange(version).given.bit_count() + len(neighbour.uploads.offers)
            rate = min(neighbour.rate or usual, _MOST_FAVOUR * usual)
            # A slow uplink leaves the manifest to its neighbours, which pass it on with their first chunk.
            given += _MANIFEST_CHUNKS * (self._uplink.is_slow and neighbour.head < version)
            dealt = given + 1 - _RIDE_CHUNKS * (neighbour in self._favoured)
            return rarity, neighbour.hoards, not neighbour.whole, dealt / rate, self._random.random()

        neighbour, version, chunks = min(useful, key=rank)
        rarest = next(tier & chunks for tier in tiers[version] if tier & chunks)
        return neighbour, version, 1 << bitset.lowest(rarest)

    def _tiers(self, version: int, neighbours: list[Neighbour]) -> tuple[int, ...]:
        """What the trainer has never sent, whoever claims it, and then the rarest first."""
        tiers = bitset.tiers(self._spoken_for(n, version) for n in neighbours if not n.is_trainer)
        sent = 0
        for neighbour in neighbours:
            sent |= neighbour.exchange(version).given | self._on_offer(neighbour, version)
        return (tiers[0] & ~sent, ~sent, *tiers)

    def _useful(self, neighbour: Neighbour, imminent: dict[int, int], now: float) -> tuple[int, int] | None:
        """The oldest version of which this node has chunks that the neighbour may want, and those chunks."""
        uploads = neighbour.uploads
        if not uploads.may_offer:
            return None
        for version in self._cache.ahead_of(neighbour.version):
            if (patch := self._cache.patches.get(version)) and (own := patch.have | imminent.get(version, 0)):
                chunks = own & ~self._spoken_for(neighbour, version)
                chunks &= chunks and ~neighbour.exchange(version).unwanted(now)
                still_open = 0 if self._is_trainer else sum(o.version == version for o in uploads.offers)
                if chunks.bit_count() > still_open:
                    return version, chunks
        return None

    def _spoken_for(self, neighbour: Neighbour, version: int) -> int:
        return neighbour.claimed(version) | (self._on_offer(neighbour, version) if self._is_trainer else 0)

    def _on_offer(self, neighbour: Neighbour, version: int) -> int:
        chunks = 0
        for offer in neighbour.uploads.offers:
            chunks |= offer.chunks if offer.version == version else 0
        return chunks


def _from_peers(neighbour: Neighbour, version: int) -> int:
    exchange = neighbour.exchanges.get(version)
    return (exchange.have & ~exchange.given).bit_count() if exchange else 0


def _find_hoarders(neighbours: list[Neighbour], version: int) -> int:
    """Judges each by the chunks that the trainer gave to it alone. Returns those that are seen to spread."""
    exchanges = [(n, exchange) for n in neighbours if (exchange := n.exchanges.get(version))]
    once = twice = spread = 0
    for _, exchange in exchanges:
        once, twice = once | exchange.given, twice | once & exchange.given
    for _, exchange in exchanges:
        if not exchange.have & ~once:  # it cannot have what was never sent
            spread |= exchange.have & ~exchange.given
    for neighbour, exchange in exchanges if spread else ():
        if (own := exchange.given & ~twice) & spread:
            neighbour.hoards = False
        elif own.bit_count() >= _HOARD:
            neighbour.hoards = True
    return spread
