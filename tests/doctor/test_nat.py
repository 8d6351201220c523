"""Which kind of router the doctor names. `scripts/stress.sh routers` asks it behind real ones."""

import sys

import pytest

from pulse_p2p import Follower, InputError
from pulse_p2p.doctor import nat
from pulse_p2p.nodes.options import NodeOptions
from pulse_p2p.records.address import Endpoint
from pulse_p2p.records.invite import Invite

OWN, HOME = Endpoint("192.168.1.2", 4000), "203.0.113.7"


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


def test_upnp_on_loopback_is_refused_before_anything_is_sent(tmp_path):
    invite = Invite(bytes(32), bytes(16), ()).encode()
    with pytest.raises(InputError, match="Drop --upnp"):
        Follower(invite, tmp_path, "127.0.0.1:0", upnp=True)


def test_upnp_without_its_extra_is_refused_with_the_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "miniupnpc", None)
    with pytest.raises(InputError, match=r'pip install "\.\[upnp\]"'):
        NodeOptions(upnp=True)  # which opens nothing
