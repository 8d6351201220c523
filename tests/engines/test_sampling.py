"""A draw is an exact sample of what the settings leave."""

import pytest
import torch

import cuda_ops
from pulse_p2p.engines import noise
from pulse_p2p.engines.sampling import Place, choose, scores_of
from pulse_p2p.records.work import Sampling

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
