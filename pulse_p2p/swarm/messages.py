"""What neighbours say to each other. A frame is `[type, [fields]]` in msgpack."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

from pulse_p2p import limits
from pulse_p2p.errors import Malformed
from pulse_p2p.records import wire
from pulse_p2p.records.address import Contact, Endpoint
from pulse_p2p.records.wire import Length
from pulse_p2p.swarm import bitset


class Kind(enum.IntEnum):
    """What can be asked for, most urgent first."""

    MANIFEST = 0  # by version
    CHUNK = 1  # by version and index
    BLOB = 2  # by hash: a layout, a table or the files
    BLOCK = 3  # by key; the reply is the block's version in 8 bytes, then its byte planes
    SHORTCUT = 4  # by key; the reply is the block's version, then its segment from the origin


VERSION_BYTES = 8

_Chunks = Annotated[bytes, Length(limits.MAX_CHUNKS // 8)]  # a bitmap
_Tag = Annotated[bytes, Length(32)]


@dataclass(frozen=True)
class Item:
    kind: int
    version: int = 0
    index: int = 0
    key: Annotated[bytes, Length(32)] = b""

    @property
    def is_block(self) -> bool:
        return self.kind in (Kind.BLOCK, Kind.SHORTCUT)


@dataclass(frozen=True)
class Status:
    """The version that the sender's replica is at, and which of that version's blocks it still lacks."""

    version: int
    whole: bool
    missing: Annotated[bytes, Length(limits.MAX_BLOCKS // 8)] = b""
    hops: int = 0  # seeds that a request for a block passes through, the sender included
    shortcuts: bool = False  # it can supply them
    settled: int = 0  # the version that half of the peers around it hold
    rate: int = 0  # bytes a second that its uplink has shown
    epoch: int = 0
    tag: _Tag = b""  # of its manifest of `version`
    turn: int = 0  # to fetch a patch from its mirror, if it has one; the lowest goes first


@dataclass(frozen=True)
class Announce:
    raw: bytes


@dataclass(frozen=True)
class Have:
    """The chunks of a version that the sender holds, has asked someone for, and does not want."""

    version: int
    chunks: _Chunks
    coming: _Chunks
    skipped: _Chunks = b""
    tag: _Tag = b""  # of the manifest; only in the first news of a version


@dataclass(frozen=True)
class Offer:
    """It has room to send one of these, which it holds or awaits. A request takes it; an Ack closes it."""

    version: int
    chunks: _Chunks

    @classmethod
    def of(cls, version: int, chunks: int) -> "Offer":
        return cls(version, bitset.to_bytes(chunks))


@dataclass(frozen=True)
class Request:
    id: int
    item: Item


@dataclass(frozen=True)
class Piece:
    """The next bytes of a reply. Replies go in pieces so that nothing urgent waits behind a long one."""

    id: int
    last: bool
    data: Annotated[bytes, Length(limits.MAX_PIECE_BYTES)]


@dataclass(frozen=True)
class Refuse:
    id: int


@dataclass(frozen=True)
class Ack:
    """When each further piece or offer arrived, in milliseconds on any steady clock."""

    arrivals: Annotated[tuple[int, ...], Length(limits.MAX_ACKS)]


@dataclass(frozen=True)
class Cancel:
    """Answered with Refuse, unless the last piece has been sent."""

    id: int


@dataclass(frozen=True)
class Card:
    """Where a node says that it can be met."""

    local: Contact  # its addresses on its own network
    udp: Endpoint  # as the internet sees it
    tcp_port: int = 0  # at that same host, if it can be dialled there

    def __post_init__(self) -> None:
        if self.tcp_port >= 1 << 16:
            raise Malformed("a card has no valid port")


@dataclass(frozen=True)
class Seek:
    """A search for a new neighbour, passed from peer to peer. It may be taken up after `skip` more steps."""

    nonce: int
    card: Card
    skip: int
    steps: int  # that it has made


@dataclass(frozen=True)
class Found:
    """The answer of the peer that took a search up. It goes back the way that the search came."""

    nonce: int
    card: Card


@dataclass(frozen=True)
class Crowded:
    """The sender is short of places. Leave it, if you can find other neighbours."""


Message = Status | Announce | Have | Request | Piece | Refuse | Ack | Offer | Cancel | Seek | Found | Crowded

_MESSAGES = wire.Messages[Message](
    Status, Announce, Have, Request, Piece, Refuse, Ack, Offer, Cancel, Seek, Found, Crowded
)
encode, decode = _MESSAGES.encode, _MESSAGES.decode


def writes(batch: list[Message]) -> Iterator[list[Message]]:
    """Groups messages to one peer, so that small ones share a packet and a piece ends its group."""
    start = 0
    for end, message in enumerate(batch, 1):
        if isinstance(message, Piece) or end == len(batch):
            yield batch[start:end]
            start = end
