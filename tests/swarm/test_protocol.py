"""The swarm protocol in memory. `Peer` checks every commit against what the trainer published."""

from dataclasses import replace
from random import Random

import pytest
import torch

from pulse_p2p import limits
from pulse_p2p.records import wire
from pulse_p2p.records.keys import SigningKey
from pulse_p2p.swarm import bitset
from pulse_p2p.swarm.messages import Ack, Announce, Have, Item, Kind, Offer, Piece, Request, Status
from tests.support import liars
from tests.support.memory import CREDENTIALS, TRAINER, Swarm, started
from tests.support.weights import Run


@pytest.fixture
def run():
    return Run(tensors=16, size=60_000, rate=3e-5)  # patches of about eight chunks


def flip(data):
    return data[:-1] + bytes([data[-1] ^ 1])


def test_a_patch_travels_down_a_chain(run):
    swarm = Swarm()
    swarm.publish(run.weights)
    *_, last = swarm.add("a", "trainer"), swarm.add("b", "a"), swarm.add("c", "b")
    swarm.settle()
    for _ in range(3):
        swarm.publish(run.step())
        swarm.settle()
    assert last.commits == [(1, "full"), (2, "patch"), (3, "patch"), (4, "patch")]
    assert last.core.traffic.from_trainer == 0


def test_nobody_receives_a_chunk_twice_and_the_trainer_sends_little_more_than_one_patch():
    run = Run(tensors=8, size=400_000, rate=1e-4)
    swarm = started(run, *"abcdef")
    for peer in swarm.peers.values():
        peer.limit(up=250_000)
    swarm.run(2)
    sent, got = swarm.trainer.core.traffic.sent, swarm.peers["a"].received
    patch = swarm.publish(run.step()).patch
    swarm.settle()
    assert swarm.peers["a"].received - got == patch.size
    assert swarm.trainer.core.traffic.sent - sent < 2 * patch.size  # six, if they did not share


def test_joiners_share_blocks_before_any_of_them_is_whole(run):
    swarm = Swarm()
    size = swarm.publish(run.weights).model_bytes
    swarm.trainer.limit(up=100_000)
    for name in "abcd":
        swarm.add(name, *swarm.peers)
    swarm.settle(within=120)
    assert swarm.trainer.core.traffic.sent < 0.7 * size * 3  # four packed copies, if they did not


def test_a_join_that_spans_many_versions_fetches_each_block_once():
    run = Run(tensors=16, size=60_000, rate=1e-6)
    swarm = Swarm()
    size = swarm.publish(run.weights).model_bytes
    swarm.trainer.limit(up=100_000)
    joiner, patches = swarm.add("a", "trainer"), 0
    while not joiner.version:
        patches += swarm.publish(run.step()).patch.size
        swarm.run(0.7)
        assert len(swarm.published) < 100
    assert joiner.commits[0][0] > 10
    assert joiner.received < 0.7 * size + 1.2 * patches


def test_a_peer_joins_while_the_trainer_is_away(run):
    swarm = started(run, "a", "b")
    swarm.publish(run.step())
    swarm.settle()
    swarm.isolate("trainer")
    joiner = swarm.add("c", "a", "b")
    swarm.settle()
    assert joiner.commits == [(2, "full")]


def test_a_version_that_nobody_can_supply_costs_nobody_the_one_before(run):
    swarm = started(run, "a")
    swarm.trainer.tamper = lambda to, message: message if isinstance(message, Announce) else None
    swarm.publish(run.step())
    swarm.run(1)
    swarm.isolate("trainer")
    joiner = swarm.add("b", "a")
    swarm.run(60)
    assert joiner.core.head.version == 2
    assert joiner.commits == [(1, "full")]
    assert swarm.peers["a"].core.planner.status == Status(1, True)

    swarm.trainer.tamper = lambda to, message: message
    swarm.connect("trainer", "b")
    swarm.settle()
    assert joiner.commits[-1] == swarm.peers["a"].commits[-1] == (2, "patch")


def test_a_joiner_settles_for_an_older_version_when_its_only_supplier_leaves(run):
    swarm = started(run, "a")
    swarm.isolate("a")
    swarm.publish(run.step())
    swarm.trainer.limit(up=100_000)
    joiner = swarm.add("b", "trainer")
    swarm.run(4)
    swarm.isolate("trainer")
    assert 0 < len(joiner.replica.versions) < 16
    swarm.connect("a", "b")
    swarm.run(60)
    assert joiner.version == 1


def test_a_corrupt_chunk_is_refused_and_not_passed_on(run):
    swarm = started(run, "liar", "victim", "behind")
    for pair in (("trainer", "victim"), ("trainer", "behind"), ("liar", "behind")):
        swarm.cut(*pair)
    liar, victim = swarm.peers["liar"], swarm.peers["victim"]
    liar.tamper = lambda to, m: replace(m, data=flip(m.data)) if isinstance(m, Piece) else m
    swarm.publish(run.step())
    swarm.run(2)
    assert victim.dropped == [("liar", True)]
    assert victim.core.cache.patches[2].have == 0

    swarm.connect("trainer", "victim")
    swarm.settle()
    assert victim.commits[-1] == (2, "patch")
    assert not swarm.peers["behind"].dropped


