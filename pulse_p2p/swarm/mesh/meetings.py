"""Turns another node's card into dials, and keeps them few.

A card is only a member's word, so its address may be a bystander's. Each dial counts against the host that
it goes to until a peer answers from that very host. A host that has used its allowance is left alone.
"""

from collections import deque

from pulse_p2p.limits import MAX_MEETINGS, MAX_UNANSWERED_DIALS, UNANSWERED_SECONDS
from pulse_p2p.records.address import Endpoint
from pulse_p2p.swarm.commands import Meet
from pulse_p2p.swarm.mesh.whereabouts import Whereabouts
from pulse_p2p.swarm.messages import Card

MEETING_SECONDS = 10.0  # a head start for TCP, and then the daemon's 5 s for a dial


class Meetings:
    def __init__(self) -> None:
        self.pending: dict[str, float] = {}  # when each peer is given up on
        self._unanswered: deque[tuple[float, str, str]] = deque()  # when, to which host, and for which peer

    def arrange(self, here: Whereabouts, own: Card, other: Card, now: float) -> Meet | None:
        """`own` is the card that the other side has, so that both come to the same plan."""
        peer, nearby = other.local.id, here.nearby(other)
        if peer in self.pending or len(self.pending) >= MAX_MEETINGS or not here.may_dial(other.udp):
            return None
        public = (Endpoint(other.udp.host, other.tcp_port),) if other.tcp_port else ()
        tcp = tuple(endpoint for endpoint in nearby or public if self._has_allowance(endpoint))
        udp = other.udp if self._has_allowance(other.udp) else None
        if not tcp and not udp:
            return None
        self._unanswered += [(now, host, peer) for host in {each.host for each in (*tcp, udp) if each}]
        self.pending[peer] = now + MEETING_SECONDS
        is_even = bool(nearby) or bool(own.tcp_port) == bool(other.tcp_port)
        opens = own.local.id < peer if is_even else bool(other.tcp_port)
        return Meet(peer, tcp, udp, bool(own.tcp_port), opens)

    def met(self, peer: str, host: str | None) -> None:
        if self.pending.pop(peer, None) is not None:
            self._unanswered = deque(dial for dial in self._unanswered if dial[1:] != (host, peer))

    def expire(self, now: float) -> None:
        self.pending = {peer: until for peer, until in self.pending.items() if until > now}
        while self._unanswered and self._unanswered[0][0] < now - UNANSWERED_SECONDS:
            self._unanswered.popleft()

    def _has_allowance(self, endpoint: Endpoint) -> bool:
        return sum(host == endpoint.host for _, host, _ in self._unanswered) < MAX_UNANSWERED_DIALS
