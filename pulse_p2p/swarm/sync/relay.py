"""What a seed does for want of weights: it passes requests for blocks on to a neighbour that has them.

`hops` counts the seeds between a node and real blocks. A request only ever goes to fewer hops, so it cannot
circle. A block is checked before it is passed back. A shortcut cannot be, without its base, so a joiner does
not hold a bad one against a seed.
"""

from collections.abc import Iterator
from dataclasses import replace

from pulse_p2p.limits import HISTORY, MAX_HOPS
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.swarm import bitset
from pulse_p2p.swarm.cache import VersionCache
from pulse_p2p.swarm.commands import BlockRead, Install, Installed, ReadBlock, Send
from pulse_p2p.swarm.gossip.picker import Wants, blocks_held, reply_limit
from pulse_p2p.swarm.messages import Item, Kind, Status
from pulse_p2p.swarm.neighbour import Neighbour
from pulse_p2p.swarm.sync.arrivals import Arrival, Arrivals


class Relay:
    def __init__(self, cache: VersionCache, stall: float) -> None:
        self._cache = cache
        self._waiting: dict[Item, list[ReadBlock]] = {}
        self._arrivals = Arrivals(cache, stall)
        self._checking: dict[bytes, bytes] = {}

    def status(self, own: Status, info: VersionInfo | None, neighbours: list[Neighbour]) -> Status:
        upstream = _upstream(neighbours)
        if info is None or not any(n.whole for n in upstream):
            missing = bitset.full(len(info.layout.blocks)) if info else 0
            return Status(own.version, False, bitset.to_bytes(missing), MAX_HOPS)
        hops = 1 + max(n.hops for n in upstream)
        return replace(own, hops=hops, shortcuts=any(n.shortcuts for n in upstream))

    def add_wants(self, wants: Wants, current: int, neighbours: list[Neighbour]) -> None:
        """A seed that has just started lacks the patches that a neighbour behind it needs next."""
        cache = self._cache
        wants.records |= self._arrivals.lacking()
        for neighbour in neighbours:
            if neighbour.version and current - neighbour.version < HISTORY - 1:
                for version in range(neighbour.version + 1, min(neighbour.version + 2, current) + 1):
                    manifest = cache.manifest(version)
                    size = manifest.patch.size if manifest and manifest.patch else 0
                    if (current - version + 1) * size <= cache.cache_bytes:
                        wants.records |= cache.lacking(version, table=False)
                        wants.patches.append(version)
                        wants.overdue.append(version)

    def read(
        self, read: ReadBlock, info: VersionInfo | None, neighbours: list[Neighbour], now: float
    ) -> Send | None:
        """A request that nobody can be asked for is refused by the next `failed`."""
        item, is_first = read.item, read.item not in self._waiting
        self._waiting.setdefault(item, []).append(read)
        place = info.layout.index.get(item.key) if info else None
        if not is_first or info is None or place is None:
            return None
        able = [
            n
            for n in _upstream(neighbours)
            if n.id != read.peer
            and blocks_held(n, info, self._cache) >> place & 1
            and (n.shortcuts or item.kind == Kind.BLOCK)
            and n.downloads.has_room(Kind.BLOCK)
            and item not in n.downloads.refused(now)
        ]
        if not able:
            return None
        # An old block might not roll forward for whoever asked.
        chosen = min(
            able,
            key=lambda n: (
                n.version < info.version - 1,
                len(n.downloads.open) + n.downloads.refusals,
                n.is_trainer,
            ),
        )
        return Send(chosen.id, chosen.downloads.ask(item, reply_limit(info.layout.blocks[place]), now))

    def arrived(self, sender: Neighbour, item: Item, reply: bytes, now: float) -> Iterator[BlockRead]:
        if item.kind == Kind.SHORTCUT:
            yield from self._answer(item, reply)
        elif item.key not in self._checking:
            self._checking[item.key] = reply
            self._arrivals.add(Arrival.of(sender, item, reply, now))

    def checks(self, now: float) -> Iterator[Install]:
        """A seed's worker checks these blocks, and keeps none."""
        for arrival, info in self._arrivals.ready(now):
            if info and (place := info.layout.index.get(arrival.item.key)) is not None:
                yield Install(arrival.sender.id, info.layout.blocks[place], arrival.packed, info, ())
            else:
                del self._checking[arrival.item.key]

    def checked(self, result: Installed) -> Iterator[BlockRead]:
        reply = self._checking.pop(result.key)
        yield from self._answer(Item(Kind.BLOCK, key=result.key), reply if result.honest else None)

    def failed(self, neighbours: list[Neighbour]) -> Iterator[BlockRead]:
        """Refuses what is no longer on its way. Whoever asked will ask again."""
        asked = {download.item for n in neighbours for download in n.downloads.open.values()}
        for item in [item for item in self._waiting if item not in asked]:
            if item.kind == Kind.SHORTCUT or item.key not in self._checking:
                yield from self._answer(item, None)

    def _answer(self, item: Item, reply: bytes | None) -> Iterator[BlockRead]:
        return (BlockRead(read, reply) for read in self._waiting.pop(item, ()))


def _upstream(neighbours: list[Neighbour]) -> list[Neighbour]:
    nearest = min((n.hops for n in neighbours if n.whole and n.hops < MAX_HOPS - 1), default=0)
    return [n for n in neighbours if n.hops <= nearest]
