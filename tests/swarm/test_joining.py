"""Catching up cheaply, starting from a checkpoint, and seeds: the protocol in memory, with real weights."""

from dataclasses import replace

import pytest

from pulse_p2p.swarm.messages import Piece
from tests.support.memory import Swarm, started
from tests.support.weights import Run, clone


@pytest.fixture
def run():
    return Run(tensors=16, size=60_000, rate=3e-6)


def after(steps, run, *names):
    swarm = started(run, *names)
    for _ in range(steps):
        swarm.publish(run.step())
        swarm.settle()
    return swarm, swarm.trainer.core.head.manifest.model_bytes


def test_blocks_are_fetched_where_few_of_them_change_a_lot():
    """The patches are far smaller than the model, and still larger than the blocks that differ."""
    run = Run(tensors=20, size=60_000, rate=1.0)
    frozen = run.weights
    swarm = started(run, "a")
    swarm.isolate("a")
    peer = swarm.peers["a"]
    for _ in range(8):
        swarm.publish(frozen | {"layers.0.weight": run.step()["layers.0.weight"]})
    before = peer.received
    swarm.connect("a", "trainer")
    peer.limit(down=500_000)
    swarm.settle()
    assert peer.commits[-1] == (9, "repair")
    assert peer.received - before < 3 * frozen["layers.0.weight"].nbytes


def test_a_joiner_skips_the_chunks_of_blocks_that_it_has_not_asked_for():
    run = Run(tensors=64, size=60_000, rate=1e-4)
    swarm = started(run)
    joiner = swarm.add("a", "trainer")
    joiner.limit(down=1_000_000)
    swarm.run(0.5)
    manifest = swarm.publish(run.step())
    swarm.run(2)
    patch = joiner.core.cache.patches[2]
    assert joiner.core.planner.current == 2
    assert 0 < patch.have.bit_count() < manifest.patch.count / 2
    swarm.settle()


def test_the_first_checkpoint_makes_a_join_a_shortcut(run):
    swarm, model = after(30, run, "a")
    joiner = swarm.add("b", "a", "trainer", start_from=swarm.published[1])
    swarm.settle()
    assert joiner.commits == [(31, "patch")]
    assert joiner.received < model / 10
    assert joiner.said == ["The checkpoint to start from is version 1."]


def test_whoever_started_from_it_supplies_shortcuts_without_the_trainer(run):
    swarm, model = after(10, run)
    swarm.add("a", "trainer", start_from=swarm.published[1])
    swarm.settle()
    swarm.isolate("trainer")
    joiner = swarm.add("b", "a", start_from=swarm.published[1])
    swarm.settle()
    assert joiner.received < model / 10


def test_shortcuts_roll_forward_while_versions_keep_coming(run):
    swarm, model = after(10, run)
    joiner = swarm.add("a", "trainer", start_from=swarm.published[1])
    joiner.limit(down=60_000)
    while not joiner.version:
        swarm.publish(run.step())
        swarm.run(1)
        assert len(swarm.published) < 50
    assert joiner.commits[0][0] > 11
    assert joiner.received < model / 5


def test_without_a_supplier_of_shortcuts_a_joiner_says_so_and_fetches_blocks(run):
    swarm, _ = after(3, run, "a")
    joiner = swarm.add("b", "a", start_from=swarm.published[1])
    swarm.settle()
    assert joiner.commits == [(4, "full")]
    assert "fetching whole blocks" in joiner.said[-1]


def test_an_fp32_checkpoint_is_cast_as_the_trainer_cast_it(run):
    master = clone(run.master)
    swarm, model = after(3, run)
    joiner = swarm.add("a", "trainer", start_from=master)
    swarm.settle()
    assert joiner.received < model / 10


def test_a_recent_checkpoint_needs_only_the_patches_since(run):
    swarm, model = after(30, run, "a")
    joiner = swarm.add("b", "a", start_from=swarm.published[27])
    swarm.settle()
    assert joiner.commits == [(version, "patch") for version in range(27, 32)]
    assert joiner.received < model / 10
    assert joiner.said == ["The checkpoint to start from is version 27."]


@pytest.mark.parametrize("complete", [True, False])
def test_a_checkpoint_of_no_version_is_named_and_its_matching_blocks_are_kept(run, complete):
    swarm, model = after(5, run)
    given = swarm.published[6] | {"layers.3.weight": Run(seed=9, size=60_000).weights["layers.3.weight"]}
    if not complete:
        del given["layers.3.weight"]
    joiner = swarm.add("a", "trainer", start_from=given)
    swarm.settle()
    assert joiner.commits == [(6, "repair")]
    assert joiner.received < model / 10
    assert "matches no version" in joiner.said[0]
    assert "15 of its 16 blocks" in joiner.said[0]


