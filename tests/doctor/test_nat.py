"""Which kind of router the doctor names. `scripts/stress.sh routers` asks it behind real ones."""

import asyncio
import sys
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest

from pulse_p2p import Follower, InputError
from pulse_p2p.doctor import connection, nat
from pulse_p2p.nodes.options import NodeOptions
from pulse_p2p.records.address import Endpoint
from pulse_p2p.records.invite import Invite

OWN, HOME = Endpoint("192.168.1.2", 4000), "203.0.113.7"
PUBLIC = "11.0.0.1"  # Python counts the addresses for examples as private


@pytest.mark.parametrize(
    ("seen", "verdict", "words"),
    [
        ([OWN, OWN], "ok", "no NAT"),
        ([Endpoint(HOME, 4000)], "ok", "cone NAT"),
        ([Endpoint(HOME, 5000), None, Endpoint(HOME, 5000)], "ok", "cone NAT"),
        ([Endpoint(HOME, 5000)], "warn", "probably a symmetric one"),
        ([Endpoint(HOME, 5000), Endpoint(HOME, 5001)], "warn", "a symmetric NAT"),
        ([None, None], "warn", "UDP is blocked"),
    ],
)
def test_it_follows_from_what_open_peers_see(seen, verdict, words):
    finding = nat.verdict([OWN], seen)
    assert finding.verdict == verdict and words in finding.text


class Router:
    """Stands in for miniupnpc's `UPnP`, so nothing is sent."""

    lanaddr = OWN.host

    def __init__(self, address, refusal=None, taken=()):
        self.address, self.refusal, self.taken, self.leases = address, refusal, taken, {}

    def discover(self):
        return 1

    def selectigd(self):
        return "http://192.168.1.1/control"

    def externalipaddress(self):
        return self.address

    def addportmapping(self, port, protocol, host, inside, words, remote, lease):
        if (lease and self.refusal) or port in self.taken:
            raise Exception("ConflictInMappingEntry" if port in self.taken else self.refusal)
        self.leases[port, protocol] = lease

    def deleteportmapping(self, port, protocol):
        del self.leases[port, protocol]


def asked(router, monkeypatch):
    """The doctor's finding, the address that a node would announce, and the leases while it runs."""

    async def ask():
        async with AsyncExitStack() as stack:
            return *await connection._upnp(OWN, stack), dict(router.leases)

    monkeypatch.setitem(sys.modules, "miniupnpc", SimpleNamespace(UPnP=lambda **_: router))
    return asyncio.run(ask())


@pytest.mark.parametrize("address", ["100.64.3.9", "192.168.0.7", "10.1.2.3", "0.0.0.0", ""])
def test_upnp_behind_a_carriers_nat_opens_and_announces_nothing(monkeypatch, address):
    finding, public, leases = asked(Router(address), monkeypatch)
    assert (finding.verdict, public, leases) == ("warn", None, {}) and "carrier's NAT" in finding.text


@pytest.mark.parametrize(
    ("refusal", "leases"),
    [(None, [1200] * 2), ("OnlyPermanentLeasesSupported", [0] * 2), ("Action Failed", [])],
)
def test_upnp_asks_for_a_permanent_lease_only_if_the_router_has_no_other(monkeypatch, refusal, leases):
    finding, public, held = asked(router := Router(PUBLIC, refusal), monkeypatch)
    assert (list(held.values()), router.leases) == (leases, {})
    assert (finding.verdict, public) == (("ok", Endpoint(PUBLIC, OWN.port)) if leases else ("warn", None))


def test_upnp_takes_the_same_other_port_at_each_start(monkeypatch):
    first, second = (asked(Router(PUBLIC, taken=[OWN.port]), monkeypatch)[1] for _ in range(2))
    assert first == second and first.port != OWN.port


def test_upnp_on_loopback_is_refused_before_anything_is_sent(tmp_path):
    invite = Invite(bytes(32), bytes(16), ()).encode()
    with pytest.raises(InputError, match="Drop --upnp"):
        Follower(invite, tmp_path, "127.0.0.1:0", upnp=True)


def test_upnp_without_its_extra_is_refused_with_the_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "miniupnpc", None)
    with pytest.raises(InputError, match=r'pip install "\.\[upnp\]"'):
        NodeOptions(upnp=True)  # which opens nothing
