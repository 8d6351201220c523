"""Epochs, halts and void versions, in memory. Each test is named for what it stops."""

from dataclasses import replace

import pytest

from pulse_p2p.errors import Malformed, Untrusted
from pulse_p2p.records.budget import LEAST_MEMORY, Budget
from pulse_p2p.records.ledger import Ledger
from pulse_p2p.records.manifest import Grant
from pulse_p2p.swarm.progress import progress
from tests.support.memory import CREDENTIALS, OWNER, TRAINER, Swarm, started
from tests.support.weights import Run


@pytest.fixture
def run():
    return Run(rate=1e-4)


def reconnect(swarm, *pairs):
    """A change of epoch cuts a node's streams, and real nodes dial again."""
    for _ in range(4):
        for one, other in pairs:
            if other not in swarm.peers[one].core.neighbours:
                swarm.connect(one, other)
        swarm.run(1)


def test_two_manifests_for_a_version_halt_both_branches_until_a_new_epoch(run):
    swarm = started(run, "a", "b", "c")
    for name in "bc":
        swarm.isolate(name)
    twin = swarm.copy_trainer("twin", "b")
    swarm.publish(run.step()), swarm.publish(Run(seed=9).weights, by=twin)
    swarm.run(3)
    links = [("a", "b"), ("b", "c")]
    reconnect(swarm, *links)
    swarm.publish(run.step()), swarm.run(20)
    assert [swarm.peers[name].version for name in "abc"] == [2, 2, 1]
    for peer in swarm.peers.values():
        proof = peer.core.cache.ledger.conflict
        assert {each.version for each in proof} == {2} and proof[0].id != proof[1].id
        assert all(each.id.hex()[:16] in peer.said[-1] for each in proof)
        assert progress(peer.core).state == "halted"
        assert not any(dishonest for _, dishonest in peer.dropped)

    swarm.hand_over("heir")
    swarm.publish(run.step())
    reconnect(swarm, ("heir", "a"), *links)
    swarm.settle()
    assert not any(swarm.peers[name].core.cache.ledger.conflict for name in "abc")


def test_a_handover_costs_one_patch_and_the_old_key_counts_no_more(run):
    swarm = started(run, "a", "b")
    old = swarm.trainer
    swarm.isolate("b"), swarm.publish(run.step()), swarm.run(2)
    swarm.hand_over("heir")
    swarm.publish(run.step())
    reconnect(swarm, ("heir", "a"), ("a", "b"), ("a", "trainer"))
    swarm.settle()
    assert [swarm.peers[name].commits[1:] for name in "ab"] == [[(2, "patch"), (3, "patch")]] * 2
    for _ in range(3):
        written = old.author.write(old.author.capture(old.writer.origin.source), None, {})
        swarm.peers["a"].core.announced(written.info.announcement, swarm.now)
    ledger = swarm.peers["a"].core.cache.ledger
    assert (ledger.head, ledger.conflict, old.core.cache.ledger.epoch) == (3, None, 2)


@pytest.mark.parametrize("first", [None, 2], ids=["above the thief's numbers", "with them again"])
def test_a_thiefs_versions_are_void_once_the_key_is_replaced(run, first):
    swarm = started(run, "a", "b")
    swarm.isolate("trainer")
    thief, stolen = swarm.copy_trainer("thief", "a"), Run(seed=9, rate=1e-4)
    for _ in range(3):
        swarm.publish(stolen.step(), by=thief), swarm.run(2)
    assert swarm.peers["b"].version == 4
    swarm.hand_over("heir", first=first)
    swarm.publish(run.step()), swarm.connect("heir", "a"), swarm.run(0.5)
    assert swarm.peers["a"].version == 0  # it serves nothing rather than the thief's
    reconnect(swarm, ("heir", "a"), ("a", "b"), ("thief", "b"))
    swarm.settle()
    swarm.publish(run.step()), swarm.settle()
    assert not any(dishonest for peer in swarm.peers.values() for _, dishonest in peer.dropped)


