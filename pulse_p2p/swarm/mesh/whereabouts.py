"""Where a node is on the internet, and which of another node's addresses it may dial.

A node behind a router does not know its public address, but its neighbours do: each says in its greeting
where the connection came from. Their majority gives the public host. The public UDP port is known from links
over UDP, or else from a probe (net/locator.py), or else guessed: most routers keep the port's number.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from ipaddress import IPv4Network, IPv6Network
from typing import TypeVar

from pulse_p2p.limits import MAX_LOCAL_ADDRESSES
from pulse_p2p.records import peers
from pulse_p2p.records.address import Contact, Endpoint
from pulse_p2p.swarm.messages import Card

T = TypeVar("T")


@dataclass(frozen=True)
class Route:
    """The connection to one neighbour."""

    theirs: Endpoint  # as this node sees it
    own: Endpoint  # as the neighbour says that it sees this node
    is_udp: bool
    is_dialled: bool = False  # by this node, over TCP


@dataclass
class Whereabouts:
    local: Contact  # this machine's own addresses
    networks: tuple[IPv4Network | IPv6Network, ...]  # that those are in
    port: int
    routes: dict[str, Route] = field(default_factory=dict)  # by neighbour
    host: str = ""  # the public one; it is kept while there are no neighbours
    # What the driver has found out about that host.
    probed_port: int | None = None
    open_port: int | None = None  # the TCP port at which it can be dialled, or 0 for none

    @property
    def is_behind_nat(self) -> bool:
        return bool(self.host) and all(self.host != endpoint.host for endpoint in self.local.endpoints)

    @property
    def has_punched(self) -> bool:
        return any(route.is_udp for route in self.routes.values())

    @property
    def reach(self) -> str:
        if self.open_port:
            return peers.OPEN
        if self.has_punched:
            return peers.PUNCHED
        return peers.UNKNOWN if self.open_port is None else peers.CLOSED

    def linked(self, peer: str, route: Route) -> None:
        self.routes[peer] = route
        self._vote()

    def unlinked(self, peer: str) -> None:
        if self.routes.pop(peer, None):
            self._vote()

    def witnesses(self) -> list[str]:
        """The neighbours that see this node at its public host."""
        return [peer for peer, route in self.routes.items() if route.own.host == self.host]

    def card(self) -> Card | None:
        """None until a neighbour has said where this node is."""
        if not self.host:
            return None
        routes = (self.routes[peer] for peer in self.witnesses())
        port = _commonest(route.own.port for route in routes if route.is_udp) or self.probed_port or self.port
        local = Contact(self.local.id, self.local.endpoints[:MAX_LOCAL_ADDRESSES])
        return Card(local, Endpoint(self.host, port), self.open_port or 0)

    def may_dial(self, public: Endpoint) -> bool:
        """A private host is dialled only in a swarm that is itself on a private network."""
        ip, own = public.ip, Endpoint(self.host, 0).ip if self.host else None
        if ip is None or own is None or not _is_ordinary(public):
            return False
        return (ip.version, ip.is_global) == (own.version, own.is_global)

    def nearby(self, card: Card) -> tuple[Endpoint, ...]:
        """The addresses on this node's own network of a peer that is behind the same router."""
        if card.udp.host != self.host:
            return ()
        endpoints = card.local.endpoints[:MAX_LOCAL_ADDRESSES]
        return tuple(each for each in endpoints if _is_ordinary(each) and self._is_near(each))

    def _is_near(self, endpoint: Endpoint) -> bool:
        return (ip := endpoint.ip) is not None and any(ip in network for network in self.networks)

    def _vote(self) -> None:
        """Neighbours on this node's own network cannot see its public address, and count only if alone."""
        routes = [route for route in self.routes.values() if _is_ordinary(route.own)]
        voters = [route for route in routes if not self._is_near(route.theirs)]
        if not voters and self.is_behind_nat:
            return
        host = _commonest(route.own.host for route in reversed(voters or routes))  # a tie goes to the newest
        if host and host != self.host:
            self.host, self.probed_port, self.open_port = host, None, None


def _commonest(values: Iterable[T]) -> T | None:
    return next((value for value, _ in Counter(values).most_common(1)), None)


def _is_ordinary(endpoint: Endpoint) -> bool:
    """Whether it is one machine's address. Link-local ones include the clouds' metadata services."""
    ip = endpoint.ip
    # An IPv6 address has many spellings, and each would get an allowance of dials of its own.
    if ip is None or str(ip) != endpoint.host or not endpoint.port or getattr(ip, "ipv4_mapped", None):
        return False
    return not (ip.is_loopback or ip.is_unspecified or ip.is_multicast or ip.is_link_local or ip.is_reserved)