def test_a_corrupt_block_is_refused(run):
    swarm = started(run, "liar")
    liars.corrupt(swarm, swarm.peers["liar"])
    victim = swarm.add("victim", "liar")
    swarm.run(2)
    assert (victim.dropped, victim.version) == ([("liar", True)], 0)
    swarm.connect("trainer", "victim")
    swarm.settle()


def test_chunks_that_a_peer_claims_and_withholds_come_from_another(run):
    swarm = started(run, "mute", "victim")
    swarm.cut("trainer", "victim")
    swarm.peers["mute"].tamper = lambda to, m: None if isinstance(m, Piece) else m
    swarm.publish(run.step())
    swarm.run(1)
    swarm.connect("trainer", "victim")
    assert swarm.settle() < swarm.tuning.patience
    assert swarm.peers["victim"].commits[-1] == (2, "patch")


def chain(run, *names):
    swarm = Swarm()
    swarm.publish(run.weights)
    for before, name in zip(("trainer", *names), names, strict=False):
        swarm.add(name, before)
    swarm.settle()
    return swarm


def test_a_chunk_that_is_about_to_come_is_offered_already():
    run = Run(tensors=2, size=5000)
    swarm = chain(run, *"abcdef")
    for peer in swarm.peers.values():
        peer.limit(latency=0.05)
    swarm.publish(run.step())
    assert swarm.settle() < 0.1 * (3 + 1) * 3 + 0.1  # and not an offer, a request and a piece at each hop


@pytest.mark.parametrize("refuses", [False, True])
def test_a_false_claim_goes_one_hop_and_is_believed_once(run, refuses):
    swarm = chain(run, "liar", "a", "b", "c")
    liar, b = swarm.peers["liar"], swarm.peers["b"].core
    swarm.cut("liar", "a")
    swarm.publish(run.step())
    swarm.settle(liar)
    if refuses:
        liar.lose(2)
    else:
        liar.tamper = lambda to, m: None if isinstance(m, Piece) else m
    asked = {name: [] for name in "bc"}
    for name, times in asked.items():
        swarm.peers[name].tamper = lambda to, m, t=times: (
            (isinstance(m, Request) and t.append(swarm.now)) or m
        )
    swarm.connect("liar", "a")
    start = swarm.now
    swarm.run(2)
    assert asked["b"] and max(asked["b"]) < start + 0.5 and not asked["c"]
    assert not b.neighbours["a"].downloads.open and not b.neighbours["a"].downloads.is_shunned(swarm.now)
    swarm.connect("trainer", "a")
    swarm.settle()
    assert swarm.peers["c"].commits[-1] == (2, "patch")


def test_chunks_that_are_never_offered_are_asked_for_before_any_block(run):
    swarm = started(run, "a")
    swarm.trainer.tamper = lambda to, m: None if isinstance(m, Have | Offer) else m
    swarm.publish(run.step())
    assert swarm.settle() < swarm.tuning.patience
    assert swarm.peers["a"].commits[-1] == (2, "patch")


@pytest.mark.parametrize("lost", [0, 3])  # the first also holds the table
def test_a_chunk_that_nobody_has_costs_only_its_blocks(run, lost):
    swarm = started(run, "a")
    before = swarm.peers["a"].received
    swarm.trainer.lose(2, [lost])
    manifest = swarm.publish(run.step())
    assert swarm.settle() > swarm.tuning.patience
    assert swarm.peers["a"].commits[-1] == (2, "repair")
    assert swarm.peers["a"].received - before < manifest.model_bytes / 4
    swarm.publish(run.step())
    swarm.settle()
    assert swarm.peers["a"].commits[-1] == (3, "patch")


def test_a_patch_that_nobody_has_is_made_up_for_with_a_resync(run):
    swarm = started(run, "a", "b")
    swarm.trainer.lose(2)
    swarm.publish(run.step())
    swarm.publish(run.step())
    swarm.settle()
    assert swarm.peers["a"].commits == swarm.peers["b"].commits == [(1, "full"), (3, "full")]


def test_a_peer_that_was_away_catches_up_with_patches(run):
    swarm = started(run, "a", "b")
    swarm.isolate("b")
    for _ in range(5):
        swarm.publish(run.step())
    swarm.settle(swarm.peers["a"])
    swarm.connect("a", "b")
    swarm.settle()
    assert swarm.peers["b"].commits[1:] == [(version, "patch") for version in range(2, 7)]


@pytest.mark.parametrize(("steps", "rate"), [(limits.HISTORY + 5, 1e-5), (4, 1.0)])
def test_a_peer_too_far_behind_resyncs_without_waiting(steps, rate):
    run = Run(tensors=2, size=5000, rate=rate)
    swarm = started(run, "a")
    swarm.isolate("a")
    for _ in range(steps):
        swarm.publish(run.step())
        swarm.run(0.01)
    swarm.connect("a", "trainer")
    assert swarm.settle() < swarm.tuning.patience
    assert swarm.peers["a"].commits[-1] == (steps + 1, "full")


