"""Margins and the audit's rule, on an engine's real draws, without a swarm."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest
import torch
from benchmark import cheats

from pulse_p2p.engines.drawing.sampling import Place, choose
from pulse_p2p.records.work import GUMBEL, Bias, Part, Row, Sampling
from pulse_p2p.rollouts.trainer.audit.margins import margins
from pulse_p2p.rollouts.trainer.audit.measuring import measure
from pulse_p2p.rollouts.trainer.audit.picking import Picker
from pulse_p2p.rollouts.trainer.audit.record import Record, settle
from pulse_p2p.rollouts.trainer.audit.suspicion import (
    GAPS,
    MARGINS,
    Fault,
    Reading,
    Scores,
    Thresholds,
    judge,
)
from pulse_p2p.rollouts.trainer.scheduling.drafts import Stretch
from tests.support.models import tiny_model

LIMITS = Thresholds()
SETTINGS = [
    {},
    {"temperature": 0},
    {"temperature": 0.6, "top_p": 0.7},
    {"top_k": 4, "top_p": 0.8},
    {"min_p": 0.2},
    {"repetition_penalty": 1.5, "presence_penalty": -4.0, "frequency_penalty": 0.4},
    {"min_tokens": 9, "early_ends": (7,), "logit_bias": (Bias(7, 6.0),)},
]


def margins_of(model, row, part):
    (found,) = measure(lambda _: model, row, part, [Stretch(0, "a", 1, True, GUMBEL)])
    return found.reading.margins


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_a_rollout_replays_under_its_own_settings_alone_also_if_another_goes_on_with_it(settings):
    draw, row = cheats.by_transformers(model := tiny_model(), 4), Row((40, 41), 5, Sampling(40, **settings))
    ((_, whole),) = draw([row])
    ((_, rest),) = draw([row.after(whole.tokens[:6])])
    assert rest.tokens == whole.tokens[6:]
    assert max(margins_of(model, row, whole)) < 1e-3
    other = replace(row, sampling=Sampling(40)) if settings else replace(row, seed=6)
    assert max(margins_of(model, other, whole)) > 1


@pytest.mark.parametrize("settings", SETTINGS[:5], ids=str)
def test_an_error_in_the_scores_never_makes_a_margin_of_more_than_twice_itself(settings):
    """Wherever it falls at the edge of truncation. Few tokens make that happen often."""
    random, sampling = torch.Generator().manual_seed(0), Sampling(1, **settings)
    scores, places = torch.randn(3000, 6, generator=random), [Place(n, (), 0, 1) for n in range(3000)]
    tokens = choose(scores + 0.1 * (2 * torch.rand(3000, 6, generator=random) - 1), sampling, places).tolist()
    found = margins(scores, sampling, places, tokens, GUMBEL)
    assert 0.05 < max(found) <= 0.2 and sum(map(bool, found)) > 30


def test_a_token_that_truncation_cuts_has_a_margin_however_lucky_it_is():
    scores, sampling = torch.tensor([[3.0, 2.0, -2.0]]), Sampling(1, top_k=2)
    assert min(margins(scores, sampling, [Place(n, (), 0, 1)], [2], GUMBEL)[0] for n in range(300)) == 4


def test_a_forced_token_shows_in_its_own_place():
    ((row, part),) = cheats.by_transformers(model := tiny_model(), 1)([Row((40, 41), 5, Sampling(9))])
    found = margins_of(model, row, Part.of(0, [*part.tokens[:5], 256], [0.0] * 6))
    assert max(found[:5]) == 0 and found[5] > 3


def reading(gaps, margins=0.0, logprobs=0.0):
    return Reading(*np.broadcast_arrays(np.array(gaps, float), margins), np.full((len(gaps), 1), logprobs))


def test_honest_work_buys_no_credit_and_only_a_wild_log_probability_fails_alone():
    clean = judge(Scores(), LIMITS, reading([0.05] * 1000, 0.001))
    scores = judge(clean, LIMITS, reading([0] * 299 + [-9]))
    assert clean == pytest.approx((0, 0)) and scores.is_high(LIMITS)
    assert judge(scores, LIMITS, reading([-0.3] * 300)) == Fault(GAPS, 10)
    assert judge(Scores(), LIMITS, reading([0] * 299 + [-11])) == Fault(GAPS, 299)
    assert judge(Scores(), LIMITS, reading([0] * 60, 0.1)).kind == MARGINS


def test_short_rollouts_get_little_room_and_failing_wins_none_back():
    assert judge(Scores(), LIMITS, reading([0], 0.7)) == Fault(MARGINS, 0)
    record, passes = Record(), 0
    for _ in range(40):
        if isinstance(found := judge(record.scores, LIMITS, reading([0], 0.5)), Fault):
            failed(record, fault=found)
        else:
            record.passed(ROW, found, 1, 3)
            passes += 1
    assert passes == 6


def test_what_the_trainers_two_precisions_differ_by_is_forgiven():
    first = reading([0.4] * 99)
    found = [judge(Scores(), LIMITS, first, reading([0.4] * 99, logprobs=off)) for off in (0.3, 0.1, 0.01)]
    assert found[0] == (0, 0) and [fault.is_plain for fault in found[1:]] == [False, True]


ROW, PLAIN = Row((1, 2), 0, Sampling(9)), Fault(GAPS, 5, is_plain=True)


def failed(record, row=ROW, fault=PLAIN, peer="a"):
    return record.failed(peer, row, fault, "")


def with_a_record(engine="vllm"):
    (record := Record(engine)).passed(ROW, Scores(), 9, 11)
    return record


@pytest.mark.parametrize(
    ("record", "row", "fault", "witness", "is_evidence"),
    [
        (Record("vllm"), ROW, PLAIN, "vllm", True),
        (Record("vllm"), ROW, Fault(GAPS, 5), "vllm", False),
        (Record("vllm"), ROW, PLAIN, "transformers", False),
        (with_a_record(), ROW, PLAIN, "transformers", True),
        (with_a_record(), ROW, PLAIN._replace(place=500), "transformers", False),
        (with_a_record(), replace(ROW, sampling=Sampling(9, top_k=2)), PLAIN, "transformers", False),
    ],
    ids=["its engine passes", "rounding", "its engine", "it has passed", "not so long", "not those settings"],
)
def test_a_doubt_is_evidence_only_if_nothing_else_explains_it(record, row, fault, witness, is_evidence):
    doubts = [failed(record, row, fault), failed(record, row, fault)]
    assert not settle(doubts, {"a"}, {record.engine})
    assert [len(settle(doubts, {"b"}, {witness})) for _ in range(2)] == [is_evidence, 0]


def test_a_volunteer_alone_is_judged_by_its_own_record():
    def twice(record, row=ROW, fault=PLAIN):
        return len(record.settle_alone([failed(record, row, fault), failed(record, row, fault)]))

    chosen = PLAIN._replace(kind=MARGINS)
    assert [twice(Record(engine), fault=chosen) for engine in ("transformers", "vllm")] == [1, 0]
    record = with_a_record()
    assert (twice(Record("transformers")), twice(record)) == (0, 1)
    assert not record.settle_alone([failed(record, peer="b"), failed(record), failed(record)])
    record = with_a_record()
    assert [twice(record, replace(ROW, prompt=(n,))) for n in range(9)] == [0] * 7 + [1, 1]
    assert [record.is_proved() for _ in range(3)] == [False, False, True]


def test_picks_are_spread_evenly_and_give_way_to_the_budget_unless_the_share_is_the_users():
    def picks(share, backlog):
        picker, record = Picker(share, Random(0)), Record(trusted=999)
        picker.timed(100, 1.0)
        picker.waiting = 100 * backlog
        return [(n, tokens) for n in range(4000) if (tokens := picker.pick([record], 1000))]

    places, lengths = zip(*picks(None, 9), strict=True)
    assert 10 < min(np.diff(places)) < max(np.diff(places)) < 32 and set(lengths) == {1000}
    places, lengths = zip(*picks(None, 20), strict=True)
    assert 40 < len(places) < 60 and 250 <= min(lengths) < 300 and max(lengths) == 1000
    assert picks(1, 10**6) == [(n, 1000) for n in range(4000)] and 390 < len(picks(0.1, 10**6)) < 410
