"""Rollouts that run out of cache or of context: on the trainer, with a fake clock, and on a volunteer."""

import math
from types import SimpleNamespace

import pytest
from benchmark.fleet import END

from pulse_p2p.errors import InputError, Returned
from pulse_p2p.records.keys import SigningKey
from pulse_p2p.records.work import Failure, Part, Row, Sampling
from pulse_p2p.rollouts.protocol import Ended, HandedBack, Ready, Results, Task
from pulse_p2p.rollouts.trainer.scheduling.bundles import Versions
from pulse_p2p.rollouts.trainer.scheduling.outputs import GaveUp, Withheld
from pulse_p2p.rollouts.trainer.standing import Standing
from pulse_p2p.rollouts.volunteer import runner
from pulse_p2p.rollouts.volunteer.orders import Order
from pulse_p2p.rollouts.volunteer.reporter import Reporter, TaskOrder
from tests.rollouts.test_scheduler import World


@pytest.fixture
def world():
    return World()


def hand_back(volunteer, row=0):
    """Of its latest task."""
    volunteer.hand_back(max(volunteer.jobs), row)


def outputs(world, kind):
    return [each for each in world.outputs if isinstance(each, kind)]


def assert_unharmed(world, name, bundles):
    worker = world.scheduler.workers[name]
    assert (worker.standing.withholding, worker.failures, worker.standing.banned, worker.load) == (
        0,
        0,
        None,
        0,
    )
    assert not outputs(world, Withheld) and not any(bundle.failed_on or bundle.avoid for bundle in bundles)


@pytest.mark.parametrize("options", [{}, {"spans": True}, {"streamed": True}, {"rows": 3}], ids=str)
def test_another_with_room_goes_on_at_once_from_its_tokens(world, options):
    a, bundles = world.join("a"), world.ask(1, tokens=100, **options)
    world.run(6.25)
    b = world.join("b")
    hand_back(a), world.finish(bundles, 4)
    assert [each[:2] for each in bundles[0].drafts[0].stretches] == [(0, "a"), (62, "b")]
    assert b.drawn == 38 * len(bundles[0].rows)
    assert_unharmed(world, "a", bundles)


def test_with_nobody_else_it_returns_to_the_same_however_often(world):
    a, bundles = world.join("a"), world.ask(1, tokens=200)
    for _ in range(12):
        world.run(1), hand_back(a)
    world.finish(bundles, 17)
    assert a.drawn == 200
    assert_unharmed(world, "a", bundles)


def test_a_bundles_other_rows_run_on_while_nobody_else_has_room(world):
    a, bundles = world.join("a"), world.ask(1, rows=3, tokens=50)
    world.run(1), hand_back(a, 2), world.finish(bundles, 9)
    assert (a.sizes, a.drawn) == ([3, 1], 150)
    assert_unharmed(world, "a", bundles)


def test_it_keeps_its_version_by_waiting_at_a_volunteer_that_drains():
    world = World(delay=0.1)
    a, others, bundles = world.join("a", size=2), world.ask(1, tokens=50), world.ask(1, tokens=50)
    world.run(2), world.publish("a")
    a.size = 1
    a.work(), hand_back(a), world.run(1)
    assert bundles[0].assignment and not world.answers(others)


def test_one_that_keeps_handing_a_rollout_back_does_not_get_it_while_another_could(world):
    a, bundles = world.join("a"), world.ask(1, tokens=100)
    world.run(0.1), world.join("b", size=1), world.run(0.1), world.ask(1, tokens=80), world.run(0.1)
    for _ in range(2):
        world.run(1), hand_back(a)
    assert world.finish(bundles, 20) == {"b": 1}
    assert_unharmed(world, "a", bundles)


def test_handing_back_to_have_a_rollout_drawn_afresh_counts_as_withholding(world):
    a, bundles = world.join("a"), world.ask(1, tokens=100)
    world.run(3), hand_back(a)
    world.publish("a"), world.finish(bundles, 12)
    assert outputs(world, Withheld) == [Withheld("a", 1)]