def test_what_a_node_keeps_does_not_grow_with_the_run():
    run = Run(tensors=2, size=5000)
    swarm = started(run, "a", patch_cache=5000)
    for _ in range(limits.HISTORY + 20):
        swarm.publish(run.step())
        swarm.settle()
    for peer in swarm.peers.values():
        cache = peer.core.cache
        assert 0 < sum(patch.info.size for patch in cache.patches.values()) <= 5000
        assert len(cache.blobs) < len(cache.patches) + 5
        assert cache.ledger.get(5) is None


def test_a_changed_layout_costs_only_the_new_tensors(run):
    swarm = started(run, "a")
    before = swarm.peers["a"].received
    weights = run.weights
    del weights["layers.0.weight"]
    weights["layers.1.weight"] = weights["layers.1.weight"].view(200, 300)
    weights["added"] = torch.arange(1000)
    swarm.publish(weights)
    swarm.settle()
    assert swarm.peers["a"].received - before < weights["layers.1.weight"].nbytes + weights["added"].nbytes


def test_a_bit_that_flips_in_the_replica_costs_one_block(run):
    swarm = started(run, "a")
    peer, before = swarm.peers["a"], swarm.peers["a"].received
    spec = peer.replica.layout.tensors[3]
    peer.replica.tensor(spec)[5] ^= 1
    patch = swarm.publish(run.step()).patch
    swarm.settle()
    assert peer.commits[-1] == (2, "repair")
    assert peer.received - before < patch.size + spec.nbytes


@pytest.mark.parametrize("found_by", ["a joiner's request", "a full copy"])
def test_a_flipped_bit_is_never_handed_out_while_no_patch_comes(run, found_by):
    swarm = started(run, "a")
    peer, before = swarm.peers["a"], swarm.peers["a"].received
    peer.replica.tensor(spec := peer.replica.layout.tensors[3])[5] ^= 1
    if found_by == "a full copy":
        with pytest.raises(TimeoutError), peer.writer.frozen(0):
            pass
    else:
        swarm.add("joiner", "a")
    swarm.run(5), swarm.settle()
    with peer.writer.frozen(0) as info:
        peer.check(info)
    assert 0 < peer.received - before < spec.nbytes
    assert not any(each.dropped for each in swarm.peers.values())


def test_without_pushes_a_version_waits_for_the_dht(run):
    swarm = Swarm(push=False)
    swarm.publish(run.weights)
    peer = swarm.add("a", "trainer")
    swarm.run(20)
    assert peer.core.head is None
    for _ in range(2):
        peer.core.announced(swarm.trainer.core.head, swarm.now)
        swarm.settle()
        swarm.publish(run.step())
        swarm.publish(run.step())
        swarm.run(20)
    assert peer.commits == [(1, "full"), (2, "patch"), (3, "patch")]


def forged(swarm):
    manifest = replace(swarm.trainer.core.head.manifest, version=2)
    genuine = CREDENTIALS.announce(TRAINER, manifest).raw
    return [Announce(genuine[:-64] + SigningKey(b"x" * 32).sign("manifest", wire.pack(manifest)).signature)]


@pytest.mark.parametrize(
    "offence",
    [
        forged,
        lambda swarm: [Announce(b"junk")],
        lambda swarm: [Piece(999, True, b"unasked")],
        lambda swarm: [Ack((1,) * 1000)],
        lambda swarm: [Request(n, Item(Kind.MANIFEST, 1)) for n in range(limits.MAX_REQUESTS + 1)],
        lambda swarm: [Offer.of(2, 1)] * (limits.MAX_REQUESTS + 1),
    ],
)
def test_a_peer_that_breaks_the_rules_is_dropped(run, offence):
    swarm = started(run, "a", "rogue")
    for message in offence(swarm):
        swarm.peers["a"].core.received("rogue", message, swarm.now)
    swarm.run(1)
    assert swarm.peers["a"].dropped == [("rogue", True)]
    assert swarm.peers["a"].core.head.version == 1


def test_a_reply_longer_than_its_chunk_is_cut_off(run):
    swarm = started(run, "a")
    swarm.trainer.tamper = lambda to, m: (
        replace(m, last=False, data=m.data * 2) if isinstance(m, Piece) else m
    )
    swarm.publish(run.step())
    swarm.run(1)
    assert swarm.peers["a"].dropped == [("trainer", True)]


def test_idle_neighbours_stay_and_silent_ones_go(run):
    swarm = started(run, "a", "b")
    swarm.peers["b"].tamper = lambda to, message: None
    swarm.run(3 * swarm.tuning.stall)
    assert list(swarm.peers["a"].core.neighbours) == ["trainer"]


def test_the_rarest_candidate_is_picked():
    offers = [0b1111, 0b1011, 0b0011, 0b1001]
    assert {bitset.rarest(0b1111, offers, Random(seed)) for seed in range(20)} == {2}
    assert {bitset.rarest(0b1011, offers, Random(seed)) for seed in range(20)} == {1, 3}
