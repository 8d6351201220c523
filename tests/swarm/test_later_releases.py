"""What a node does with records that only a later release can read."""

from dataclasses import replace

import pytest

from pulse_p2p import NeedsUpgrade
from pulse_p2p.codec import segment
from pulse_p2p.records import manifest, wire
from pulse_p2p.records.keys import SigningKey
from pulse_p2p.swarm.messages import Announce
from pulse_p2p.versions import author
from tests.support.memory import CREDENTIALS, OWNER, TRAINER, started
from tests.support.weights import Run


@pytest.fixture
def run():
    return Run(rate=1e-4)


def later(swarm, key=TRAINER, *, envelope=1, grant=1, body=2):
    """The next version's announcement, with these format numbers."""
    last = swarm.peers["trainer"].author.last
    credentials = CREDENTIALS.granting(OWNER, replace(last.announcement.grant, format=grant))
    signed = key.sign("manifest", wire.pack(replace(last.manifest, format=body, version=last.version + 1)))
    return Announce(wire.pack((envelope, credentials, signed)))


@pytest.mark.parametrize("formats", [{}, {"envelope": 2}, {"grant": 2, "body": 1}])
def test_a_signed_record_of_a_later_format_says_upgrade_and_bans_nobody(run, formats):
    swarm = started(run, "a")
    peer = swarm.peers["a"]
    peer.core.received("trainer", later(swarm, **formats), swarm.now)
    with pytest.raises(NeedsUpgrade, match="upgrade pulse-p2p"):
        swarm.run(1)
    assert not peer.dropped and peer.version == 1


@pytest.mark.parametrize("formats", [{}, {"envelope": 2}])
def test_a_stranger_cannot_stop_a_node_with_a_later_format(run, formats):
    swarm = started(run, "a", "b")
    swarm.peers["a"].core.received("b", later(swarm, SigningKey(b"x" * 32), **formats), swarm.now)
    swarm.publish(run.step())
    swarm.settle()
    assert swarm.peers["a"].dropped == [("b", True)]


def test_a_replaced_key_cannot_stop_a_node_with_a_later_format(run):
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


def test_an_unknown_segment_mode_says_upgrade(run, monkeypatch):
    swarm, join = started(run, "a"), segment._join
    monkeypatch.setattr(segment, "_join", lambda _, new, body: join(max(segment.Mode) + 1, new, body))
    swarm.publish(run.step())
    with pytest.raises(NeedsUpgrade, match=r"mode .* upgrade pulse-p2p"):
        swarm.run(10)
    assert not swarm.peers["a"].dropped and swarm.peers["a"].version == 1


def test_a_signed_table_of_a_later_format_says_upgrade(run, monkeypatch):
    swarm = started(run, "a")
    with monkeypatch.context() as later_release:
        later_release.setattr(author, "Table", lambda _, *fields: manifest.Table(2, *fields))
        later_release.setattr(wire, "check_format", lambda *_: None)
        swarm.publish(run.step())
    with pytest.raises(NeedsUpgrade, match="Table has format 2"):
        swarm.run(10)
