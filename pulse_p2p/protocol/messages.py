"""What neighbours say to each other. A frame is `[type, [fields]]` in msgpack."""

import enum
from dataclasses import dataclass
from typing import Annotated

from pulse_p2p import limits
from pulse_p2p.errors import Malformed
from pulse_p2p.records import wire
from pulse_p2p.records.wire import Length


class Kind(enum.IntEnum):
    """What can be asked for, most urgent first."""

    MANIFEST = 0  # by version
    CHUNK = 1  # by version and index
    BLOB = 2  # by hash: a layout, a table or the files
    BLOCK = 3  # by key; the reply is the block's version in 8 bytes, then its byte planes


VERSION_BYTES = 8


@dataclass(frozen=True)
class Item:
    kind: int
    version: int = 0
    index: int = 0
    key: Annotated[bytes, Length(32)] = b""


@dataclass(frozen=True)
class Status:
    """The version that the sender's replica is at, and which of that version's blocks it still lacks."""

    version: int
    whole: bool
    missing: Annotated[bytes, Length(limits.MAX_BLOCKS // 8)] = b""


@dataclass(frozen=True)
class Announce:
    raw: bytes


@dataclass(frozen=True)
class Have:
    """All the chunks of a version that the sender offers, as a bitmap."""

    version: int
    chunks: Annotated[bytes, Length(limits.MAX_CHUNKS // 8)]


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
    """This many further pieces have arrived."""

    pieces: int


Message = Status | Announce | Have | Request | Piece | Refuse | Ack

_TYPES: tuple[type[Message], ...] = (Status, Announce, Have, Request, Piece, Refuse, Ack)  # append only


def encode(message: Message) -> bytes:
    return wire.pack((_TYPES.index(type(message)), message))


def decode(frame: bytes) -> Message | None:
    """None for a type that a later release has added."""
    match wire.parse(frame):
        case (int(number), fields) if number >= 0:
            return wire.convert(_TYPES[number], fields) if number < len(_TYPES) else None
    raise Malformed("a frame is not a message")
