"""What one neighbour has been offered and has asked for, and what it has not acknowledged yet."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from pulse_p2p.errors import Malformed
from pulse_p2p.limits import MAX_ACKS, MAX_BLOCK_UPLOADS, MAX_CHUNK_REQUESTS, MAX_PIECE_BYTES, MAX_REQUESTS
from pulse_p2p.swarm.gossip.window import Floor, Window
from pulse_p2p.swarm.messages import Item, Kind, Offer, Piece, Refuse

_UNOFFERED_SHARE, _UNOFFERED_BURST = 1 / 32, 1 << 17  # of the uplink, for each neighbour; and bytes


@dataclass
class Upload:
    request: int
    item: Item
    asked_at: float
    data: bytes | None  # None until a block has been read, or an imminent chunk has come
    yields: bool  # to chunks that were offered; see `Uploads.add`
    offered: int = 0  # bytes
    reading: bool = False
    sent: int = 0


@dataclass
class OpenOffer:
    version: int
    chunks: int
    chunk_size: int


@dataclass
class Flight:
    """A piece or an offer on its way. An offer has no size, so its delay is that of the queue alone."""

    size: int
    sent_at: float
    position: int  # bytes that the uplink had been given, with it
    offer: OpenOffer | None = None
    to_neighbour: int = 0  # bytes in flight, with it
    on_uplink: float = 0.0


class Uploads:
    def __init__(self) -> None:
        self.window = Window()  # against the delay that is this neighbour's alone
        self.in_flight = 0
        self.offers: list[OpenOffer] = []  # neither taken nor declined
        self.round_trip = 0.0  # the latest
        self.least_round_trip = Floor()
        self.queue: dict[int, Upload] = {}
        self._flights: deque[Flight] = deque()
        self._one_way = Floor()
        self._owed, self._owed_at = 0.0, 0.0

    @property
    def promised(self) -> int:
        """Bytes of chunks that are offered or asked for, and not sent yet."""
        asked = (u for u in self.queue.values() if u.item.kind == Kind.CHUNK and not u.yields)
        unsent = sum(len(u.data) - u.sent if u.data else u.offered for u in asked)
        return unsent + sum(o.chunk_size for o in self.offers)

    @property
    def may_offer(self) -> bool:
        return len(self.offers) + len(self.queue) < MAX_CHUNK_REQUESTS and len(self._flights) < MAX_ACKS

    def slowness(self, now: float) -> float:
        """How long an acknowledgement takes, counting the one that is still awaited."""
        return max(self.round_trip, now - self._flights[0].sent_at) if self._flights else self.round_trip

    def offer(self, version: int, chunks: int, chunk_size: int, position: int, now: float) -> Offer:
        self.offers.append(offer := OpenOffer(version, chunks, chunk_size))
        self._flights.append(Flight(0, now, position, offer))
        return Offer.of(version, chunks)

    def offer_of(self, item: Item) -> int | None:
        """The place of the oldest open offer that names it."""
        offers = enumerate(self.offers if item.kind == Kind.CHUNK else ())
        return next(
            (at for at, o in offers if o.version == item.version and o.chunks >> item.index & 1), None
        )

    def add(self, request: int, item: Item, data: bytes | None, rate: int, now: float) -> None:
        """What was not offered goes first only within an allowance, so nobody can ask the uplink away."""
        if len(self.queue) >= MAX_REQUESTS or request in self.queue:
            raise Malformed("it has too many open requests, or repeats one")
        yields, offered = item.is_block, 0
        if (place := self.offer_of(item)) is not None:
            offered = self.offers.pop(place).chunk_size
        else:
            owed = max(self._owed - (now - self._owed_at) * rate * _UNOFFERED_SHARE, 0)
            yields |= owed > max(_UNOFFERED_BURST, rate / 4)
            self._owed, self._owed_at = owed + (0 if yields else len(data or b"")), now
        self.queue[request] = Upload(request, item, now, data, yields, offered)

    def fill(self, read: Callable[[Item], bytes | None], imminent: dict[int, int]) -> Iterator[Refuse]:
        """Sees to the requests for chunks that had yet to come."""
        for upload in [upload for upload in self.queue.values() if upload.offered and upload.data is None]:
            upload.data = read(item := upload.item)
            if upload.data is None and not imminent.get(item.version, 0) >> item.index & 1:
                del self.queue[upload.request]
                yield Refuse(upload.request)

    def cancel(self, request: int) -> bool:
        """Whether any of the reply was still unsent."""
        return self.queue.pop(request, None) is not None

    def blocks_to_read(self) -> Iterator[tuple[int, Item]]:
        for upload in [upload for upload in self.queue.values() if upload.item.is_block][:MAX_BLOCK_UPLOADS]:
            if not upload.reading:
                upload.reading = True
                yield upload.request, upload.item

    def block_read(self, request: int, item: Item, data: bytes | None) -> bool:
        """Whether the request was still waiting for this block. Without data, it is forgotten."""
        upload = self.queue.get(request)
        if upload is None or upload.data is not None or upload.item != item:
            return False
        upload.data = data
        if data is None:
            del self.queue[request]
        return True

    def piece(self, upload: Upload, about: int, on_uplink: float, position: int, now: float) -> Piece:
        """The next part of a reply, which is cut evenly so that no crumb is left over."""
        assert upload.data is not None
        left = len(upload.data) - upload.sent
        size = -(-left // max(round(left / about), -(-left // MAX_PIECE_BYTES), 1))
        data = upload.data[upload.sent : upload.sent + size]
        upload.sent += size
        self.in_flight += size
        self._flights.append(Flight(size, now, position + size, None, self.in_flight, on_uplink + size))
        if size == left:
            del self.queue[upload.request]
        return Piece(upload.request, size == left, data)

    def acknowledged(self, arrived_at: float, now: float) -> tuple[Flight, float, OpenOffer | None]:
        """The oldest flight, how long it queued, and its offer if that has not been taken."""
        if not self._flights:
            raise Malformed("it acknowledges what was never sent")
        flight = self._flights.popleft()
        self.in_flight -= flight.size
        self.round_trip = now - flight.sent_at
        # Their clock is only a claim, and no queue on the way there can be longer than those of both ways.
        most = self.least_round_trip.excess(self.round_trip, now)
        delay = min(self._one_way.excess(arrived_at - flight.sent_at, now), most)
        declined = self.offers.pop(0) if self.offers and self.offers[0] is flight.offer else None
        return flight, delay, declined
