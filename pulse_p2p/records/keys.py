"""Ed25519 keys, signed bytes, and what members derive from the invite's secret."""

import os
from dataclasses import dataclass
from typing import Annotated

import blake3
from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from pulse_p2p.errors import Untrusted
from pulse_p2p.records import wire


@dataclass(frozen=True)
class Signed:
    """Exact bytes and their signature. The purpose is signed too, so one record cannot pass as another."""

    body: bytes
    signature: Annotated[bytes, wire.Length(64, 64)]

    def open(self, public_key: bytes, purpose: str, whose: str = "this swarm's") -> bytes:
        try:
            Ed25519PublicKey.from_public_bytes(public_key).verify(
                self.signature, _message(purpose, self.body)
            )
        except InvalidSignature:
            raise Untrusted(f"the {purpose} is not signed by {whose} key") from None
        return self.body


class SigningKey:
    def __init__(self, seed: bytes) -> None:
        self._key = Ed25519PrivateKey.from_private_bytes(seed)
        self.public = self._key.public_key().public_bytes_raw()

    def sign(self, purpose: str, body: bytes) -> Signed:
        return Signed(body, self._key.sign(_message(purpose, body)))


def _message(purpose: str, body: bytes) -> bytes:
    return f"pulse-p2p {purpose}\0".encode() + body


class Membership:
    """What knowing a swarm's secret lets a node do: prove it, find the swarm's DHT keys and read them."""

    _NONCE_BYTES = 12

    def __init__(self, swarm: bytes, secret: bytes) -> None:
        self.swarm = swarm
        self._secret = secret
        self._cipher = ChaCha20Poly1305(self._derive("seal"))

    def proof(self, sender: str, receiver: str) -> bytes:
        """libp2p authenticates both peer ids, so a proof is worth nothing to anyone who overhears it."""
        return self._derive("proof", sender, receiver)

    def dht_signer(self) -> SigningKey:
        return SigningKey(self._derive("dht key"))

    def channel_key(self, sender: str, agreed: bytes) -> bytes:
        return self._derive("channel", sender, agreed)

    def mirror_tag(self) -> bytes:
        return self._derive("mirror")

    def seal(self, data: bytes, context: bytes) -> bytes:
        nonce = os.urandom(self._NONCE_BYTES)
        return nonce + self._cipher.encrypt(nonce, data, context)

    def unseal(self, sealed: bytes, context: bytes) -> bytes:
        try:
            return self._cipher.decrypt(sealed[: self._NONCE_BYTES], sealed[self._NONCE_BYTES :], context)
        except (InvalidTag, ValueError):
            raise Untrusted("the record is not from a member of this swarm") from None

    def _derive(self, *labels: str | bytes) -> bytes:
        material = wire.pack([self.swarm, self._secret, *labels])
        return blake3.blake3(material, derive_key_context="pulse-p2p membership 1").digest()
