"""Names the kind of router that this machine is behind, from how a swarm's open peers see its UDP port."""

import asyncio
import secrets
from collections.abc import Sequence

from pulse_p2p.doctor.finding import OK, SKIP, WARN, Finding
from pulse_p2p.net import dialback, interfaces
from pulse_p2p.net.daemon import claim, run_daemon
from pulse_p2p.records.address import Endpoint
from pulse_p2p.records.keys import Membership
from pulse_p2p.records.peers import PeerRecord

_ASKED = 4
_PUNCHES = "This volunteer can punch holes to most others, and so trades patches with them directly."
_LEANS = (
    "This volunteer works, but trades patches only with peers that have an open port, and adds to their load."
)
_OPEN_A_PORT = "Add --upnp, or forward the node's port on the router, for TCP and UDP."


async def examine(membership: Membership, listen: Endpoint, dialable: Sequence[PeerRecord]) -> Finding:
    """With a daemon and a port of its own, so that a running node is not disturbed."""
    if listen.is_loopback:
        return Finding("nat", SKIP, "A node that listens on loopback passes through no router.")
    contacts = [record.contact for record in dialable if record.reach][:_ASKED]
    if not contacts:
        return Finding("nat", SKIP, "It takes an open peer to see the router.")
    own = claim(Endpoint(listen.host, 0))
    async with run_daemon(secrets.token_bytes(32), own, None) as daemon:
        seen = await asyncio.gather(*(dialback.probe(daemon, membership, contact) for contact in contacts))
    return verdict(interfaces.endpoints(own), seen)


def verdict(own: Sequence[Endpoint], seen: Sequence[Endpoint | None]) -> Finding:
    """`seen` has None for each peer that could not be reached over UDP."""
    if not any(seen):
        text = f"UDP is blocked, here or at each open peer that was asked. If it is here: {_LEANS}"
        return Finding("nat", WARN, text, "Allow UDP in the firewall.")
    outside = [endpoint for endpoint in seen if endpoint and endpoint not in own]
    if not outside:
        return Finding("nat", OK, "There is no NAT between this machine and the peers that were asked.")
    host, is_same = outside[0].host, len(set(outside)) == 1
    if is_same and (len(outside) > 1 or outside[0].port == own[0].port):
        kind = "a cone NAT, such as the usual port-restricted home router"
        return Finding("nat", OK, f"It is behind {kind}, at {host}. {_PUNCHES}")
    if is_same:
        kind = "a NAT that changes ports, probably a symmetric one (a second open peer would settle that)"
    else:
        kind = "a symmetric NAT, which uses another port for each peer"
    return Finding("nat", WARN, f"It is behind {kind}, at {host}. {_LEANS}", _OPEN_A_PORT)
