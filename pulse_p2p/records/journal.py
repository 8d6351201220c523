"""The trainer's signed account of its recent versions, for monitors."""

from dataclasses import dataclass
from typing import Annotated

from pulse_p2p.errors import Untrusted
from pulse_p2p.records import wire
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
        return wire.pack(_Envelope(credentials, key.sign("journal", wire.pack(self))))

    @classmethod
    def verify(cls, raw: bytes, swarm: bytes, expiry: float) -> "Journal":
        envelope = wire.unpack(_Envelope, raw)
        _, grant = envelope.credentials.verify(swarm)
        journal = wire.unpack(cls, envelope.journal.open(grant.trainer, "journal"), format=FORMAT)
        if (journal.epoch, journal.expiry) != (grant.epoch, expiry):
            raise Untrusted("the journal was signed for another epoch or expiry")
        return journal


@dataclass(frozen=True)
class _Envelope:
    credentials: Credentials
    journal: Signed