def test_a_stolen_old_key_cannot_rewrite_the_history_that_a_joiner_fetches(run):
    swarm = Swarm()
    old = [swarm.publish(run.step()) and swarm.trainer.core.head for _ in range(2)]
    swarm.hand_over("heir"), swarm.publish(run.step())
    ledger = Ledger(CREDENTIALS.swarm)
    forged = [CREDENTIALS.announce(TRAINER, replace(each.manifest, step=7)) for each in old]
    offered = [swarm.trainer.core.head, *forged, old[0], old[1], forged[0], old[0]]
    assert [ledger.add(each) for each in offered] == [True, False, False, False, True, False, True]
    assert not ledger.conflict


def test_a_trainer_cannot_grant_itself_an_epoch_or_sign_below_its_grant(run):
    manifest = replace(Swarm().publish(run.weights), epoch=2)
    grant = Grant(1, CREDENTIALS.swarm, 2, TRAINER.public)
    assert CREDENTIALS.granting(OWNER, grant).announce(TRAINER, manifest).order == (2, 1)
    for signer, granted in [(TRAINER, grant), (OWNER, replace(grant, first_version=5))]:
        with pytest.raises(Untrusted):
            CREDENTIALS.granting(signer, granted).announce(TRAINER, manifest)


def test_a_trainer_cannot_fill_a_volunteers_memory_with_a_patch(run):
    swarm = started(run, "a")
    (peer := swarm.peers["a"]).core.cache.plan = lambda model: Budget(model, LEAST_MEMORY)
    manifest = swarm.publish(Run(tensors=1, size=14 * 10**6).weights)
    assert manifest.patch.size > LEAST_MEMORY // 4
    swarm.settle(within=300)
    assert peer.commits[-1] == (2, "full") and 2 not in peer.core.cache.patches
    with pytest.raises(Malformed, match="larger than its weights"):
        replace(manifest, model_bytes=1000)


def test_a_peer_that_supplies_nothing_follows_and_holds_nobody_up(run):
    swarm = started(run, "a", "b")
    (sparing := swarm.peers["a"]).core.is_supplying, before = False, swarm.peers["a"].core.traffic.sent
    swarm.add("c", "a", "b")
    for _ in range(3):
        manifest = swarm.publish(run.step())
        swarm.settle()
    assert sparing.core.traffic.sent - before < manifest.patch.size / 4  # a layout or a table


def test_files_that_change_with_every_version_do_not_pile_up(run, monkeypatch):
    monkeypatch.setattr("pulse_p2p.swarm.cache.MAX_OLD_BLOB_BYTES", 50_000)
    swarm = started(run, "a")
    for _ in range(30):
        swarm.publish(
            run.step(), files={"vocab.txt": swarm.peers["a"].core._picker._random.randbytes(10_000)}
        )
        swarm.settle()
    assert sum(map(len, swarm.peers["a"].core.cache.blobs.values())) <= 50_000


def test_a_link_slower_than_the_patches_says_so_rests_and_recovers():
    run = Run(tensors=16, size=100_000, rate=1e-3)
    swarm = started(run)
    slow = swarm.add("slow", "trainer")
    slow.limit(down=20_000)
    fetched = []
    for _ in range(30):
        swarm.publish(run.step()), swarm.run(5)
        fetched.append(slow.received)
    assert "and this node fetches 1" in slow.said[0] and "It rests" in slow.said[0]
    assert (slow.received, progress(slow.core).state) == (fetched[20], "resting")
    swarm.settle(within=400)


def test_a_node_that_has_slept_for_an_hour_catches_up(run):
    swarm = started(run, "a", "b")
    asleep = swarm.hosts.pop("b")
    for name in ("a", "trainer"):
        swarm.peers[name].core.disconnected("b", swarm.now)
    asleep.tamper = lambda peer, message: None
    for _ in range(3):
        swarm.publish(run.step()), swarm.run(1)
    swarm.now += 3600
    swarm._queue.clear()
    swarm.hosts["b"] = asleep
    for host in swarm.hosts.values():
        host.poll_at = float("inf")
    swarm.run(1)
    assert not asleep.core.neighbours
    asleep.tamper = None
    swarm.connect("a", "b"), swarm.settle(asleep)
    assert asleep.commits[-1] == (4, "patch")