def test_so_does_handing_back_and_then_claiming_too_short_a_context(world):
    a, bundles = world.join("a"), world.ask(1, tokens=100)
    world.run(3), world.publish(), world.join("b")
    hand_back(a)
    a.context = 10
    a.work(), world.finish(bundles, 12)
    assert outputs(world, Withheld) == [Withheld("a", 1)]


@pytest.mark.parametrize("rows", [(1,), (0, 0)])
def test_handing_back_what_it_does_not_have_sets_a_volunteer_aside(world, rows):
    world.join("a", math.inf), world.ask(1), world.run(0.1)
    world.hear("a", HandedBack(1, rows))
    assert "did not have" in world.standings["a"].banned


def test_a_volunteer_whose_context_fits_is_filled_first_and_the_others_work_too(world):
    world.join("small", 0.05, context=50), world.join("large", size=2)
    world.run(0.1)
    bundles = [world.ask(1, tokens=100)[0] for _ in range(3)]
    world.run(0.1)
    assert [bundle.assignment.worker.id for bundle in bundles] == ["large", "large", "small"]
    assert world.finish(bundles, 20) == {"large": 3}
    assert [each[:2] for each in bundles[2].drafts[0].stretches] == [(0, "small"), (48, "large")]
    assert_unharmed(world, "small", bundles)


def test_a_fixed_batch_that_outgrows_a_context_starts_again_where_it_fits(world):
    small, bundles = world.join("small", context=50), world.ask(1, rows=2, tokens=100, alone=True)
    world.run(1), world.join("large")
    assert world.finish(bundles, 16) == {"large": 1}
    assert bundles[0].peers == {"large"} and small.sizes == [2]
    assert_unharmed(world, "small", bundles)


@pytest.mark.parametrize("context", [2, 50], ids=["the prompt", "the rollout"])
def test_it_fails_in_words_only_once_no_context_holds(world, context):
    world.join("a", context=context), world.join("b", context=min(context, 20)), world.run(0.1)
    (long,) = world.ask(1, tokens=100)
    world.run(7)
    (gave_up,) = outputs(world, GaveUp)
    assert gave_up.bundle is long and gave_up.refused and f"more than {context} tokens" in gave_up.reason
    assert long.length == context


@pytest.mark.parametrize("loads", [True, False])
def test_it_waits_a_while_for_a_volunteer_that_is_still_loading(world, loads):
    world.join("small", context=50), world.call("connected", Standing("large"))
    world.hear("large", Ready(0, 0))
    bundles = world.ask(1, tokens=100)
    world.run(100)
    assert not outputs(world, GaveUp) and "more than 50 tokens" in world.scheduler.obstacle(bundles[0])
    if loads:
        world.join("large"), world.finish(bundles, 6)
    world.run(210)
    assert len(outputs(world, GaveUp)) == (not loads)


def test_a_context_that_was_for_the_last_model_refuses_nothing(world, monkeypatch):
    a = world.join("a", context=2)
    monkeypatch.setattr(world.scheduler.state, "versions", lambda: Versions(world.head, world.head, str))
    world.run(0.1), world.publish("nobody")
    bundles = world.ask(1, tokens=100)
    world.run(30)
    assert not outputs(world, GaveUp)
    a.context, a.arrived = 1000, world.head
    a.work(), world.finish(bundles, 12)


class Cramped:
    """Draws each row's length as its next token, and has cache for so many tokens in all."""

    abilities = frozenset()

    def __init__(self, cache, context):
        self.cache, self.context, self.places, self.rows, self.added = cache, context, 8, {}, []

    def add(self, rows, is_fixed=False):
        assert all(len(row.prompt) + row.sampling.max_tokens <= self.context for row in rows.values())
        self.rows |= rows
        self.added += rows.values()

    def abort(self, number):
        self.rows.pop(number, None)

    def step(self):
        news = []
        for number, row in list(self.rows.items()):
            token = 10 + len(row.prompt)
            last = row.sampling.max_tokens == 1 or token in row.sampling.end_tokens
            news.append(Part.of(number, [token], [-1.0], last=last, version=1))
            self.rows.pop(number) if last else self.rows.update({number: row.after([token])})
        if sum(len(row.prompt) for row in self.rows.values()) > self.cache:
            del self.rows[youngest := max(self.rows)]
            news.append(Failure(youngest, Returned("full")))
            self.places = len(self.rows)
        return news


