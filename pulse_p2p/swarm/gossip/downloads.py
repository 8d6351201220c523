"""Requests to one neighbour, and the replies as they come together."""

import math
from dataclasses import dataclass, field

from pulse_p2p.errors import Malformed
from pulse_p2p.limits import (
    BLOCK_BYTES,
    MAX_ACKS,
    MAX_BLOCK_REQUESTS,
    MAX_CHUNK_REQUESTS,
    MAX_RECORD_REQUESTS,
    MAX_REQUESTS,
)
from pulse_p2p.swarm.messages import Ack, Item, Kind, Offer, Piece, Request

_ASK_AGAIN_SECONDS = 1.0
_BLOCK_QUEUE_SECONDS = 1.0
_LEAST_PROGRESS = 4096  # bytes; honest pieces are larger, but for the last
_FIRST_SHUN_SECONDS, _LONGEST_SHUN_SECONDS = 4.0, 60.0
# Each has a pipeline of its own, so that a join never holds up a patch.
_PIPELINES = {
    kind: (kinds, most)
    for kinds, most in (
        ((Kind.MANIFEST, Kind.BLOB), MAX_RECORD_REQUESTS),
        ((Kind.CHUNK,), MAX_CHUNK_REQUESTS),
        ((Kind.BLOCK, Kind.SHORTCUT), MAX_BLOCK_REQUESTS),
    )
    for kind in kinds
}


@dataclass
class Download:
    id: int
    item: Item
    limit: int
    asked_at: float
    received_before: int  # from this neighbour, when it was asked
    parts: list[bytes] = field(default_factory=list)
    size: int = 0
    late: bool = False  # others may be asked for the same
    cancelled: bool = False  # it stays open until the other side has ended it


class Downloads:
    def __init__(self) -> None:
        self.open: dict[int, Download] = {}
        self.offers: list[Offer] = []  # not answered yet
        self.waiting_since = 0.0  # for any reply, while requests are open
        self.received = 0  # bytes
        self.refusals = 0  # of blocks, since the last one that came
        self.has_moved = False  # with the last piece. A trickle of small ones does not count.
        self.failed_at = -math.inf  # to send what it claimed to hold
        self._moved_at_bytes = 0
        self._strikes, self._shunned_until = 0, 0.0
        self._arrivals: list[int] = []
        self._next_id = 0
        self._refused: dict[Item, float] = {}
        self._delivered, self._delivered_at = 0.0, 0.0  # bytes of blocks, fading with time

    def count(self, kind: Kind) -> int:
        return sum(download.item.kind in _PIPELINES[kind][0] for download in self.open.values())

    def has_room(self, kind: Kind) -> bool:
        return self.count(kind) < _PIPELINES[kind][1]

    def keeps_up(self, now: float) -> bool:
        """Whether it will soon run out of blocks to send. One that waits here could come from another."""
        queued = sum(d.limit - d.size for d in self.open.values() if d.item.is_block)
        return queued < BLOCK_BYTES / 2 + self._lately_delivered(now) and self.has_room(Kind.BLOCK)

    def write_off(self, download: Download, now: float) -> None:
        """The neighbour is asked for nothing more for a while, unless it delivers after all."""
        download.late, self.failed_at = True, now
        if now >= self._shunned_until:
            self._shunned_until = now + min(_FIRST_SHUN_SECONDS * 4**self._strikes, _LONGEST_SHUN_SECONDS)
            self._strikes = min(self._strikes + 1, 8)

    def is_shunned(self, now: float) -> bool:
        return now < self._shunned_until

    def refused(self, now: float) -> dict[Item, float]:
        """The items that it is too early to ask for again."""
        if self._refused:
            self._refused = {item: until for item, until in self._refused.items() if until > now}
        return self._refused

    def offered(self, offer: Offer, now: float) -> None:
        if len(self.offers) >= MAX_REQUESTS:
            raise Malformed("it makes too many offers")
        self.offers.append(offer)
        self._arrivals.append(round(1000 * now))

    def ask(self, item: Item, limit: int, now: float) -> Request:
        if not self.open:
            self.waiting_since = now
        self._next_id += 1
        self.open[self._next_id] = Download(self._next_id, item, limit, now, self.received)
        return Request(self._next_id, item)

    def rest(self, item: Item, now: float) -> None:
        self._refused[item] = now + _ASK_AGAIN_SECONDS

    def refuse(self, request: int, now: float) -> Download:
        download = self._find(request)
        del self.open[request]
        self.waiting_since = now
        self.refusals += download.item.is_block and not download.cancelled
        self.rest(download.item, now)
        return download

    def add(self, piece: Piece, now: float) -> Download:
        """Nothing in it has been verified yet."""
        download = self._find(piece.id)
        download.size += len(piece.data)
        # A real sender's pieces are kilobytes long; tiny ones would cost more memory than they count for.
        if download.size > download.limit or len(download.parts) > 1 + download.size // 256:
            raise Malformed("its reply is longer than what was asked for, or comes in crumbs")
        download.parts.append(piece.data)
        self._arrivals.append(round(1000 * now))
        self.received += len(piece.data)
        self.has_moved = piece.last or self.received - self._moved_at_bytes >= _LEAST_PROGRESS
        if self.has_moved:
            self.waiting_since, self._moved_at_bytes = now, self.received
        if piece.last:
            self._strikes, self._shunned_until = 0, 0.0
            del self.open[piece.id]
            if download.item.is_block:
                self.refusals = 0
                self._delivered, self._delivered_at = self._lately_delivered(now) + download.limit, now
        return download

    def acknowledge(self) -> Ack | None:
        """Call it once the offers have been answered: to their sender, this closes them."""
        if not self._arrivals:
            return None
        arrivals, self._arrivals = self._arrivals[:MAX_ACKS], self._arrivals[MAX_ACKS:]
        return Ack(tuple(arrivals))

    def _lately_delivered(self, now: float) -> float:
        return self._delivered * math.exp((self._delivered_at - now) / _BLOCK_QUEUE_SECONDS)

    def _find(self, request: int) -> Download:
        if request not in self.open:
            raise Malformed("it answers a request that was not made")
        return self.open[request]
