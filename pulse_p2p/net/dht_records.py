"""A swarm's DHT keys, and the check that every node makes before it stores or believes a record.

hivemind lets anyone replace a value by sending a later expiry. So a value is encrypted with the invite's
secret, and signed together with its subkey and expiry by a key that members derive from it. The DHT key is
the hash of that public key, so the nodes of another swarm can keep the record safe without being able to read
it. Inside, a peer's record is signed by that peer, and the rest by the trainer. Keepers can still withhold,
so the DHT is only a hint.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pulse_p2p import limits
from pulse_p2p.errors import Malformed, NeedsUpgrade, PeerError
from pulse_p2p.net import clock
from pulse_p2p.records import wire
from pulse_p2p.records.account import Account
from pulse_p2p.records.address import public_key_of
from pulse_p2p.records.journal import Journal, Statement, topic_of, verify
from pulse_p2p.records.keys import Membership, Signed, SigningKey
from pulse_p2p.records.manifest import Announcement
from pulse_p2p.records.peers import PeerRecord

FORMAT = 1  # apart from the protocol, since a node of any protocol must find the head
HEAD = "head"  # the newest announcement
JOURNAL, ACCOUNT = topic_of(Journal), topic_of(Account)
PEERS = "peers"  # a record under each peer's id

_LIMITS = {
    HEAD: limits.MAX_DHT_VALUE_BYTES,
    JOURNAL: limits.MAX_DHT_JOURNAL_BYTES,
    ACCOUNT: limits.MAX_DHT_ACCOUNT_BYTES,
    PEERS: limits.MAX_DHT_PEER_BYTES,
}


@dataclass(frozen=True)
class Value:
    format: int
    topic: Annotated[str, wire.Length(8)]
    public_key: wire.Hash
    sealed: bytes
    signature: Annotated[bytes, wire.Length(64, 64)]


class Records:
    def __init__(self, membership: Membership, key_id: Callable[[bytes], bytes]) -> None:
        self._membership, self._key, self._key_id = membership, membership.dht_signer(), key_id
        self.public_key = self._key.public
        self._peers = _Room(limits.MAX_KNOWN_PEERS)
        self._foreign = _Room(limits.MAX_FOREIGN_DHT_BYTES)
        self._newest = (0, 0)  # the epoch and version of the best head so far
        # Each look goes through every peer's record.
        self._peer = functools.lru_cache(limits.MAX_KNOWN_PEERS)(self._read_peer)

    def key(self, topic: str) -> bytes:
        return self._key.public + topic.encode()

    def seal(self, topic: str, subkey: str | None, payload: bytes, expiry: float) -> bytes:
        sealed = self._membership.seal(payload, context := wire.pack((topic, subkey, expiry)))
        signature = self._key.sign("dht", context + sealed).signature
        return wire.pack(Value(FORMAT, topic, self._key.public, sealed, signature))

    def seal_peer(self, record: PeerRecord, identity: SigningKey, expiry: float) -> bytes:
        """With as many of its addresses as fit."""
        signed, contact = identity.sign("peer", wire.pack((record, expiry))), record.contact
        value = self.seal(PEERS, contact.id, wire.pack(signed), expiry)
        if len(value) <= _LIMITS[PEERS] or not contact.endpoints:
            return value
        fewer = replace(contact, endpoints=contact.endpoints[:-1])
        return self.seal_peer(replace(record, contact=fewer), identity, expiry)

    def head(self, value: object, expiry: float) -> Announcement:
        return Announcement.verify(self._unseal(HEAD, None, value, expiry), self._membership.swarm)

    def statement(self, kind: type[Statement], value: object, expiry: float) -> Statement:
        return verify(kind, self._unseal(topic_of(kind), None, value, expiry), self._membership.swarm, expiry)

    def peer(self, subkey: object, value: object, expiry: float) -> PeerRecord:
        _check(PEERS, value, expiry)
        return self._peer(wire.convert(str, subkey), value, expiry)

    def validate(self, record: Any) -> bool:
        """Takes hivemind's `DHTRecord`, whose subkey and value are msgpack. hivemind holds only heads."""
        expiry = record.expiration_time
        try:
            subkey, raw = wire.parse(record.subkey), wire.convert(bytes, wire.parse(record.value))
            value = wire.unpack(Value, raw, format=FORMAT)
            is_in_place = record.key == self._key_id(value.public_key + HEAD.encode())
            if not is_in_place or value.topic != HEAD or subkey is not None:
                return False
            if value.public_key != self._key.public:
                return self._keeps_foreign(value, None, raw, expiry)
            # A member could otherwise put an old head back, with a later expiry.
            self._newest = max(self._newest, order := self.head(raw, expiry).order)
            return order == self._newest
        except NeedsUpgrade as error:  # kept, so that whoever looks for the head is told to upgrade
            return error.epoch >= self._newest[0]
        except PeerError:
            return False

    def takes(self, key: bytes, subkey: str, raw: bytes, expiry: float) -> bool:
        """For the shelf. `subkey` is a peer's id or a statement's topic."""
        topic = subkey if subkey in (JOURNAL, ACCOUNT) else PEERS
        try:
            value = wire.unpack(Value, raw, format=FORMAT)
            if (value.public_key, value.topic) != (key, topic):
                return False
            if key != self._key.public:
                return self._keeps_foreign(value, subkey if topic == PEERS else None, raw, expiry)
            if topic == PEERS:
                return self._peers.takes(self.peer(subkey, raw, expiry).contact.id, 1, expiry)
            kind: Any = Journal if topic == JOURNAL else Account
            return self.statement(kind, raw, expiry).epoch >= self._newest[0]
        except (PeerError, NeedsUpgrade):
            return False

    def _keeps_foreign(self, value: Value, subkey: str | None, raw: bytes, expiry: float) -> bool:
        _check(value.topic, raw, expiry)
        signed = Signed(wire.pack((value.topic, subkey, expiry)) + value.sealed, value.signature)
        signed.open(value.public_key, "dht")
        # Each counts as a full peer's record at least, which also caps how many there are.
        return self._foreign.takes(
            (value.public_key, value.topic, subkey), max(len(raw), limits.MAX_DHT_PEER_BYTES), expiry
        )

    def _read_peer(self, subkey: str, value: object, expiry: float) -> PeerRecord:
        signed = wire.unpack(Signed, self._unseal(PEERS, subkey, value, expiry))
        match wire.parse(signed.open(public_key_of(subkey), "peer", "that peer's")):
            case (fields, signed_expiry) if signed_expiry == expiry:
                record = wire.convert(PeerRecord, fields)
                if record.contact.id == subkey:
                    return record
        raise Malformed("a peer's record is under another id or expiry than it was signed for")

    def _unseal(self, topic: str, subkey: str | None, value: object, expiry: float) -> bytes:
        sealed = wire.unpack(Value, _check(topic, value, expiry), format=FORMAT).sealed
        return self._membership.unseal(sealed, wire.pack((topic, subkey, expiry)))


def _check(topic: str, value: object, expiry: float) -> bytes:
    if (
        not isinstance(value, bytes)
        or len(value) > _LIMITS[topic]
        or not expiry <= clock.now() + limits.MAX_DHT_TTL
    ):
        raise Malformed("a DHT record is too large or lasts too long")
    return value


class _Room:
    """Lets records in until those that have not expired add up to a limit."""

    def __init__(self, limit: int) -> None:
        self._limit, self._used, self._swept_at = limit, 0, 0.0
        self._held: dict[object, tuple[int, float]] = {}

    def takes(self, name: object, size: int, expiry: float) -> bool:
        if self._used + size > self._limit and abs((now := clock.now()) - self._swept_at) > 1:
            self._held = {other: entry for other, entry in self._held.items() if entry[1] > now}
            self._used, self._swept_at = sum(size for size, _ in self._held.values()), now
        before, until = self._held.get(name, (0, expiry))
        if self._used + (more := max(size - before, 0)) > self._limit:
            return False
        self._held[name], self._used = (before + more, max(until, expiry)), self._used + more
        return True
