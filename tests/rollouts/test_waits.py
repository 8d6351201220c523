"""Where the scheduler says that a rollout's time and tokens went, on a fake clock."""

import math

import pytest

from pulse_p2p.records import figures
from pulse_p2p.rollouts.protocol import Ready, Results, Timing
from tests.rollouts.test_scheduler import World, drawn


@pytest.fixture
def world():
    return World()


def spent(bundle):
    return {cause: round(seconds) for cause, seconds in bundle.seconds.items() if round(seconds)}


def lost(world):
    counts = world.scheduler.take_counts()
    return {key: count for key, count in counts.items() if key[1] in figures.LOSSES}


def test_a_rollout_waits_for_each_thing_in_turn(world):
    (bundle,) = world.ask(1, tokens=20, min_version=2)
    world.run(3), world.publish(), world.run(4)  # with no volunteer at all
    world.head = 1
    world.join("a")
    world.head = 2
    world.run(5), world.upgrade("a"), world.finish([bundle], 3)
    assert spent(bundle) == {"publishing": 3, "place": 4, "spreading": 5, "generating": 2}
    counts = figures.totals(world.scheduler.take_counts())
    assert (round(counts["queued"]), round(counts["asked"])) == (12, 14)


def test_a_rollout_that_joins_a_queue_is_not_charged_for_the_time_before(world):
    (first,), _ = world.ask(1), world.run(5)
    (second,), _ = world.ask(1), world.run(2)
    world.join("a"), world.finish([first, second], 2)
    assert (spent(first)["place"], spent(second)["place"]) == (7, 2)


def test_free_places_count_for_what_rules_them_out_and_taken_ones_as_taken(world):
    world.join("a", size=4), world.ask(1, tokens=80), world.run(0.1), world.publish("a"), world.run(0.1)
    (bundle,) = world.ask(1, min_version=2)
    world.finish([bundle], 10)
    assert spent(bundle) == {"draining": 6, "place": 2, "generating": 1}


@pytest.mark.parametrize(("is_resting", "cause"), [(False, "loading"), (True, "place")])
def test_a_volunteer_without_a_version_is_waited_for_unless_it_rests(world, is_resting, cause):
    world.join("a"), world.run(0.1), world.hear("a", Ready(0, 0, is_resting=is_resting))
    (bundle,) = world.ask(1)
    world.run(3)
    assert ("is paused" if is_resting else "none has loaded") in world.scheduler.obstacle(bundle)
    world.hear("a", Ready(1, 8)), world.finish([bundle], 2)
    assert spent(bundle) == {cause: 3, "generating": 1}


@pytest.mark.parametrize(
    ("said", "seconds"),
    [((1000, 2000), {"place": 1, "generating": 2, "return": 3}), ((10**15, 10**15), {"generating": 6})],
)
def test_a_volunteers_word_only_divides_the_time_that_it_took(world, said, seconds):
    world.head = 2
    _, (bundle,) = world.join("a", math.inf), world.ask(1)
    world.run(6), world.hear("a", Results((1,), (drawn(),), (bytes(64),), (Timing(1, 0, *said),)))
    assert spent(bundle) == seconds


def test_tokens_that_are_thrown_away_are_counted_for_their_volunteer_with_the_reason(world):
    world.join("a")
    bundles = world.ask(1, tokens=100, max_staleness=0)
    world.run(2.2), world.publish("a"), world.finish(bundles, 12)
    assert lost(world) == {("a", "stale"): pytest.approx(22, abs=3)}

    bundles = world.ask(1, tokens=100)
    world.run(3.2), world.leave("a"), world.publish(), world.join("b"), world.finish(bundles, 12)
    assert lost(world) == {("a", "moved"): 30}

    bundles = world.ask(1, tokens=100)
    world.run(4.2)
    assert (count := bundles[0].drafts[0].count) > 30
    world.ban("b", "it lied"), world.join("c"), world.run(5.2)
    world.scheduler.remove(bundles)
    assert lost(world) == {("b", "banned"): count, ("c", "withdrawn"): 50}
