"""What a node tells its neighbours about itself, and how often.

A message of its own for each chunk and neighbour would cost more CPU time than the chunks do, and a tenth of
a slow uplink. So news of chunks rides along with other messages, and otherwise waits. Little is lost: an
offer names many chunks, and the Ack that declines one brings the news.
"""

from collections.abc import Iterator

from pulse_p2p.swarm import bitset
from pulse_p2p.swarm.cache import VersionCache
from pulse_p2p.swarm.messages import Announce, Have, Message, Status
from pulse_p2p.swarm.neighbour import Neighbour
from pulse_p2p.swarm.tuning import Tuning

_CHUNK_NEWS_SECONDS = 2.0
_BITMAP_SECONDS = 0.5  # how often a joiner tells its neighbours which blocks it has gained
_PUSH_SECONDS = 0.5  # most neighbours get a manifest from someone else by then, and say so


class News:
    def __init__(self, cache: VersionCache, tuning: Tuning) -> None:
        self._cache, self._tuning = cache, tuning
        self._head, self._head_since = 0, 0.0
        self._status = Status(0, False)

    def prepare(self, status: Status, now: float) -> None:
        self._status = status
        if self._head != self._cache.ledger.head:
            self._head, self._head_since = self._cache.ledger.head, now

    def manifest(self, neighbour: Neighbour, offering: bool, now: float) -> Iterator[Message]:
        """An offer is of no use without the manifest, so that goes first."""
        if (conflict := self._cache.ledger.conflict) and not neighbour.told_of_conflict:
            neighbour.told_of_conflict = True
            yield from (Announce(each.raw) for each in conflict)
        if self._tuning.push and self._head > neighbour.head and (head := self._cache.ledger.get(self._head)):
            waited = now - self._head_since >= _PUSH_SECONDS
            if offering or waited or not neighbour.version or head.manifest.patch is None:
                neighbour.head = self._head
                yield Announce(head.raw)

    def status(self, neighbour: Neighbour, now: float) -> Status | None:
        status, told = self._status, neighbour.told
        has_slowed = told and neighbour.is_trainer and status.rate < told.rate / 2  # it deals by that
        if told and not has_slowed and not _differs(status, told, neighbour):
            # An unchanged status shows that this node is alive.
            interval = self._tuning.stall / 4 if status.missing == told.missing else _BITMAP_SECONDS
            if now - neighbour.told_at < interval:
                return None
        neighbour.told, neighbour.told_at = status, now
        return status

    def chunks(
        self, neighbour: Neighbour, coming: dict[int, int], free_ride: bool, offering: bool, now: float
    ) -> Iterator[Have]:
        """For the versions that either side may still want. The first news of one does not wait."""
        cache, own = self._cache, self._status.version
        if not own or not neighbour.version or min(own, neighbour.version) >= self._head:
            return
        is_due = offering or now - neighbour.chunks_told_at >= _CHUNK_NEWS_SECONDS
        for version in sorted({*cache.ahead_of(own), *cache.ahead_of(neighbour.version)}):
            if patch := cache.patches.get(version):
                exchange, state = (
                    neighbour.exchange(version),
                    (patch.have, coming.get(version, 0), patch.skipped),
                )
                if exchange.told != state and (
                    is_due or exchange.told is None or _matters(exchange.told, state, free_ride)
                ):
                    tag = b"" if exchange.told else cache.ledger.tag(version)
                    exchange.told, neighbour.chunks_told_at = state, now
                    have, asked, skipped = map(bitset.to_bytes, state)
                    yield Have(version, have, asked, skipped, tag)


def _matters(told: tuple[int, int, int], state: tuple[int, int, int], free_ride: bool) -> bool:
    """That a chunk has come is no news to a sender, which offers nothing that is asked for either."""
    before, after = (have | coming | skipped for have, coming, skipped in (told, state))
    # For the same reason, no other message would say that such a chunk is wanted again.
    return bool(before & ~after) or (free_ride and before != after)


def _differs(status: Status, told: Status, neighbour: Neighbour) -> bool:
    return (
        (status.version, status.whole, status.hops, status.shortcuts, status.epoch, status.turn)
        != (told.version, told.whole, told.hops, told.shortcuts, told.epoch, told.turn)
    ) or (neighbour.is_trainer and status.settled != told.settled)
