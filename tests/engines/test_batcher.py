"""Rows come and go in the transformers engine, and each is drawn as if it were alone."""

import copy
from collections import defaultdict

import pytest
import torch

from pulse_p2p.engines.hf import batcher as hf_batcher
from pulse_p2p.engines.hf.batcher import Batcher
from pulse_p2p.engines.hf.caches import Traits
from pulse_p2p.engines.hf.decoder import Decoder, logits_in_pieces
from pulse_p2p.records.work import GUMBEL, Failure, Row, Sampling
from pulse_p2p.rollouts.audit.replaying import measure
from pulse_p2p.rollouts.messages import PackedPart
from pulse_p2p.rollouts.scheduling.drafts import Draft
from tests.support.families import FAMILIES, family_model, nudge
from tests.support.models import tiny_model


def row(length, tokens, seed=0):
    return Row(tuple(range(40 + seed, 40 + seed + length)), seed, Sampling(max_tokens=tokens))


def batcher_of(model, most=8):
    with torch.inference_mode():
        return Batcher(model, Traits.of(model), most)


def run(batcher, arrivals, before_step=lambda step: 1):
    """`arrivals` has each row's first step, and `before_step` gives the version. Returns drafts or errors."""
    found, step = defaultdict(Draft), 0
    while step <= max(arrivals.values()) or not batcher.is_empty:
        for number, (each, arrival) in enumerate(arrivals.items()):
            if arrival == step:
                batcher.add(number, each)
        version, step = before_step(step), step + 1
        for part in batcher.step():
            if isinstance(part, Failure):
                found[part.row] = part.error
            else:
                found[part.row].add(PackedPart.of(part), "a", version, is_first=False, noise=GUMBEL)
        assert step < 500
    return {each: found[number] for number, each in enumerate(arrivals)}


@torch.no_grad()
def assert_as_alone(model, drafts):
    for each, draft in drafts.items():
        part = draft.part()
        assert len(part.tokens) == each.sampling.max_tokens
        expected = torch.cat([*logits_in_pieces(model, each.prompt, part.tokens)]).log_softmax(-1)
        assert part.logprobs == pytest.approx(expected[range(draft.count), part.tokens].tolist(), abs=1e-3)


STAGGERED = {row(3, 24): 0, row(30, 5, 1): 0, row(1, 9, 2): 2, row(12, 14, 3): 7, row(40, 3, 4): 13}


@pytest.mark.parametrize("padding", [0, 1000])
@pytest.mark.parametrize("family", FAMILIES)
def test_rows_that_come_and_go_do_not_disturb_each_other(family, padding, monkeypatch):
    monkeypatch.setitem(hf_batcher._PADDING, "cpu", padding)
    batcher = batcher_of(model := family_model(family).eval())
    assert batcher._traits.runs_together == (family != "deepseek_v3")  # it expands its cache at each step
    assert_as_alone(model, run(batcher, STAGGERED))


@pytest.mark.parametrize("family", FAMILIES)
def test_an_audit_agrees_with_rows_that_kept_their_caches_across_versions(family):
    batcher, models = batcher_of(model := family_model(family).eval()), {}

    def update(step):
        if step in (0, 4, 5, 15):
            nudge(model)
            models[len(models) + 1] = copy.deepcopy(model)
        return len(models)

    drafts = run(batcher, STAGGERED, update)
    assert drafts[row(3, 24)].versions()[3:6] == [1, 2, 3]
    for each, draft in drafts.items():
        found = list(measure(models.get, each, draft.part(), draft.stretches))
        assert [gap for some in found for gap in some.gaps] == pytest.approx([0] * draft.count, abs=1e-3)
        assert [m for some in found for m in some.margins] == pytest.approx([0] * draft.count, abs=1e-3)


def test_rows_wait_for_memory_and_are_put_back_with_their_tokens(monkeypatch):
    batcher, held = batcher_of(model := tiny_model().eval()), []
    rows = {row(4, 60, seed): 0 for seed in range(6)}
    expected = run(batcher_of(model), rows)

    def shrink(step):
        room = batcher._traits.nbytes(2 if 30 <= step < 58 else 4, 80)
        monkeypatch.setattr(batcher, "_room", lambda: room)
        held.append((len(batcher._running()), batcher.places))
        return 1

    drafts = run(batcher, rows, shrink)
    assert (held[20], held[55]) == ((4, 4), (2, 2))
    assert_as_alone(model, drafts)
    assert [each.part().tokens for each in drafts.values()] == [e.part().tokens for e in expected.values()]


def test_a_device_that_runs_out_gets_fewer_rows_and_only_what_never_fits_fails(monkeypatch):
    batcher, real = batcher_of(model := tiny_model().eval()), Decoder.run

    def limited(decoder, tokens, *arguments, **options):
        if tokens.numel() > 50:
            raise torch.OutOfMemoryError
        return real(decoder, tokens, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Decoder, "run", limited)
        drafts = run(batcher, {row(20, 6, seed): 0 for seed in range(5)} | {row(60, 6): 1})
    assert "does not fit in this machine's memory" in str(drafts.pop(row(60, 6)))
    assert_as_alone(model, drafts)


@torch.no_grad()
def test_a_decoder_may_be_given_its_prompts_as_the_first_tokens():
    model, tokens = tiny_model().eval(), torch.tensor([[1, 2, 3], [4, 5, 6]])
    (decoder := Decoder(model)).next_logits(tokens[:, :2])
    torch.testing.assert_close(decoder.next_logits(tokens[:, 2:]), model(input_ids=tokens).logits[:, -1])
