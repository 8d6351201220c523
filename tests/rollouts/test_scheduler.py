"""The scheduler against modelled volunteers, on a fake clock."""

import math
from collections import Counter
from dataclasses import replace
from random import Random

import pytest
from benchmark import fleet
from benchmark.fleet import END

from pulse_p2p.records.work import Part
from pulse_p2p.rollouts.protocol import Ended, PackedPart, Result, Results
from pulse_p2p.rollouts.trainer.scheduling.outputs import Answer, GaveUp, More, SetAside, Withheld

both_kinds = pytest.mark.parametrize("released", [False, True], ids=["continuous", "released"])


class World(fleet.World):
    def answers(self, bundles):
        bundles = set(bundles)
        return [each for each in self.outputs if isinstance(each, Answer) and each.bundle in bundles]

    def publish(self, *upgraded):
        self.head += 1
        for name in upgraded:
            self.upgrade(name)

    def finish(self, bundles, within):
        """Who answered how many. Each must be answered once and whole, and name each token's version."""
        deadline = self.now + within
        while len(self.answers(bundles)) < len(bundles):
            assert self.now < deadline
            self.run(0.1)
        assert Counter(answer.bundle for answer in self.answers(bundles)) == Counter(bundles)
        for bundle in bundles:
            for row, draft in zip(bundle.rows, bundle.drafts, strict=True):
                assert draft.part().tokens == [n % 9 for n in range(row.sampling.max_tokens)]
                assert draft.versions() == sorted(-logprob for logprob in draft.part().logprobs)
                assert bundle.spans or set(draft.versions()) == {bundle.oldest}
        return Counter(answer.peer for answer in self.answers(bundles))


@pytest.fixture
def world():
    return World()


@both_kinds
def test_work_follows_measured_speed(world, released):
    fast, slow = (world.join(n, step, 64, released=released) for n, step in [("fast", 0.1), ("slow", 0.2)])
    assert world.finish([world.ask(1)[0] for _ in range(60)], 5) == {"fast": 30, "slow": 30}
    for _ in range(6):
        shares = world.finish([world.ask(1)[0] for _ in range(60)], 5)
    assert 39 <= shares["fast"] <= 48
    assert not released or len(fast.sizes) == len(slow.sizes) == 7


def test_a_prompts_rollouts_stay_together(world):
    world.join("a"), world.join("b")
    groups = [world.ask(4) for _ in range(4)]
    assert sorted(peer for group in groups for peer in world.finish(group, 2)) == ["a", "a", "b", "b"]


def test_a_prompts_rollouts_are_parted_rather_than_leave_volunteers_idle(world):
    for name in "abc":
        world.join(name)
    assert world.finish(world.ask(6), 2) == {"a": 2, "b": 2, "c": 2}


def test_a_short_rollout_passes_a_long_one_and_its_place_is_filled_at_once(world):
    world.join("a", size=2)
    long = world.ask(1, tokens=300)
    world.run(1)
    world.finish([world.ask(1, tokens=8)[0] for _ in range(10)], 8.2)
    assert not world.answers(long)


@both_kinds
def test_a_share_is_kept_for_a_volunteer_that_gets_the_version_a_moment_later(world, released):
    world.join("a", released=released), world.join("b", released=released), world.run(2)
    world.head = 2
    bundles = [world.ask(1, min_version=2)[0] for _ in range(8)]
    world.upgrade("a"), world.run(0.3), world.upgrade("b")
    assert world.finish(bundles, 1.5) == {"a": 4, "b": 4}


def test_a_volunteer_that_stays_behind_costs_one_more_batch(world):
    a, _ = world.join("a", released=True), world.join("b", released=True)
    world.publish("a")
    world.finish(world.ask(8, min_version=2), 3)
    assert a.sizes == [4, 4]


def test_the_next_batch_waits_at_a_released_volunteer_while_there_is_plenty(world):
    volunteer = world.join("a", released=True)
    world.ask(20), world.run(0.2)
    assert volunteer.sizes == [8, 8]


def test_requests_that_come_close_together_share_a_batch_unless_they_are_alone(world):
    volunteer, bundles = world.join("a", released=True), []
    for _ in range(5):
        bundles += world.ask(1)
        world.run(0.005)
    world.finish(bundles + world.ask(2, rows=3, alone=True), 5)
    assert volunteer.sizes == [5, 3, 3]


@both_kinds
@pytest.mark.parametrize("step", [math.inf, 25, 3], ids=["hangs", "trickles", "slow"])
def test_late_work_goes_to_another_and_is_answered_once(world, step, released):
    world.join("good", released=released), world.join("bad", step, released=released)
    bundles = world.ask(8) + world.ask(8)
    assert world.finish(bundles, 5) == {"good": 16}
    world.run(60)
    assert len(world.answers(bundles)) == 16


@both_kinds
def test_late_work_is_rescued_even_while_the_queue_never_empties(world, released):
    world.join("good", released=released), world.join("bad", math.inf, released=released)
    first = world.ask(8) + world.ask(8)
    world.ask(1000)
    world.finish(first, 15)


