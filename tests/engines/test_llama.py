"""The real llama.cpp against transformers. The conformance suite runs it in a real node too."""

import os
import signal

import numpy as np
import pytest
import torch

from pulse_p2p.engines.llama import engine as llama_engine
from pulse_p2p.engines.llama import plan
from pulse_p2p.errors import EngineError, Unservable
from tests.support.batching import alone, row
from tests.support.families import nudge
from tests.support.llama import KINDS, Followed, model_of, rope

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(plan, "_SLOT", 1500)
    monkeypatch.setattr(llama_engine, "_PIECE", 40)


def gaps(reference, drafts):
    parts = {each: draft.part() for each, draft in drafts.items()}
    assert all(len(part.tokens) == each.sampling.max_tokens for each, part in parts.items())
    found = (
        np.subtract(part.logprobs, alone(reference, each.prompt, part.tokens)) for each, part in parts.items()
    )
    return np.abs(np.concatenate([*found]))


@pytest.mark.parametrize(
    ("family", "is_fused"), [*((family, False) for family in KINDS), ("qwen3_moe", True)]
)
def test_a_family_computes_on_the_codes_and_takes_versions_in_place(tmp_path, family, is_fused):
    with Followed(tmp_path, model := model_of(family), is_fused=is_fused) as followed:
        followed.engine.copies = family in ("llama", "qwen2")  # as on a card
        assert followed.update() == "start"
        first, pid = followed.reference(), followed.engine.process.pid
        assert np.median(gaps(first, followed.draw())) < 0.02
        for _ in range(2):
            nudge(model, 0.1)  # by enough to renew many scales
            followed.publish()
            followed.swarm.settle()
        via, drafts = followed.update(), followed.draw()
        assert np.median(gaps(followed.reference(), drafts)) < 0.02 < 0.2 < np.median(gaps(first, drafts))
        assert (via, followed.engine.process.pid) == ("sparse", pid)


@pytest.mark.parametrize(("dtype", "by_rows"), [(torch.float32, False), (torch.float16, True)])
def test_weights_that_are_not_on_its_grid_are_served_as_they_are(tmp_path, dtype, by_rows):
    with Followed(tmp_path, model := model_of("llama"), dtype, grid=by_rows, by_rows=by_rows) as followed:
        followed.update()
        nudge(model)
        followed.publish()
        assert followed.update() == "sparse"
        assert gaps(followed.reference(), followed.draw()).max() < 0.02


def test_rows_share_a_small_cache_and_prompts_are_scored(tmp_path, monkeypatch):
    monkeypatch.setattr(llama_engine, "free_memory", lambda: 0)
    monkeypatch.setattr("pulse_p2p.engines.batching.batcher._GROWTH", 1)
    with Followed(tmp_path, model_of("llama"), torch.float32, grid=False) as followed:
        followed.update()
        reference, cells, handed_back = followed.reference(), followed.engine._batcher.reader, []
        assert cells.spare() == 256
        followed.draw({row(100, 20, seed, first=0): 0 for seed in range(4)}, handed_back=handed_back)
        assert not handed_back  # their prompt is held once
        drafts = followed.draw({row(50, 70, seed): 0 for seed in range(4)}, handed_back=handed_back)
        assert handed_back and gaps(reference, drafts).max() < 0.02
        drafts = followed.draw({row(100, 3, seed, prompt_logprobs=0): seed for seed in range(3)})
        for each, draft in drafts.items():
            expected = alone(reference, each.prompt[:1], each.prompt[1:])
            assert draft.part().prompt.logprobs == pytest.approx(expected, abs=0.02)
        assert gaps(reference, drafts).max() < 0.02 and cells.spare() == 256


def test_damage_or_a_crash_inside_it_costs_a_load(tmp_path, caplog):
    with Followed(tmp_path, model := model_of("qwen2")) as followed:
        followed.update()
        for name, value in (("model.layers.1.mlp.up_proj.weight", np.uint8(128)), ("#scales", np.uint16(1))):
            followed.engine.process.call("write", [(name, np.array([700]), np.array([value]))])
            followed.publish()
            assert followed.update() == "reload"
            assert f"its {name} differs from the trainer's" in caplog.text
        os.kill(followed.engine.process.pid, signal.SIGSEGV)
        with pytest.raises(EngineError, match="signal 11"):
            followed.draw()
        nudge(model)
        followed.publish()
        assert followed.update() == "start"
        assert np.median(gaps(followed.reference(), followed.draw())) < 0.02


@pytest.mark.parametrize(
    ("family", "settings", "words"),
    [
        ("gemma2", {}, "this family"),
        ("llama", {"hidden_act": "gelu"}, "activation"),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}, "sliding"),
        ("qwen3", rope("yarn", attention_factor=2.0), "YaRN"),
        ("qwen3", {"attention_bias": True}, "biases"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "dense layers"),
        ("qwen3_moe", {"norm_topk_prob": False}, "normalised"),
    ],
)
def test_what_it_would_compute_differently_is_refused_from_the_records_alone(
    tmp_path, family, settings, words
):
    with Followed(tmp_path, model_of(family, **settings)) as followed, pytest.raises(Unservable) as caught:
        followed.engine.admit(followed.swarm.trainer.author.last)
    assert words in str(caught.value) and "--engine transformers" in str(caught.value)
