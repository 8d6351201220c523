"""All that the core knows of one neighbour. What it says it holds is only a claim."""

from dataclasses import dataclass, field

from pulse_p2p.limits import HISTORY
from pulse_p2p.swarm import bitset
from pulse_p2p.swarm.gossip.downloads import Downloads
from pulse_p2p.swarm.gossip.uploads import Uploads
from pulse_p2p.swarm.messages import Have, Status

_OFFER_AGAIN_SECONDS = 0.5


@dataclass
class Exchange:
    """Which chunks of one patch a neighbour has, and what has passed between it and this node."""

    have: int = 0
    coming: int = 0  # chunks that it has asked someone for
    skipped: int = 0
    has_offered: bool = False  # any chunk, to this node
    given: int = 0  # those that it has asked this node for
    declined: int = 0
    declined_until: float = 0.0
    told: tuple[int, int, int] | None = None  # the same three of this node's own, as last sent

    def unwanted(self, now: float) -> int:
        return self.skipped | self.declined if now < self.declined_until else self.skipped


@dataclass(eq=False)
class Neighbour:
    id: str
    is_trainer: bool
    heard_at: float
    version: int = 0
    whole: bool = False
    missing: int = 0  # blocks of its version
    hops: int = 0
    shortcuts: bool = False
    settled: int = 0
    rate: int = 0
    epoch: int = 0
    turn: int = 0
    hoards: bool = False  # what the trainer gives it turns up nowhere else
    told_of_conflict: bool = False
    head: int = 0  # the newest manifest that it is known to have
    exchanges: dict[int, Exchange] = field(default_factory=dict)  # by version
    told: Status | None = None
    told_at: float = 0.0
    chunks_told_at: float = 0.0
    uploads: Uploads = field(default_factory=Uploads)
    downloads: Downloads = field(default_factory=Downloads)

    def exchange(self, version: int) -> Exchange:
        if version not in self.exchanges:
            if len(self.exchanges) >= 2 * HISTORY:
                del self.exchanges[min(self.exchanges)]
            self.exchanges[version] = Exchange()
        return self.exchanges[version]

    def holds(self, version: int) -> int:
        return exchange.have if (exchange := self.exchanges.get(version)) else 0

    def claimed(self, version: int) -> int:
        return exchange.have | exchange.coming if (exchange := self.exchanges.get(version)) else 0

    def reported(self, status: Status) -> None:
        self.version, self.whole, self.missing = (
            status.version,
            status.whole,
            bitset.from_bytes(status.missing),
        )
        self.hops, self.shortcuts = status.hops, status.shortcuts
        self.settled, self.rate, self.turn = status.settled, status.rate, status.turn
        self.head = max(self.head, status.version)

    def claims(self, have: Have) -> None:
        exchange = self.exchange(have.version)
        exchange.have, exchange.coming = bitset.from_bytes(have.chunks), bitset.from_bytes(have.coming)
        exchange.skipped, exchange.declined_until = bitset.from_bytes(have.skipped), 0.0
        self.head = max(self.head, have.version)

    def refused(self, version: int, index: int, now: float) -> None:
        if self.holds(version) >> index & 1:
            self.exchange(version).have ^= 1 << index
            self.downloads.failed_at = now

    def declined(self, version: int, chunks: int, now: float) -> None:
        exchange = self.exchange(version)
        exchange.declined, exchange.declined_until = (
            exchange.unwanted(now) | chunks,
            now + _OFFER_AGAIN_SECONDS,
        )
