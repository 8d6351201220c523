"""The scheduler against modelled volunteers, on a fake clock."""

import math
from collections import Counter
from dataclasses import replace
from random import Random

import pytest
from benchmark import fleet
from benchmark.fleet import END

from pulse_p2p.errors import Malformed
from pulse_p2p.records import figures, wire
from pulse_p2p.records.work import Part, PromptScores
from pulse_p2p.rollouts.protocol import MESSAGES, Ended, HandedBack, Ready, Results
from pulse_p2p.rollouts.trainer.scheduling.outputs import Answer, GaveUp, More, Withheld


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


def test_work_follows_measured_speed(world):
    world.join("fast", 0.1, 64), world.join("slow", 0.2, 64)
    assert world.finish([world.ask(1)[0] for _ in range(60)], 5) == {"fast": 30, "slow": 30}
    for _ in range(6):
        shares = world.finish([world.ask(1)[0] for _ in range(60)], 5)
    assert 39 <= shares["fast"] <= 48


def test_newcomers_get_a_quarter_of_a_batch_and_more_only_once_the_others_are_full(world):
    world.join("proven", size=32), world.join("a", 0.05, 32), world.join("b", 0.05, 32)
    world.standings["proven"].record.rollouts = world.standings["proven"].record.tokens = 10**6
    world.run(2)
    assert world.finish(world.ask(32), 2)["proven"] == 24
    assert 32 <= world.finish(world.ask(96), 3)["proven"] <= 40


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


def test_a_share_is_kept_for_a_volunteer_that_gets_the_version_a_moment_later(world):
    world.join("a"), world.join("b"), world.run(2)
    world.head = 2
    bundles = [world.ask(1, min_version=2)[0] for _ in range(8)]
    world.upgrade("a"), world.run(0.3), world.upgrade("b")
    assert world.finish(bundles, 1.5) == {"a": 4, "b": 4}


def test_a_volunteer_that_stays_behind_holds_its_share_up_for_a_second(world):
    world.join("a"), world.join("b"), world.publish("a")
    assert world.finish([world.ask(1, min_version=2)[0] for _ in range(8)], 2.3) == {"a": 8}


def test_a_fixed_batch_takes_every_place_and_one_more_waits_at_its_volunteer(world):
    volunteer, bundles = world.join("a"), world.ask(4, rows=3, alone=True)
    world.run(0.5)
    assert volunteer.sizes == [3, 3]
    world.finish(bundles + world.ask(5), 5.1)
    assert volunteer.sizes[:4] == [3] * 4 and world.scheduler.workers["a"].load == 0


def test_other_work_goes_past_a_volunteer_that_has_a_fixed_batch(world):
    world.join("a", 0.05), world.ask(1, rows=2, tokens=100, alone=True), world.run(1), world.join("b")
    assert world.finish(world.ask(4), 1.2) == {"b": 4}


@pytest.mark.parametrize("step", [math.inf, 25, 3], ids=["hangs", "trickles", "slow"])
def test_late_work_goes_to_another_and_is_answered_once(world, step):
    world.join("good"), world.join("bad", step)
    bundles = world.ask(8) + world.ask(8)
    assert world.finish(bundles, 5) == {"good": 16}
    world.run(60)
    assert len(world.answers(bundles)) == 16


def test_late_work_is_rescued_even_while_the_queue_never_empties(world):
    world.join("good"), world.join("bad", math.inf)
    first = world.ask(8) + world.ask(8)
    world.ask(1000)
    world.finish(first, 15)


def test_rollouts_that_turn_stale_are_made_again_and_others_are_kept(world):
    world.join("a")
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


@pytest.mark.parametrize("spans", [False, True])
def test_another_goes_on_from_the_tokens_of_a_volunteer_that_leaves(world, spans):
    world.join("a")
    (bundle,) = world.ask(1, rows=2, tokens=100, spans=spans)
    world.run(6.2), world.leave("a")
    heir = world.join("b")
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
    world.ban("a", "it lied") if how == "is set aside" else world.leave("a")
    world.join("b"), world.finish(bundles, 11)
    assert bundles[0].peers == {"b"}


def test_a_bundle_fails_only_once_every_volunteer_has_failed_it(world):
    world.join("broken", 0.02, error="out of memory"), world.join("good")
    assert world.finish(world.ask(4) + world.ask(4), 5) == {"good": 8}
    world.leave("good"), world.ask(1), world.run(30)
    assert isinstance(world.outputs[-1], GaveUp)
    assert "broken said: out of memory" in world.outputs[-1].reason


