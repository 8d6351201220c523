"""The scheduler against modelled volunteers, on a fake clock."""

import math
from collections import Counter
from dataclasses import replace
from random import Random

import pytest

from pulse_p2p.records.work import Part, Row, Sampling
from pulse_p2p.rollouts.messages import Ended, PackedPart, Ready, Result, Task
from pulse_p2p.rollouts.scheduling.bundles import Bundle, Versions
from pulse_p2p.rollouts.scheduling.scheduler import Answer, GaveUp, Scheduler, SetAside, Tell
from pulse_p2p.rollouts.suspicion import Suspicion

TICK, END = 0.02, 9
SAMPLING = Sampling(max_tokens=10, end_tokens=(END,))


class Volunteer:
    """Draws token 1 for each row, once every `step` seconds."""

    def __init__(self, step, version, error=""):
        self.step, self.version, self.error = step, version, error
        self.tasks, self.sizes, self.next_at = [], [], 0.0

    def told(self, message, now):
        if isinstance(message, Task):
            self.next_at = self.next_at if self.tasks else now + self.step
            left = {n: row.sampling.max_tokens for n, row in enumerate(message.rows())}
            self.tasks.append({"task": message, "left": left})
            self.sizes.append(len(left))
        else:
            for run in (run for run in self.tasks if run["task"].id == message.task):
                run["left"] = {n: count for n, count in run["left"].items() if n not in message.rows}

    def work(self, now):
        if self.tasks and now >= self.next_at:
            run, self.next_at = self.tasks[0], now + self.step
            task, version = run["task"], run.setdefault("version", self.version)
            if run["left"] and not self.error:
                parts = (Part(n, [1], [-1.0], last=left == 1) for n, left in run["left"].items())
                yield Result(task.id, task.digest, version, tuple(map(PackedPart.of, parts)))
                run["left"] = {n: left - 1 for n, left in run["left"].items() if left > 1}
            if self.error or not run["left"]:
                yield Ended(self.tasks.pop(0)["task"].id, self.error)


class World:
    def __init__(self):
        self.now, self.head, self.volunteers, self.outputs = 100.0, 1, {}, []
        self.scheduler = Scheduler(lambda: Versions(self.head, self.head, lambda _: True))

    def join(self, name, step=0.1, size=8, version=None, **more):
        self.volunteers[name] = volunteer = Volunteer(step, version or self.head, **more)
        self.scheduler.connected(name, name, self.now)
        self.scheduler.received(name, Ready(volunteer.version, size), self.now)
        return volunteer

    def leave(self, name):
        del self.volunteers[name]
        self.scheduler.disconnected(name, self.now)

    def upgrade(self, name):
        self.volunteers[name].version = self.head
        self.scheduler.received(name, Ready(self.head, 8), self.now)

    def ask(self, count, rows=1, sampling=SAMPLING, **options):
        bundles = [
            Bundle((Row((1, 2), n, sampling),) * rows, 10, **{"min_version": 1} | options)
            for n in range(count)
        ]
        self.scheduler.add(bundles, self.now)
        return bundles

    def run(self, seconds):
        for _ in range(math.ceil(seconds / TICK)):
            self.now += TICK
            for name, volunteer in self.volunteers.items():
                for message in volunteer.work(self.now):
                    self.scheduler.received(name, message, self.now)
            for output in self.scheduler.poll(self.now):
                if isinstance(output, Tell):
                    self.volunteers[output.peer].told(output.message, self.now)
                else:
                    self.outputs.append(output)

    def answers(self, bundles):
        bundles = set(bundles)
        return [each for each in self.outputs if isinstance(each, Answer) and each.bundle in bundles]

    def finish(self, bundles, within):
        """Who answered how many."""
        deadline = self.now + within
        while len(self.answers(bundles)) < len(bundles):
            assert self.now < deadline
            self.run(0.1)
        assert Counter(answer.bundle for answer in self.answers(bundles)) == Counter(bundles)
        return Counter(answer.peer for answer in self.answers(bundles))


@pytest.fixture
def world():
    return World()


def test_work_follows_measured_speed_in_one_batch_each(world):
    fast, slow = world.join("fast", 0.1, 64), world.join("slow", 0.2, 64)
    assert world.finish(world.ask(60), 5) == {"fast": 30, "slow": 30}
    for _ in range(6):
        shares = world.finish(world.ask(60), 5)
    assert 40 <= shares["fast"] <= 48
    assert len(fast.sizes) == len(slow.sizes) == 7


def test_a_share_is_kept_for_a_volunteer_that_gets_the_version_a_moment_later(world):
    world.join("a"), world.join("b")
    world.head = 2
    bundles = world.ask(8, min_version=2)
    world.upgrade("a"), world.run(0.3), world.upgrade("b")
    assert world.finish(bundles, 1.5) == {"a": 4, "b": 4}


def test_a_volunteer_that_stays_behind_costs_one_more_batch(world):
    a, _ = world.join("a"), world.join("b")
    world.head = 2
    world.upgrade("a")
    world.finish(world.ask(8, min_version=2), 3)
    assert a.sizes == [4, 4]


def test_the_next_batch_waits_at_the_volunteer_while_there_is_plenty(world):
    volunteer = world.join("a")
    world.ask(20), world.run(0.2)
    assert volunteer.sizes == [8, 8]


def test_requests_that_come_close_together_share_a_batch_unless_they_are_alone(world):
    volunteer, bundles = world.join("a"), []
    for _ in range(5):
        world.now += 0.005
        bundles += world.ask(1)
        assert not world.scheduler.poll(world.now)
    world.finish(bundles + world.ask(2, rows=3, alone=True), 5)
    assert volunteer.sizes == [5, 3, 3]


