"""What a volunteer signs of a rollout: the row that it was given, and all that it has drawn for it so far.

Each report carries a new signature, so the trainer keeps only the last, and has one even if the volunteer
leaves midway. It concerns no other rollout, so it can be shown to anyone along with this one.
"""

import struct
from collections.abc import Sequence

import blake3

from pulse_p2p.errors import PeerError
from pulse_p2p.records import wire
from pulse_p2p.records.address import public_key_of
from pulse_p2p.records.keys import Signed, SigningKey
from pulse_p2p.records.work import Row

_PURPOSE = "receipt"
_TOKEN = struct.Struct("<IfQ")  # its id, log-probability and version


class Receipt:
    def __init__(self, row: Row) -> None:
        self._hash = blake3.blake3(wire.pack([row.prompt, row.seed, row.sampling, row.drawn]))
        self._experts = blake3.blake3() if row.sampling.routed_experts else None

    def add(self, tokens: Sequence[int], logprobs: Sequence[float], versions: Sequence[int]) -> None:
        self._hash.update(b"".join(map(_TOKEN.pack, tokens, logprobs, versions)))

    def add_experts(self, experts: bytes) -> None:
        if self._experts:
            self._experts.update(experts)

    def sign(self, key: SigningKey) -> bytes:
        return key.sign(_PURPOSE, self._digest()).signature

    def is_signed(self, peer: str, signature: bytes) -> bool:
        try:
            Signed(self._digest(), signature).open(public_key_of(peer), _PURPOSE)
        except PeerError:
            return False
        return True

    def _digest(self) -> bytes:
        return self._hash.digest() + (self._experts.digest() if self._experts else b"")
