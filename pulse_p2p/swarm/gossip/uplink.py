"""Shares a node's one uplink among its neighbours.

Replies go out one after another within a single window, because a chunk that arrives whole can be passed on
and eight half chunks cannot. Delay that several neighbours see is the uplink's, and shrinks that window.
Delay that one sees alone is its downlink's, and shrinks only its own window, so a slow peer holds up nobody.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from pulse_p2p.limits import MAX_PIECE_BYTES, SLOW_RATE
from pulse_p2p.swarm.gossip.uploads import Flight, Upload
from pulse_p2p.swarm.gossip.window import LEAST_PIECE, QUEUE_SECONDS, Window
from pulse_p2p.swarm.messages import Ack, Kind, Piece
from pulse_p2p.swarm.neighbour import Neighbour

_PIECE_SECONDS = 0.05  # what comes after a piece waits this long; shorter ones cost more CPU time
_BLOCK_SHARE = 1 / 8  # while chunks are moving; with none, patches that never pause would starve a joiner
_CHUNK_LULL_SECONDS = 0.12
_RATE_SECONDS = 0.5
_PAUSE_SECONDS = 1.0


@dataclass(frozen=True)
class _Sample:
    position: int
    peer: str
    delay: float
    round_trip: float


class Uplink:
    def __init__(self) -> None:
        self.window = Window()
        self.rate = 0  # the most bytes a second that it has lately shown; 0 before any
        self.is_holding = False  # any replies back
        self.position = 0  # bytes of all pieces so far
        self._samples: deque[_Sample] = deque(maxlen=8)
        self._horizon = 4 * QUEUE_SECONDS
        self._heard_at = 0.0
        self.chunks_until = 0.0  # a moment after the last one has left, or has been asked for
        self._block_sent_at, self._block_piece = 0.0, 0
        self._counted, self._counting_since, self._queued = 0, 0.0, True

    @property
    def is_slow(self) -> bool:
        """So slow that manifests and the packets of small messages take a good part of it."""
        return 0 < self.rate < SLOW_RATE

    @property
    def _has_two_witnesses(self) -> bool:
        """One neighbour alone cannot show what a usual delay is: it may be the slow one."""
        return len({sample.peer for sample in self._samples}) > 1

    def weight(self, neighbour: Neighbour, now: float) -> float:
        """Bytes that are slow to be acknowledged lie in someone else's queue, and count for less."""
        return self._horizon / max(neighbour.uploads.slowness(now), self._horizon)

    def pieces(self, neighbours: list[Neighbour], now: float) -> Iterator[tuple[Neighbour, Piece]]:
        """As much as the windows allow: the most urgent kind first, and then in the order asked."""
        waiting = [
            (n, u)
            for n in neighbours
            if n.uploads.queue
            for u in n.uploads.queue.values()
            if u.data is not None
        ]
        if self._samples and now - self._heard_at > _PAUSE_SECONDS:
            self.window.restart(max(sample.round_trip for sample in self._samples))
            self._samples.clear()
        self.is_holding = bool(waiting)
        if not waiting:
            return
        if self._has_two_witnesses:
            self._horizon = 3 * QUEUE_SECONDS + 1.5 * min(sample.round_trip for sample in self._samples)
        room = self.window.size - sum(
            n.uploads.in_flight * self.weight(n, now) for n in neighbours if n.uploads.in_flight
        )
        waiting.sort(
            key=lambda entry: (Kind.BLOCK if entry[1].yields else entry[1].item.kind, entry[1].asked_at)
        )
        while room > 0 and (chosen := self._next(waiting, now)):
            neighbour, upload = chosen
            about = int(
                min(self.rate * _PIECE_SECONDS or self.window.size / 2, neighbour.uploads.window.size)
            )
            about = min(max(about, LEAST_PIECE), MAX_PIECE_BYTES)
            piece = neighbour.uploads.piece(upload, about, self.window.size - room, self.position, now)
            self.position += len(piece.data)
            if piece.last:
                waiting = [entry for entry in waiting if entry[1] is not upload]
            if upload.yields:
                self._block_sent_at, self._block_piece = now, len(piece.data)
            elif upload.item.kind == Kind.CHUNK:
                self.expect_chunks(now)
            room -= len(piece.data) * self.weight(neighbour, now)
            yield neighbour, piece

    def expect_chunks(self, now: float) -> None:
        """Blocks keep to their share for a moment, so that the next chunk does not wait behind them."""
        self.chunks_until = now + _CHUNK_LULL_SECONDS

    def _next(self, waiting: list[tuple[Neighbour, Upload]], now: float) -> tuple[Neighbour, Upload] | None:
        ready = [entry for entry in waiting if entry[0].uploads.in_flight < entry[0].uploads.window.size]
        block = next((entry for entry in ready if entry[1].yields), None)
        other = next((entry for entry in ready if not entry[1].yields), None)
        if now >= self.chunks_until:
            return other or block
        is_due = (now - self._block_sent_at) * self.rate * _BLOCK_SHARE >= self._block_piece
        return block if block and is_due else other

    def acknowledged(self, neighbour: Neighbour, ack: Ack, now: float) -> None:
        uploads = neighbour.uploads
        for milliseconds in ack.arrivals:
            flight, delay, declined = uploads.acknowledged(milliseconds / 1000, now)
            if declined:
                neighbour.declined(declined.version, declined.chunks, now)
            shared = self._shared(flight, delay)
            self._samples.append(_Sample(flight.position, neighbour.id, delay, uploads.round_trip))
            self._heard_at = now
            if flight.size:
                size, round_trip = flight.size, uploads.round_trip
                self.window.adjust(size, flight.on_uplink, round_trip, shared, QUEUE_SECONDS)
                # On a connection that has been idle, TCP takes a few round trips to get a piece across.
                own_target = 2 * QUEUE_SECONDS + 3 * uploads.least_round_trip.value
                uploads.window.adjust(size, flight.to_neighbour, round_trip, delay - shared, own_target)
                self._count(size, shared > QUEUE_SECONDS / 2, now)
                # A link that has become far slower shows it at once: so few bytes would not queue so long.
                most = flight.on_uplink / shared if shared > QUEUE_SECONDS else self.rate
                if most < self.rate / 2 and self._has_two_witnesses:
                    self.rate = int(most)

    def _shared(self, flight: Flight, delay: float) -> float:
        """The uplink's part of a delay: no more than any other flight met, and the bytes between the two."""
        rate = max(self.rate, 1)
        return min([delay, *(s.delay + max(flight.position - s.position, 0) / rate for s in self._samples)])

    def _count(self, size: int, queued: bool, now: float) -> None:
        """A busy link shows its rate, and an idle one only that its rate is no lower."""
        self._counted += size
        self._queued &= queued
        if (seconds := now - self._counting_since) >= _RATE_SECONDS:
            rate = self._counted / seconds
            busy = self._queued and seconds < 2 * _RATE_SECONDS
            lower = min((self.rate + rate) / 2, 2 * rate)  # a mean alone would take seconds to fall far
            self.rate = int(lower if busy and rate < self.rate else max(self.rate, rate))
            self._counted, self._counting_since, self._queued = 0, now, True
