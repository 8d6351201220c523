"""Encrypts the channel between the trainer and a volunteer, so that a peer in between only passes bytes on.

The volunteer sends a fresh X25519 key, and gets another in an `Answer`. The trainer signs both, which is how
a volunteer knows who hands it work. The volunteer then signs them too, in its `Introduction`, which is the
first sealed record.
"""

from dataclasses import dataclass
from typing import Annotated

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from pulse_p2p.errors import Untrusted
from pulse_p2p.limits import MAX_NAME
from pulse_p2p.records import wire
from pulse_p2p.records.keys import Membership, Signed, SigningKey
from pulse_p2p.records.manifest import Credentials

_Signature = Annotated[bytes, wire.Length(64, 64)]


@dataclass(frozen=True)
class Answer:
    key: wire.Hash
    credentials: Credentials
    signature: _Signature


@dataclass(frozen=True)
class Introduction:
    identity: wire.Hash
    name: Annotated[str, wire.Length(MAX_NAME)]
    signature: _Signature


class Seal:
    """One direction. Records are numbered, so none can be dropped, repeated or reordered unnoticed."""

    def __init__(self, key: bytes) -> None:
        self._cipher, self._count = ChaCha20Poly1305(key), 0

    def close(self, data: bytes) -> bytes:
        return self._cipher.encrypt(self._nonce(), data, None)

    def open(self, record: bytes) -> bytes:
        try:
            return self._cipher.decrypt(self._nonce(), record, None)
        except InvalidTag:
            raise Untrusted("a record was altered on its way") from None

    def _nonce(self) -> bytes:
        self._count += 1
        return self._count.to_bytes(12, "little")


class Handshake:
    """For one end of a channel. `sending`, `receiving` and a caller's `epoch` need both keys."""

    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._secret = X25519PrivateKey.generate()
        self._public = self._secret.public_key().public_bytes_raw()

    def call(self) -> bytes:
        return self._public

    def answer(self, theirs: bytes, credentials: Credentials, trainer: SigningKey) -> bytes:
        self.receiving, self.sending = self._agree(theirs, theirs + self._public)
        return wire.pack(Answer(self._public, credentials, trainer.sign("answer", self._keys).signature))

    def introduce(self, raw: bytes, identity: SigningKey, name: str) -> bytes:
        """Raises unless the answer is from this swarm's trainer."""
        answer = wire.unpack(Answer, raw)
        self.sending, self.receiving = self._agree(answer.key, self._public + answer.key)
        _, grant = answer.credentials.verify(self._membership.swarm)
        Signed(self._keys, answer.signature).open(grant.trainer, "answer")
        self.epoch = grant.epoch
        signature = identity.sign("introduction", self._keys).signature
        return self.sending.close(wire.pack(Introduction(identity.public, name, signature)))

    def introduced(self, record: bytes) -> Introduction:
        introduction = wire.unpack(Introduction, self.receiving.open(record))
        Signed(self._keys, introduction.signature).open(
            introduction.identity, "introduction", "the volunteer's"
        )
        return introduction

    def _agree(self, theirs: bytes, keys: bytes) -> tuple[Seal, Seal]:
        """With the protocol's number, so that a peer in between cannot join two different protocols."""
        self._keys = keys = keys + wire.pack(wire.PROTOCOL)
        try:
            shared = self._secret.exchange(X25519PublicKey.from_public_bytes(theirs))
        except ValueError:
            raise Untrusted("its key is not usable") from None
        up, down = (
            self._membership.channel_key(sender, shared + keys) for sender in ("volunteer", "trainer")
        )
        return Seal(up), Seal(down)