@pytest.fixture
def run(monkeypatch):
    language = SimpleNamespace(check=lambda _: None)
    monkeypatch.setattr(runner.Language, "of", lambda _: language)

    def run(engine, order):
        running = runner.Runner(engine, SimpleNamespace(tokens=0, rollouts=0))
        running.start(order, None)
        for _ in range(100):
            running.step()
        assert not (running.load or engine.rows)

    return run


def rows(*lengths, ends=(END,)):
    return [Row((1, 2), seed, Sampling(length, end_tokens=ends)) for seed, length in enumerate(lengths)]


def for_the_trainer(run, engine, asked, *, is_fixed=False):
    said, task = [], Task.of(1, 1, asked, 10.0, alone=is_fixed)
    reporter = Reporter(SigningKey(bytes(32)), said.append, lambda: None)
    order = TaskOrder(task, reporter.report)
    run(engine, order)
    assert not order.left
    return said


def tokens(said, row):
    parts = (p for each in said if isinstance(each, Results) for p in each.parts)
    return [token for part in parts if part.row == row for token in part.tokens]


def test_the_trainer_gets_a_rows_tokens_and_then_the_row_while_the_others_go_on(run):
    said = for_the_trainer(run, Cramped(14, 99), rows(10, 10))
    back = said.index(HandedBack(1, (1,)))
    assert tokens(said[:back], 1) == tokens(said, 1) == list(range(12, 18))
    assert tokens(said, 0) == list(range(12, 22)) and said[-1] == Ended(1)


@pytest.mark.parametrize("is_fixed", [False, True])
def test_a_row_that_fills_the_context_is_handed_back_and_never_cut(run, is_fixed):
    said = for_the_trainer(run, Cramped(99, 8), rows(50, 6), is_fixed=is_fixed)
    assert [each for each in said if isinstance(each, HandedBack | Ended)] == [HandedBack(1, (0,)), Ended(1)]


def test_the_nodes_own_client_sees_only_a_delay(run):
    reports, engine = [], Cramped(14, 99)
    run(engine, Order(lambda _: rows(10, 10), 1, reports.append))
    parts = [part for report in reports[:-1] for part in report]
    for row in (0, 1):
        assert [part.tokens[0] for part in parts if part.row == row] == list(range(12, 22))
    assert reports[-1] is None and engine.added[2:] == [rows(10, 10)[1].after(range(12, 18))]


@pytest.mark.parametrize(("end", "context", "fails"), [(17, 8, False), (18, 8, True), (17, 2, True)])
def test_the_nodes_own_client_gets_an_error_only_if_the_context_fills(run, end, context, fails):
    reports = []
    run(Cramped(99, context), Order(lambda _: rows(50, ends=(end,)), 1, reports.append))
    assert any(part.last for report in reports[:-1] for part in report) != fails
    assert isinstance(reports[-1], InputError) == fails
    assert not fails or f"context of {context} tokens" in str(reports[-1])


@pytest.fixture
def running(run):
    return runner.Runner(Cramped(99, 99), SimpleNamespace(tokens=0, rollouts=0))


@pytest.mark.parametrize(("first", "second"), [(False, False), (False, True), (True, False), (True, True)])
def test_a_fixed_batch_has_the_engine_to_itself(running, first, second):
    running.start(Order(lambda _: rows(2), 1, print, is_fixed=first), None)
    later = Order(lambda _: rows(2), 1, print, is_fixed=second)
    assert running.has_room_for(later) == (not (first or second))
    running.step(), running.step()
    assert running.has_room_for(later)


def test_rows_leave_the_engine_for_a_load_and_go_on_from_their_tokens(running):
    running.start(Order(lambda _: rows(5), 1, (reports := []).append, spans=True), None)
    running.step(), running.step(), running.recall()
    assert not running._engine.rows
    while running.load:
        running.step()
    assert [part.tokens[0] for report in reports[:-1] for part in report] == list(range(12, 17))
    assert running._engine.added[1:] == [rows(5)[0].after([12, 13])]
