"""A draw is an exact sample of what the settings leave."""

import math

import pytest
import torch

import cuda_ops
from pulse_p2p.engines.drawing import noise, ranking
from pulse_p2p.engines.drawing.sampling import Place, choose, scores_of
from pulse_p2p.records.work import GUMBEL, Sampling
from pulse_p2p.rollouts.trainer.audit import margins

ODDS = torch.tensor([0.05, 0.4, 0.02, 0.3, 0.08, 0.15])


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({}, range(6)),
        ({"temperature": 0.5}, range(6)),
        ({"top_k": 3}, [1, 3, 5]),
        ({"top_p": 0.71}, [1, 3, 5]),
        ({"top_k": 3, "top_p": 0.8}, [1, 3]),  # of what top_k has left
        ({"min_p": 0.19}, [1, 3, 4, 5]),
        ({"top_p": 1e-50}, [1]),
    ],
)
def test_tokens_come_as_often_as_they_should(settings, kept):
    sampling, count = Sampling(1, **settings), 8000
    places = [Place(n % 80, (), 0, 1 + n // 80) for n in range(count)]  # neighbouring seeds and positions
    tokens = choose(scores_of(ODDS.log().expand(count, -1), sampling, places), sampling, places)
    odds = torch.zeros(6).index_fill(0, torch.tensor(kept), 1) * ODDS ** (1 / sampling.temperature)
    assert set(tokens.tolist()) == set(kept)
    assert (tokens.bincount(minlength=6) / count).tolist() == pytest.approx(
        (odds / odds.sum()).tolist(), abs=0.02
    )


@pytest.mark.parametrize("spread", [0, 1, 4])
def test_skipping_hopeless_tokens_changes_no_draw(spread):
    scores = spread * torch.randn(200, 5000, generator=torch.Generator().manual_seed(0))
    scores[:20, :4990] = scores[20:40, 10:] = -torch.inf  # as truncation leaves them
    seeds, positions = range(2**62, 2**62 + 200), range(200)
    assert torch.equal(noise.draw(scores, seeds, positions), cuda_ops.gumbel_argmax(scores, seeds, positions))


TRUNCATIONS = [{"top_p": 0.95}, {"top_p": 0.3001}, {"top_k": 40, "top_p": 0.6}, {"min_p": 0.05, "top_p": 0.9}]


def tied_scores(spread):
    return (spread * torch.randn(100, 3000, generator=torch.Generator().manual_seed(0))).mul(4).round() / 4


@pytest.mark.parametrize("spread", [0, 1, 4])
@pytest.mark.parametrize("settings", TRUNCATIONS, ids=str)
def test_truncation_draws_what_a_sort_of_the_whole_vocabulary_would(settings, spread):
    scores, sampling, places = (
        tied_scores(spread),
        Sampling(1, **settings),
        [Place(n, (), 0, 1) for n in range(100)],
    )
    ranked, order = scores.double().sort(descending=True, stable=True)
    ranked[ranked < ranked[:, :1] + math.log(sampling.min_p or 1e-300)] = -math.inf
    ranked[ranked < ranked[:, [sampling.top_k - 1]]] = -math.inf
    ranked[(weights := ranked.softmax(-1)).cumsum(-1) - weights > sampling.top_p] = -math.inf
    expected = noise.draw(scores.scatter(1, order, ranked.float()), range(100), [0] * 100)
    assert torch.equal(choose(scores, sampling, places), expected)


def test_a_gpus_way_to_weigh_what_is_ahead_is_the_cpus():
    scores, tokens = tied_scores(1), torch.arange(0, 3000, 30)
    found = ranking.share_ahead(scores, [*range(100)], tokens)
    torch.testing.assert_close(found, (scores.softmax(-1) * ranking.are_ahead(scores, tokens)).sum(-1))


@pytest.mark.parametrize("settings", [*TRUNCATIONS, {"top_k": 5}, {"min_p": 0.2}], ids=str)
def test_a_margin_needs_only_the_first_ranks(settings, monkeypatch):
    scores, sampling, places = (
        tied_scores(4),
        Sampling(1, **settings),
        [Place(n, (), 0, 1) for n in range(100)],
    )
    tokens, found = scores.argsort(descending=True)[range(100), torch.arange(100) // 3].tolist(), []
    for ranks in (2, 3000):
        monkeypatch.setattr(margins, "_FIRST_RANKS", ranks)
        found.append(margins.margins(scores, sampling, places, tokens, GUMBEL))
    assert found[0] == pytest.approx(found[1], abs=1e-4) and max(found[0]) > 1