def spoil_blocks(to, message):
    large = isinstance(message, Piece) and message.last and len(message.data) > 1500
    return replace(message, data=message.data[:-1] + bytes([message.data[-1] ^ 0x55])) if large else message


def test_a_wrong_shortcut_is_refused(run):
    swarm, _ = after(30, run)
    liar = swarm.add("liar", "trainer", start_from=swarm.published[1])
    swarm.settle()
    victim = swarm.add("victim", "liar", start_from=swarm.published[1])
    swarm.run(5, lambda: victim.core.planner.info)
    liar.tamper = spoil_blocks
    swarm.run(2)
    assert (set(victim.dropped), victim.version) == ({("liar", True)}, 0)
    swarm.connect("victim", "trainer")
    swarm.settle()


def test_seeds_carry_a_join_and_patches_and_hold_no_weights(run):
    swarm = Swarm()
    swarm.publish(run.weights)
    seeds = swarm.add("near", "trainer", is_seed=True), swarm.add("far", "near", is_seed=True)
    peers = [swarm.add(name, "far") for name in "ab"]
    swarm.settle()
    for _ in range(3):
        swarm.publish(run.step())
        swarm.settle()
    assert [peer.commits for peer in peers] == [[(1, "full"), (2, "patch"), (3, "patch"), (4, "patch")]] * 2
    assert not any(seed.replica.versions for seed in seeds)


def test_a_seed_passes_shortcuts_through(run):
    swarm, model = after(10, run)
    swarm.add("seed", "trainer", is_seed=True)
    joiner = swarm.add("a", "seed", start_from=swarm.published[1])
    swarm.settle()
    assert joiner.received < model / 10


def test_a_seed_passes_on_blocks_from_followers_when_the_trainer_is_away(run):
    swarm, _ = after(2, run, "a")
    swarm.isolate("trainer")
    swarm.add("seed", "a", is_seed=True)
    joiner = swarm.add("b", "seed")
    swarm.settle()
    assert joiner.commits == [(3, "full")]


def test_a_seed_drops_the_liar_and_is_not_blamed_for_its_block(run):
    swarm, _ = after(1, run, "liar")
    swarm.isolate("trainer")
    seed = swarm.add("seed", "liar", is_seed=True)
    swarm.run(1)
    swarm.peers["liar"].tamper = spoil_blocks
    joiner = swarm.add("b", "seed")
    swarm.run(3)
    assert (set(seed.dropped), joiner.dropped) == ({("liar", True)}, [])
    swarm.connect("seed", "trainer")
    swarm.settle()


def test_seeds_with_no_weights_behind_them_claim_none(run):
    swarm, _ = after(1, run)
    swarm.add("one", "trainer", is_seed=True)
    swarm.add("two", "one", "trainer", is_seed=True)
    swarm.run(1)
    swarm.isolate("trainer")
    joiner = swarm.add("a", "one", "two")
    swarm.run(5)
    assert not any(neighbour.whole for neighbour in joiner.core.neighbours.values())
    swarm.connect("two", "trainer")
    swarm.settle()


def test_a_new_seed_fetches_the_patches_that_a_peer_behind_it_needs(run):
    swarm = started(run, "a")
    swarm.isolate("a")
    for _ in range(5):
        swarm.publish(run.step())
    swarm.add("seed", "trainer", is_seed=True)
    swarm.run(1)
    swarm.connect("a", "seed")
    assert swarm.settle() < swarm.tuning.patience
    assert swarm.peers["a"].commits[1:] == [(version, "patch") for version in range(2, 7)]


def test_the_trainer_sees_the_swarm_through_a_seed(run):
    swarm = Swarm()
    swarm.publish(run.weights)
    swarm.add("seed", "trainer", is_seed=True)
    peer = swarm.add("a", "seed")
    swarm.settle()
    peer.limit(down=5000)
    swarm.publish(run.step())
    swarm.run(1)
    assert swarm.peers["seed"].core.planner.current == 2
    assert swarm.trainer.core.swarm_is_behind(swarm.now)
    swarm.settle()
    assert not swarm.trainer.core.swarm_is_behind(swarm.now)