def test_a_stream_that_has_begun_goes_on_elsewhere_and_never_starts_again(world):
    world.join("a")
    bundles = world.ask(1, streamed=True)
    world.run(0.55), world.leave("a"), world.join("b"), world.finish(bundles, 2)
    told = [(each.peer, *each.part.tokens) for each in world.outputs if isinstance(each, More)]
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


def drawn(tokens=(1, END), logprobs=(-1.0, -0.0), alternatives=(), **changes):
    return replace(Part.of(0, tokens, logprobs, alternatives, last=True, version=2), **changes)


def results(*parts, task=1):
    return Results((task,) * len(parts), parts, (bytes(64),) * len(parts))


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (results(drawn()), None),
        (results(drawn(version=3)), "cannot have used version 3"),
        (results(drawn(version=1)), "cannot have used version 1"),
        (results(drawn(), task=77), "not given"),
        (results(replace(drawn(), row=1)), "not asked for"),
        (results(drawn([10, END])), "token that the model does not"),
        (results(drawn([], [])), "no token"),
        (results(drawn(alternatives=[[(1, -1.0)]] * 2)), "for each token"),
        (results(drawn(prompt=PromptScores())), "prompt's log-probabilities in the wrong place"),
        *((results(drawn(logprobs=[bad, -1.0])), "positive or not") for bad in (0.1, math.nan, -math.inf)),
        (results(drawn([END, END])), "past its end"),
        (results(drawn([1] * 11, [-1.0] * 11)), "past its end"),
        (results(drawn([1, 1])), "wrong place"),
        (results(drawn(last=False)), "wrong place"),
    ],
)
def test_a_result_of_the_wrong_shape_sets_its_sender_aside_for_good(world, message, words):
    world.head = 2
    _, bundles = world.join("liar", math.inf), world.ask(1)
    world.run(0.1), world.hear("liar", MESSAGES.decode(MESSAGES.encode(message)))
    world.leave("liar"), world.join("liar"), world.join("honest"), world.run(2)
    assert [answer.peer for answer in world.answers(bundles)] == ["honest" if words else "liar"]
    assert words in world.standings["liar"].banned if words else not world.standings["liar"].banned


def test_a_row_cannot_end_twice(world):
    world.head = 2
    _, bundles = world.join("liar", math.inf), world.ask(1)
    world.run(0.1), world.hear("liar", results(drawn(), drawn())), world.run(1)
    assert len(world.answers(bundles)) == 1 and "not asked for" in world.standings["liar"].banned


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ([[1], [[0, b"abc", b""]], [bytes(64)]], "cut short"),
        ([[1], [drawn()], [b""]], "length of 0"),
        ([[1], [drawn()] * 2, [bytes(64)]], "its signature"),
    ],
)
def test_results_that_are_cut_short_or_unsigned_cannot_be_read(fields, words):
    with pytest.raises(Malformed, match=words):
        wire.unpack(Results, wire.pack(fields))


@pytest.mark.parametrize(("spans", "second"), [(False, 3), (True, 2)], ids=["changed", "went back"])
def test_a_version_that_cannot_follow_the_last_sets_its_sender_aside(world, spans, second):
    world.head = 2
    world.join("liar", math.inf), world.ask(1, spans=spans), world.run(0.1), world.publish()
    for version in (5 - second, second):
        assert not world.standings["liar"].banned
        world.hear("liar", results(Part.of(0, [1], [-1.0], version=version)))
    assert f"version {second}" in world.standings["liar"].banned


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
            job = random.choice([*world.volunteers[name].jobs.values()])
            world.volunteers[name].hand_back(job.task.id, random.choice([*job.rows]))
        elif name not in world.volunteers:
            step, error = random.choice([0.02, 0.1, 2, math.inf]), random.choice(["", "", "", "failed"])
            world.join(name, step, random.randint(1, 8), error=error, context=random.choice([12, 30, 99]))
        else:
            random.choice([world.leave, world.upgrade])(name)
        if world.head == 1 or random.random() < 0.1:
            world.publish("steady")
            "steady" in world.volunteers or world.join("steady")
        world.run(random.random() / 2)
    world.finish(bundles, 400)
    world.run(5)
    assert len(world.answers(bundles)) == len(bundles)
    assert not any(standing.banned for standing in world.standings.values())
    counts = figures.totals(world.scheduler.take_counts())
    kept = sum(draft.count for bundle in bundles for draft in bundle.drafts)
    assert counts["received"] == kept + counts["stale"] + counts["moved"]


