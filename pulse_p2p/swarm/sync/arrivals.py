"""Blocks that have arrived, and wait for the table of the version that they are said to be at."""

from collections.abc import Iterator
from dataclasses import dataclass

from pulse_p2p.records.version import VersionInfo
from pulse_p2p.swarm.cache import VersionCache
from pulse_p2p.swarm.messages import VERSION_BYTES, Item
from pulse_p2p.swarm.neighbour import Neighbour


@dataclass(frozen=True)
class Arrival:
    sender: Neighbour
    item: Item
    version: int
    packed: memoryview
    at: float

    @classmethod
    def of(cls, sender: Neighbour, item: Item, reply: bytes, now: float) -> "Arrival":
        version = int.from_bytes(reply[:VERSION_BYTES], "little", signed=True)
        return cls(sender, item, max(version, 1), memoryview(reply)[VERSION_BYTES:], now)


class Arrivals:
    def __init__(self, cache: VersionCache, longest_wait: float) -> None:
        self.by_key: dict[bytes, Arrival] = {}
        self._cache, self._longest_wait = cache, longest_wait

    def add(self, arrival: Arrival) -> None:
        self.by_key[arrival.item.key] = arrival

    def lacking(self) -> dict[Item, int]:
        records: dict[Item, int] = {}
        for arrival in self.by_key.values():
            records |= self._cache.lacking(arrival.version)
        return records

    def ready(self, now: float) -> Iterator[tuple[Arrival, VersionInfo | None]]:
        """Hands over each whose records are here and, with None, each whose records did not come."""
        for key, arrival in list(self.by_key.items()):
            info = self._cache.info(arrival.version)
            if info or now - arrival.at >= self._longest_wait:
                del self.by_key[key]
                yield arrival, info