@pytest.mark.parametrize("step", [math.inf, 25, 3], ids=["hangs", "trickles", "slow"])
def test_late_work_goes_to_another_and_is_answered_once(world, step):
    world.join("good"), world.join("bad", step)
    bundles = world.ask(16)
    assert world.finish(bundles, 5) == {"good": 16}
    world.run(60)
    assert len(world.answers(bundles)) == 16


def test_late_work_is_rescued_even_while_the_queue_never_empties(world):
    world.join("good"), world.join("bad", math.inf)
    first = world.ask(16)
    world.ask(1000)
    world.finish(first, 15)


def test_rollouts_that_turn_stale_are_made_again_and_others_are_kept(world):
    world.join("a")
    strict, lenient = world.ask(1, max_staleness=0), world.ask(1, max_staleness=1)
    world.run(0.5)
    world.head = 2
    world.run(2)
    assert [answer.version for answer in world.answers(strict + lenient)] == [1]
    assert "no volunteer has version 2" in world.scheduler.obstacle(strict[0])
    world.upgrade("a"), world.finish(strict, 2)
    assert world.answers(strict)[0].version == 2


def test_a_bundle_fails_only_once_every_volunteer_has_failed_it(world):
    world.join("broken", 0.02, error="out of memory"), world.join("good")
    assert world.finish(world.ask(8), 5) == {"good": 8}
    world.leave("good"), world.ask(1), world.run(30)
    assert isinstance(world.outputs[-1], GaveUp)
    assert "broken said: out of memory" in world.outputs[-1].reason


def test_a_stream_that_has_begun_is_handed_back_rather_than_started_again(world):
    world.join("a")
    (bundle,) = world.ask(1, streamed=True)
    world.run(0.5), world.leave("a"), world.join("b"), world.run(2)
    *going, last = world.answers([bundle])
    assert 0 < len(going) < 10
    assert (last.over, last.parts, world.volunteers["b"].sizes) == (True, [], [])
    world.head = 2
    world.upgrade("b"), world.ask(1, streamed=True, pinned=True), world.run(0.1)
    assert "no other still serves version 1" in world.outputs[-1].reason


GOOD = Part(0, [1, END], [-1.0, -0.0], last=True)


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
        (replace(GOOD, tokens=[10, END]), {}, "token that the model does not"),
        (replace(GOOD, tokens=[], logprobs=[]), {}, "for each token"),
        (replace(GOOD, logprobs=[-1.0]), {}, "for each token"),
        (replace(GOOD, alternatives=[[(1, -1.0)]] * 2), {}, "for each token"),
        *((replace(GOOD, logprobs=[bad, -1.0]), {}, "positive or not") for bad in (0.1, math.nan, -math.inf)),
        (replace(GOOD, tokens=[END, END]), {}, "past its end"),
        (replace(GOOD, tokens=[1] * 11, logprobs=[-1.0] * 11), {}, "past its end"),
        (replace(GOOD, tokens=[1, 1]), {}, "wrong place"),
        (replace(GOOD, last=False), {}, "wrong place"),
    ],
)
def test_a_result_of_the_wrong_shape_sets_its_sender_aside_for_good(world, part, changes, words):
    world.head = 2
    liar, bundles = world.join("liar", math.inf), world.ask(1)
    world.run(0.1)
    task = liar.tasks[0]["task"]
    result = replace(Result(task.id, task.digest, 2, (PackedPart.of(part),)), **changes)
    world.scheduler.received("liar", result, world.now)
    world.leave("liar"), world.join("liar"), world.join("honest")
    assert world.finish(bundles, 2) == {"honest" if words else "liar": 1}
    assert [words in each.reason for each in world.outputs if isinstance(each, SetAside)] == [True] * bool(
        words
    )


@pytest.mark.parametrize("seed", range(40))
def test_under_any_churn_each_bundle_is_answered_once_and_whole(world, seed):
    random, bundles = Random(seed), []
    for _ in range(60):
        name = random.choice("abcd")
        if random.random() < 0.3:
            sampling = replace(SAMPLING, max_tokens=random.randint(1, 12))
            options = {"max_staleness": random.choice([None, 0, 1]), "alone": random.random() < 0.2}
            bundles += world.ask(random.randint(1, 6), random.randint(1, 3), sampling, **options)
        elif name not in world.volunteers:
            step, error = random.choice([0.02, 0.1, 2, math.inf]), random.choice(["", "", "", "failed"])
            world.join(name, step, random.randint(1, 8), error=error)
        else:
            random.choice([world.leave, world.upgrade])(name)
        if world.head == 1 or random.random() < 0.1:
            world.head += 1
            world.join("steady") if "steady" not in world.volunteers else world.upgrade("steady")
        world.run(random.random() / 2)
    world.finish(bundles, 300)
    world.run(5)
    assert len(world.answers(bundles)) == len(bundles)
    for answer in world.answers(bundles):
        assert [len(part.tokens) for part in answer.parts] == [
            r.sampling.max_tokens for r in answer.bundle.rows
        ]


def test_honest_work_buys_no_credit_and_one_token_proves_nothing():
    suspicion = Suspicion(0.1)
    suspicion.add([0.05] * 1000)
    assert not suspicion.is_watched
    suspicion.add([math.nan])
    assert suspicion.is_watched and not suspicion.is_proved
    suspicion.add([-0.3] * 11)
    assert suspicion.is_proved