@pytest.mark.parametrize("how", ["silently", "with an error"])
def test_a_withheld_rollout_is_drawn_elsewhere_and_counts_against_its_volunteer(world, how):
    picky = world.join("picky")
    take = picky._take

    def unless_unwanted(message):
        if message.samplings[0].max_tokens != 13:
            take(message)
        elif how == "with an error":
            world.say(picky, Ended(message.id, "no"))

    picky._take = unless_unwanted
    unwanted = world.ask(4, tokens=13)
    world.run(0.01)
    world.join("other")
    others = [world.ask(1, tokens=40)[0] for _ in range(1200)]  # so that nobody is ever idle
    assert world.finish(unwanted, 80) == {"other": 4}
    assert [each for each in world.outputs if isinstance(each, Withheld)] == [Withheld("picky", 1)] * 4
    assert world.scheduler.workers["picky"].places < 8 and len(world.answers(others)) < 1000


def dropping(world, how, tokens=0):
    """A fast volunteer that draws so many tokens of a rollout of 13, and lets go of it after a second."""
    dropper = world.join("dropper", 0.01)
    take = dropper._take

    def unless_unwanted(task):
        ((row,), version) = task.rows(), dropper.version
        if row.sampling.max_tokens + row.drawn != 13:
            take(task)
            return
        part = Part.of(0, [row.drawn % 9] * tokens, [-version] * tokens, version=version)
        said = [results(part, task=task.id)] if tokens else []
        said += [Ready(0, 0), Ready(version, 8)] if how == "pauses" else [HandedBack(task.id, (0,))]
        world.at(world.now + 1, lambda: [world.say(dropper, each) for each in [*said, Ended(task.id)]])

    dropper._take = unless_unwanted


@pytest.mark.parametrize("how", ["pauses", "hands back"])
@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize("has_failed", [False, True])
def test_a_volunteer_that_keeps_dropping_a_rollout_cannot_starve_it(world, how, alone, has_failed):
    dropping(world, how)
    unwanted = world.ask(1, tokens=13, alone=alone)
    world.run(0.1), world.join("other", size=1)
    if has_failed:
        unwanted[0].avoid = frozenset({"other"})
    for _ in range(100):  # so that the other is never the one with most room
        world.ask(1, tokens=21), world.run(0.1)
    assert world.finish(unwanted, 5) == {"other": 1}
    assert (Withheld("dropper", 1) in world.outputs) == (unwanted[0].drops["dropper"] > 2)


@pytest.mark.parametrize("how", ["pauses", "hands back"])
def test_nor_by_being_the_only_one_with_the_version_of_its_first_tokens(world, how):
    dropping(world, how, tokens=1)
    unwanted = world.ask(1, tokens=13)
    world.run(0.1), world.publish(), world.join("other")
    assert world.finish(unwanted, 6) == {"other": 1}


def test_a_rollout_does_not_wait_for_a_volunteer_that_is_full_of_withdrawn_rows(world):
    world.join("hung", math.inf, size=1).told = lambda _: None
    held = world.ask(2)
    world.run(0.1), world.scheduler.remove(held)
    honest, bundles = world.join("honest"), world.ask(1, tokens=50)
    for _ in range(2):
        world.run(1), honest.hand_back(max(honest.jobs), 0)
    assert world.finish(bundles, 5) == {"honest": 1}


@pytest.mark.parametrize("streamed", [False, True])
def test_no_task_is_sent_that_is_too_long_for_a_volunteer_to_take(world, monkeypatch, streamed):
    monkeypatch.setattr("pulse_p2p.rollouts.trainer.scheduling.state.MAX_TASK_TOKENS", 40)
    world.join("a")
    (bundle,) = world.ask(1, rows=4, tokens=50, streamed=streamed)
    world.run(2), world.leave("a")
    if streamed:
        world.run(0.1)
        assert [each.bundle for each in world.outputs if isinstance(each, GaveUp)] == [bundle]
    else:
        world.join("b"), world.finish([bundle], 6)
        assert bundle.peers == {"b"}
