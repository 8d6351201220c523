"""Replies to one neighbour, paced by its acknowledgements.

The daemon's buffers take whatever they are given, so a write that returns says nothing about the link. The
window of unacknowledged bytes grows while pieces are acknowledged promptly and shrinks once they queue,
which fills the link and still lets control messages through.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from pulse_p2p.errors import Malformed
from pulse_p2p.limits import KIB, MAX_BLOCK_UPLOADS, MAX_PIECE_BYTES, MAX_REQUESTS, MIB
from pulse_p2p.protocol.messages import Item, Kind, Piece

_LEAST_WINDOW, _FIRST_WINDOW, _MOST_WINDOW = 16 * KIB, 64 * KIB, 8 * MIB
_QUEUE_SECONDS = 0.1  # a guess at the queueing delay that is worth a full link


@dataclass
class _Upload:
    item: Item
    data: bytes | None  # None until a block has been read
    reading: bool = False
    sent: int = 0


class Uploads:
    def __init__(self) -> None:
        self._queue: dict[int, _Upload] = {}
        self._unacknowledged: deque[tuple[int, float]] = deque()
        self._in_flight = 0
        self._window = _FIRST_WINDOW
        self._least_delay = float("inf")

    def add(self, request: int, item: Item, data: bytes | None) -> None:
        if len(self._queue) >= MAX_REQUESTS or request in self._queue:
            raise Malformed("it has too many open requests, or repeats one")
        self._queue[request] = _Upload(item, data)

    def blocks_to_read(self) -> Iterator[tuple[int, bytes]]:
        blocks = [
            (request, upload) for request, upload in self._queue.items() if upload.item.kind == Kind.BLOCK
        ]
        for request, upload in blocks[:MAX_BLOCK_UPLOADS]:
            if not upload.reading:
                upload.reading = True
                yield request, upload.item.key

    def block_read(self, request: int, key: bytes, data: bytes | None) -> bool:
        """Whether the request was still waiting for this block. Without data, it is forgotten."""
        upload = self._queue.get(request)
        if upload is None or upload.data is not None or upload.item.key != key:
            return False
        upload.data = data
        if data is None:
            del self._queue[request]
        return True

    def pieces(self, now: float) -> Iterator[Piece]:
        """As much as the window allows, the most urgent kind and the oldest version first."""
        if self._in_flight >= self._window:
            return
        for request, upload in sorted(self._queue.items(), key=lambda e: (e[1].item.kind, e[1].item.version)):
            while upload.data is not None and request in self._queue:
                if self._in_flight >= self._window:
                    return
                data = upload.data[upload.sent : upload.sent + min(self._window // 4, MAX_PIECE_BYTES)]
                upload.sent += len(data)
                self._in_flight += len(data)
                self._unacknowledged.append((len(data), now))
                last = upload.sent == len(upload.data)
                if last:
                    del self._queue[request]
                yield Piece(request, last, data)

    def acknowledged(self, pieces: int, now: float) -> None:
        if pieces > len(self._unacknowledged):
            raise Malformed("it acknowledges pieces that were never sent")
        was_full = 2 * self._in_flight >= self._window
        for _ in range(pieces):
            size, sent_at = self._unacknowledged.popleft()
            self._in_flight -= size
            self._least_delay = min(self._least_delay, now - sent_at)
            if now - sent_at > self._least_delay + _QUEUE_SECONDS:
                self._window = max(self._window - size // 2, _LEAST_WINDOW)
            elif was_full:
                self._window = min(self._window + size, _MOST_WINDOW)
