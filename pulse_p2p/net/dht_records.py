"""A swarm's two DHT keys, and the check that every node makes before it stores or believes a record.

hivemind lets anyone replace a value by sending a later expiry. So values are sealed with the invite's secret,
together with their key, subkey and expiry. Members can still replay or withhold, so the DHT is only a hint.
"""

import time
from collections.abc import Callable
from typing import Any

from pulse_p2p.errors import Malformed, PeerError
from pulse_p2p.limits import MAX_DHT_PEER_BYTES, MAX_DHT_TTL, MAX_DHT_VALUE_BYTES, MAX_KNOWN_PEERS
from pulse_p2p.records import peers, wire
from pulse_p2p.records.keys import Membership
from pulse_p2p.records.manifest import Announcement
from pulse_p2p.records.peers import PeerRecord

HEAD = "head"  # the newest announcement
PEERS = "peers"  # a record under each peer's id


class Records:
    def __init__(self, membership: Membership, key_id: Callable[[bytes], bytes]) -> None:
        self._membership = membership
        self._topics = {key_id(membership.dht_key(topic)): topic for topic in (HEAD, PEERS)}
        self._expiries: dict[str, float] = {}  # of the peers that have been let in

    def seal(self, topic: str, subkey: str | None, payload: bytes, expiry: float) -> bytes:
        return self._membership.seal(payload, wire.pack((topic, subkey, expiry)))

    def head(self, value: object, expiry: float) -> Announcement:
        return Announcement.verify(
            self._unseal(HEAD, None, value, expiry, MAX_DHT_VALUE_BYTES), self._membership.swarm
        )

    def peer(self, subkey: object, value: object, expiry: float) -> PeerRecord:
        payload = self._unseal(PEERS, wire.convert(str, subkey), value, expiry, MAX_DHT_PEER_BYTES)
        record = wire.unpack(PeerRecord, payload, format=peers.FORMAT)
        if record.contact.id != subkey:
            raise Malformed("a peer's record is under another peer's id")
        return record

    def validate(self, record: Any) -> bool:
        """Takes hivemind's `DHTRecord`, whose subkey and value are msgpack."""
        topic, expiry = self._topics.get(record.key), record.expiration_time
        try:
            subkey, value = wire.parse(record.subkey), wire.parse(record.value)
            if topic == HEAD and subkey is None:
                self.head(value, expiry)
                return True
            return topic == PEERS and self._has_room(self.peer(subkey, value, expiry).contact.id, expiry)
        except PeerError:
            return False

    def _unseal(self, topic: str, subkey: str | None, value: object, expiry: float, limit: int) -> bytes:
        if not isinstance(value, bytes) or len(value) > limit or not expiry <= time.time() + MAX_DHT_TTL:
            raise Malformed("a DHT record is too large or lasts too long")
        return self._membership.unseal(value, wire.pack((topic, subkey, expiry)))

    def _has_room(self, peer: str, expiry: float) -> bool:
        if peer not in self._expiries and len(self._expiries) >= MAX_KNOWN_PEERS:
            now = time.time()
            self._expiries = {other: until for other, until in self._expiries.items() if until > now}
            if len(self._expiries) >= MAX_KNOWN_PEERS:
                return False
        self._expiries[peer] = max(expiry, self._expiries.get(peer, 0.0))
        return True