@both_kinds
def test_rollouts_that_turn_stale_are_made_again_and_others_are_kept(world, released):
    world.join("a", released=released)
    strict, lenient = world.ask(1, max_staleness=0), world.ask(1, max_staleness=1)
    world.run(0.5), world.publish(), world.run(2)
    assert [answer.bundle.oldest for answer in world.answers(strict + lenient)] == [1]
    assert "no volunteer has version 2" in world.scheduler.obstacle(strict[0])
    world.upgrade("a"), world.finish(strict, 2)
    assert strict[0].oldest == 2


def test_only_a_rollout_that_spans_goes_on_with_the_new_version(world):
    world.join("a")
    spanning = world.ask(1, tokens=30, spans=True)
    world.run(1.05), world.publish("a"), world.finish(spanning, 2.1)
    assert spanning[0].drafts[0].versions() == [1] * 10 + [2] * 20

    whole = world.ask(1, tokens=30)
    world.run(1), world.publish("a"), world.run(0.1)
    later = world.ask(1)
    world.finish(whole + later, 3.5)
    assert (whole[0].latest, later[0].oldest) == (2, 3)


@both_kinds
@pytest.mark.parametrize("spans", [False, True])
def test_another_goes_on_from_the_tokens_of_a_volunteer_that_leaves(world, spans, released):
    world.join("a")
    (bundle,) = world.ask(1, rows=2, tokens=100, spans=spans)
    world.run(6.2), world.leave("a")
    heir = world.join("b", released=released)
    world.finish([bundle], 4.5)
    assert heir.drawn == 2 * 40
    assert [each[:2] for each in bundle.drafts[0].stretches] == [(0, "a"), (60, "b")]


@pytest.mark.parametrize(("spans", "versions"), [(False, [2] * 100), (True, [1] * 60 + [2] * 40)])
def test_with_only_a_newer_version_left_it_starts_again_unless_it_spans(world, spans, versions):
    world.join("a")
    bundles = world.ask(1, tokens=100, spans=spans)
    world.run(6.2), world.leave("a"), world.publish(), world.join("b"), world.finish(bundles, 11)
    assert bundles[0].drafts[0].versions() == versions


@pytest.mark.parametrize("how", ["is set aside", "had a fixed batch"])
def test_tokens_are_not_gone_on_from_if_their_volunteer(world, how):
    world.join("a")
    bundles = world.ask(1, tokens=100, alone=how == "had a fixed batch")
    world.run(6.2)
    assert bundles[0].peers == {"a"}
    world.call("set_aside", "a", "it lied") if how == "is set aside" else world.leave("a")
    world.join("b"), world.finish(bundles, 11)
    assert bundles[0].peers == {"b"}


@both_kinds
def test_a_bundle_fails_only_once_every_volunteer_has_failed_it(world, released):
    world.join("broken", 0.02, error="out of memory", released=released), world.join("good")
    assert world.finish(world.ask(4) + world.ask(4), 5) == {"good": 8}
    world.leave("good"), world.ask(1), world.run(30)
    assert isinstance(world.outputs[-1], GaveUp)
    assert "broken said: out of memory" in world.outputs[-1].reason


def test_a_stream_that_has_begun_goes_on_elsewhere_and_never_starts_again(world):
    world.join("a")
    bundles = world.ask(1, streamed=True)
    world.run(0.55), world.leave("a"), world.join("b"), world.finish(bundles, 2)
    told = [(each.peer, *each.part.unpacked().tokens) for each in world.outputs if isinstance(each, More)]
    assert told == [("a" if n < 5 else "b", n % 9) for n in range(10)]
    world.ask(1, streamed=True), world.run(0.5), world.leave("b"), world.publish(), world.join("c")
    world.run(1)
    assert "no other still serves version 1" in world.outputs[-1].reason


def test_a_poll_does_a_bounded_share_however_much_waits(world):
    for n in range(300):
        world.join(str(n))
    world.run(1)
    bundles = [bundle for _ in range(1000) for bundle in world.ask(4)]
    assert 0 < len(world.scheduler.poll(world.now)) < 100
    assert world.scheduler.tick == 0
    world.run(0.5)
    assert sum(bool(bundle.assignment) for bundle in bundles) >= 300 * 8


def drawn(tokens=(1, END), logprobs=(-1.0, -0.0), alternatives=()):
    return Part.of(0, tokens, logprobs, alternatives, last=True)


GOOD = drawn()


