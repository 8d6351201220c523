"""Only the trainer's signed word that it speaks a later protocol stops a node."""

from dataclasses import replace

import pytest

from pulse_p2p import NeedsUpgrade
from pulse_p2p.records import wire
from pulse_p2p.records.keys import SigningKey
from pulse_p2p.records.manifest import MANIFEST_FORMAT
from pulse_p2p.swarm.messages import Announce
from tests.support.memory import CREDENTIALS, OWNER, TRAINER, started
from tests.support.weights import Run


@pytest.fixture
def run():
    return Run(rate=1e-4)


def later(swarm, key=TRAINER, *, envelope=1, grant=1, body=MANIFEST_FORMAT, protocol=wire.PROTOCOL + 1):
    """The next version's announcement, with these numbers."""
    last = swarm.peers["trainer"].author.last
    credentials = CREDENTIALS.granting(OWNER, replace(last.announcement.grant, format=grant))
    manifest = replace(last.manifest, format=body, protocol=protocol, version=last.version + 1)
    return Announce(wire.pack((envelope, credentials, key.sign("manifest", wire.pack(manifest)))))


@pytest.mark.parametrize(
    "formats",
    [{}, {"envelope": 2}, {"grant": 2, "protocol": 1}, {"body": MANIFEST_FORMAT + 1, "protocol": 1}],
)
def test_a_signed_later_protocol_or_format_says_upgrade_and_bans_nobody(run, formats):
    swarm = started(run, "a")
    peer = swarm.peers["a"]
    peer.core.received("trainer", later(swarm, **formats), swarm.now)
    with pytest.raises(NeedsUpgrade, match="upgrade pulse-p2p"):
        swarm.run(1)
    assert not peer.dropped and peer.version == 1


@pytest.mark.parametrize("formats", [{}, {"envelope": 2}])
def test_a_stranger_cannot_stop_a_node_with_a_later_protocol(run, formats):
    swarm = started(run, "a", "b")
    swarm.peers["a"].core.received("b", later(swarm, SigningKey(b"x" * 32), **formats), swarm.now)
    swarm.publish(run.step())
    swarm.settle()
    assert swarm.peers["a"].dropped == [("b", True)]


def test_a_replaced_key_cannot_stop_a_node_with_a_later_protocol(run):
    swarm = started(run, "a")
    swarm.hand_over("heir", "a")
    swarm.publish(run.step())
    for _ in range(3):
        swarm.connect("heir", "a")
        swarm.run(1)
    swarm.peers["a"].core.received("heir", later(swarm), swarm.now)
    swarm.publish(run.step())
    swarm.settle()
    assert swarm.peers["a"].version == 3


def test_a_version_that_was_signed_under_an_earlier_protocol_is_followed(run, monkeypatch):
    swarm = started(run, "a")
    assert swarm.peers["a"].core.head.manifest.protocol == wire.PROTOCOL
    monkeypatch.setattr(wire, "PROTOCOL", wire.PROTOCOL + 1)
    joiner = swarm.add("b", "a")
    swarm.settle()
    assert joiner.version == 1
