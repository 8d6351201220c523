"""The trainer's signed account of its recent versions, for monitors."""

from dataclasses import dataclass
from typing import Annotated, TypeVar

from pulse_p2p.errors import Untrusted
from pulse_p2p.records import wire
from pulse_p2p.records.account import Account
from pulse_p2p.records.keys import Signed, SigningKey
from pulse_p2p.records.manifest import Credentials

ENTRIES = 64
LIFETIME = 600.0  # seconds from when a statement is signed to its expiry


@dataclass(frozen=True)
class Entry:
    version: int
    step: int | None
    published: int  # Unix seconds
    changed: int
    elements: int
    patch_bytes: int  # 0 if it has no patch
    full_bytes: int
    uploaded: int  # bytes of its patch that the trainer was asked for


@dataclass(frozen=True)
class Journal:
    epoch: int
    expiry: float  # of its DHT record, so that nobody can put it back later
    entries: Annotated[tuple[Entry, ...], wire.Length(ENTRIES)]


Statement = TypeVar("Statement", Journal, Account)


@dataclass(frozen=True)
class _Envelope:
    credentials: Credentials
    statement: Signed


def topic_of(kind: type[Journal | Account]) -> str:
    """On the DHT. It is also what its signature is for."""
    return "journal" if kind is Journal else "account"


def sign(statement: Journal | Account, credentials: Credentials, key: SigningKey) -> bytes:
    return wire.pack(_Envelope(credentials, key.sign(topic_of(type(statement)), wire.pack(statement))))


def verify(kind: type[Statement], raw: bytes, swarm: bytes, expiry: float) -> Statement:
    envelope, purpose = wire.unpack(_Envelope, raw), topic_of(kind)
    _, grant = envelope.credentials.verify(swarm)
    statement = wire.unpack(kind, envelope.statement.open(grant.trainer, purpose))
    if (statement.epoch, statement.expiry) != (grant.epoch, expiry):
        raise Untrusted(f"the {purpose} was signed for another epoch or expiry")
    return statement
