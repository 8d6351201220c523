"""Requests to one neighbour, and the replies as they come together."""

from dataclasses import dataclass, field

from pulse_p2p.errors import Malformed
from pulse_p2p.limits import MAX_REQUESTS
from pulse_p2p.protocol.messages import Item, Kind, Piece, Request

_ASK_AGAIN_SECONDS = 1.0
_PROMPT_SECONDS = 0.5  # a guess: replies quicker than this earn a deeper pipeline
_LEAST_DEPTH, _MOST_DEPTH = 2, MAX_REQUESTS // 2


@dataclass
class Download:
    item: Item
    limit: int
    asked_at: float
    parts: list[bytes] = field(default_factory=list)
    size: int = 0


class Downloads:
    def __init__(self) -> None:
        self.open: dict[int, Download] = {}
        self.unacknowledged = 0
        self.waiting_since = 0.0  # for any reply, while requests are open
        self._depth = _LEAST_DEPTH
        self._next_id = 0
        self._refused: dict[Item, float] = {}

    def has_room(self, kind: Kind) -> bool:
        """Blocks have a pipeline of their own, so that a join never holds up a patch."""
        return (
            sum((d.item.kind == Kind.BLOCK) == (kind == Kind.BLOCK) for d in self.open.values()) < self._depth
        )

    def refused(self, now: float) -> dict[Item, float]:
        """The items that it is too early to ask for again."""
        if self._refused:
            self._refused = {item: until for item, until in self._refused.items() if until > now}
        return self._refused

    def ask(self, item: Item, limit: int, now: float) -> Request:
        if not self.open:
            self.waiting_since = now
        self._next_id += 1
        self.open[self._next_id] = Download(item, limit, now)
        return Request(self._next_id, item)

    def rest(self, item: Item, now: float) -> None:
        self._refused[item] = now + _ASK_AGAIN_SECONDS

    def refuse(self, request: int, now: float) -> Item:
        item = self._find(request).item
        del self.open[request]
        self.waiting_since = now
        self.rest(item, now)
        return item

    def add(self, piece: Piece, now: float) -> tuple[Item, bytes | None]:
        """The piece's item, with its bytes if they are complete. Nothing has been verified yet."""
        download = self._find(piece.id)
        download.size += len(piece.data)
        # A real sender's pieces are kilobytes long; tiny ones would cost more memory than they count for.
        if download.size > download.limit or len(download.parts) > 1 + download.size // 256:
            raise Malformed("its reply is longer than what was asked for, or comes in crumbs")
        download.parts.append(piece.data)
        self.unacknowledged += 1
        self.waiting_since = now
        if not piece.last:
            return download.item, None
        del self.open[piece.id]
        prompt = now - download.asked_at < _PROMPT_SECONDS
        self._depth = min(max(self._depth + (1 if prompt else -1), _LEAST_DEPTH), _MOST_DEPTH)
        return download.item, b"".join(download.parts)

    def _find(self, request: int) -> Download:
        if request not in self.open:
            raise Malformed("it answers a request that was not made")
        return self.open[request]