@pytest.mark.parametrize(
    ("part", "changes", "words"),
    [
        (GOOD, {}, None),
        (GOOD, {"version": 3}, "cannot have used version 3"),
        (GOOD, {"version": 1}, "cannot have used version 1"),
        (GOOD, {"task": 77}, "not given"),
        (GOOD, {"digest": bytes(32)}, "other prompts"),
        (GOOD, {"parts": (PackedPart.of(GOOD),) * 2}, "not asked for"),
        (GOOD, {"parts": (replace(PackedPart.of(GOOD), tokens=b"abc"),)}, "cut short"),
        (replace(GOOD, row=1), {}, "not asked for"),
        (drawn(tokens=[10, END]), {}, "token that the model does not"),
        (drawn(tokens=[], logprobs=[]), {}, "for each token"),
        (GOOD, {"parts": (replace(PackedPart.of(GOOD), logprobs=bytes(4)),)}, "for each token"),
        (drawn(alternatives=[[(1, -1.0)]] * 2), {}, "for each token"),
        *((drawn(logprobs=[bad, -1.0]), {}, "positive or not") for bad in (0.1, math.nan, -math.inf)),
        (drawn(tokens=[END, END]), {}, "past its end"),
        (drawn(tokens=[1] * 11, logprobs=[-1.0] * 11), {}, "past its end"),
        (drawn(tokens=[1, 1]), {}, "wrong place"),
        (replace(GOOD, last=False), {}, "wrong place"),
    ],
)
def test_a_result_of_the_wrong_shape_sets_its_sender_aside_for_good(world, part, changes, words):
    world.head = 2
    liar, bundles = world.join("liar", math.inf), world.ask(1)
    world.run(0.1)
    task = liar.jobs[1].task
    result = replace(Result(task.id, task.digest, 2, (PackedPart.of(part),)), **changes)
    world.hear("liar", Results((result,)))
    world.leave("liar"), world.join("liar"), world.join("honest"), world.run(2)
    assert [answer.peer for answer in world.answers(bundles)] == ["honest" if words else "liar"]
    assert [words in each.reason for each in world.outputs if isinstance(each, SetAside)] == [True] * bool(
        words
    )


@pytest.mark.parametrize(("spans", "second"), [(False, 3), (True, 2)], ids=["changed", "went back"])
def test_a_version_that_cannot_follow_the_last_sets_its_sender_aside(world, spans, second):
    world.head = 2
    liar = world.join("liar", math.inf)
    world.ask(1, spans=spans), world.run(0.1), world.publish()
    for version in (5 - second, second):
        part = PackedPart.of(Part.of(0, [1], [-1.0]))
        assert not world.scheduler.workers["liar"].set_aside
        world.hear("liar", Result(1, liar.jobs[1].digest, version, (part,)))
    assert f"version {second}" in world.scheduler.workers["liar"].set_aside


@pytest.mark.parametrize("seed", [*range(60), 841])
def test_under_any_churn_each_bundle_is_answered_once_and_whole(seed):
    random, bundles = Random(seed), []
    world = World(delay=random.choice([0, 0.1]))
    for _ in range(60):
        name = random.choice("abcd")
        if random.random() < 0.3:
            options = {"max_staleness": random.choice([None, 0, 1])}
            options[random.choice(["alone", "spans", "spans"])] = random.random() < 0.6
            bundles += world.ask(random.randint(1, 6), random.randint(1, 3), random.randint(1, 40), **options)
        elif name in world.volunteers and world.volunteers[name].jobs and random.random() < 0.5:
            if not (job := random.choice([*world.volunteers[name].jobs.values()])).is_fixed:
                world.volunteers[name].hand_back(job.task.id, random.choice([*job.rows]))
        elif name not in world.volunteers:
            step, error = random.choice([0.02, 0.1, 2, math.inf]), random.choice(["", "", "", "failed"])
            kind = {"released": True} if random.random() < 0.3 else {"context": random.choice([12, 30, 99])}
            world.join(name, step, random.randint(1, 8), error=error, **kind)
        else:
            random.choice([world.leave, world.upgrade])(name)
        if world.head == 1 or random.random() < 0.1:
            world.publish("steady")
            "steady" in world.volunteers or world.join("steady")
        world.run(random.random() / 2)
    world.finish(bundles, 400)
    world.run(5)
    assert len(world.answers(bundles)) == len(bundles)
    assert not any(isinstance(output, SetAside) for output in world.outputs)


@pytest.mark.parametrize("how", ["silently", "with an error"])
def test_a_withheld_rollout_is_drawn_elsewhere_and_counts_against_its_volunteer(world, how):
    picky = world.join("picky")
    take = picky._take

    def unless_unwanted(message):
        if message.task.entries[0].sampling.max_tokens != 13:
            take(message)
        elif how == "with an error":
            world.say(picky, Ended(message.task.id, "no"))

    picky._take = unless_unwanted
    unwanted = world.ask(4, tokens=13)
    world.run(0.01)
    world.join("other")
    others = [world.ask(1, tokens=40)[0] for _ in range(1200)]  # so that nobody is ever idle
    assert world.finish(unwanted, 80) == {"other": 4}
    assert [each for each in world.outputs if isinstance(each, Withheld)] == [Withheld("picky", 1)] * 4
    assert world.scheduler.workers["picky"].places < 8 and len(world.answers(others)) < 1000
