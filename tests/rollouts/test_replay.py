"""Margins and the audit's rule, on an engine's real draws, without a swarm."""

import math
from dataclasses import replace

import pytest
import torch
from benchmark import cheats

from pulse_p2p.engines.drawing.sampling import Place, choose
from pulse_p2p.records.work import GUMBEL, Bias, Part, Row, Sampling
from pulse_p2p.rollouts.trainer.audit.margins import margins
from pulse_p2p.rollouts.trainer.audit.measuring import measure
from pulse_p2p.rollouts.trainer.audit.suspicion import WITH_EXPERTS, Suspicion, Thresholds
from pulse_p2p.rollouts.trainer.scheduling.drafts import Stretch
from tests.support.models import tiny_model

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
    return found.margins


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


def test_honest_work_buys_no_credit_and_one_log_probability_proves_nothing():
    suspicion, limits = Suspicion(), Thresholds()
    assert not suspicion.add([0.05] * 1000, [0.001] * 1000, limits) and not suspicion.is_watched(limits)
    assert not suspicion.add([math.inf], [0], limits) and suspicion.is_watched(limits)
    assert "log-probabilities" in suspicion.add([-0.3] * 11, [], limits)
    assert "seed" in Suspicion(1000).add([0] * 60, [0.1] * 60, limits)


def test_a_calibration_makes_room_for_what_it_has_seen_and_no_more():
    gaps, seen = [0.2] * 2000, [*[0.0] * 999, 5.0] * 2
    limits = Thresholds().calibrated(gaps, seen)
    assert Suspicion().add(gaps, seen, Thresholds()) and not Suspicion().add(gaps, seen, limits)
    assert Suspicion().add([0] * 9, [2.0] * 9, limits)
    assert WITH_EXPERTS.calibrated([0.0], [0.0]).margin_limit == WITH_EXPERTS.margin_limit
    assert Thresholds().calibrated(gaps, []).margin_limit == Thresholds().margin_limit
