"""The trainer's signed account of its recent versions, for monitors."""

from dataclasses import dataclass
from typing import Annotated, TypeVar

from pulse_p2p.errors import Untrusted
from pulse_p2p.records import wire
from pulse_p2p.records.account import Account
from pulse_p2p.records.keys import Signed, SigningKey
from pulse_p2p.records.manifest import Credentials

FORMAT = 1
ENTRIES = 64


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
    format: int
    epoch: int
    expiry: float  # of its DHT record, so that nobody can put it back later
    entries: Annotated[tuple[Entry, ...], wire.Length(ENTRIES)]

    def sign(self, credentials: Credentials, key: SigningKey) -> bytes:
        return sign(self, credentials, key)

    @classmethod
    def verify(cls, raw: bytes, swarm: bytes, expiry: float) -> "Journal":
        return verify(cls, raw, swarm, expiry)


Statement = TypeVar("Statement", Journal, Account)


@dataclass(frozen=True)
class _Envelope:
    credentials: Credentials
    statement: Signed


def sign(statement: Journal | Account, credentials: Credentials, key: SigningKey) -> bytes:
    return wire.pack(_Envelope(credentials, key.sign(_PURPOSES[type(statement)], wire.pack(statement))))


def verify(kind: type[Statement], raw: bytes, swarm: bytes, expiry: float) -> Statement:
    envelope, purpose = wire.unpack(_Envelope, raw), _PURPOSES[kind]
    _, grant = envelope.credentials.verify(swarm)
    statement = wire.unpack(kind, envelope.statement.open(grant.trainer, purpose), format=FORMAT)
    if (statement.epoch, statement.expiry) != (grant.epoch, expiry):
        raise Untrusted(f"the {purpose} was signed for another epoch or expiry")
    return statement


_PURPOSES: dict[type, str] = {Journal: "journal", Account: "account"}
