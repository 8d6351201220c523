"""Rows come and go in the transformers engine, and each is drawn as if it were alone."""

import copy
import platform
from dataclasses import replace

import peft
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from pulse_p2p.engines.hf import batcher as batching
from pulse_p2p.engines.hf import decoder, products, readers, room
from pulse_p2p.engines.hf.batcher import Batcher
from pulse_p2p.engines.hf.decoder import Decoder, logits_in_pieces
from pulse_p2p.engines.hf.readers import Apart, Together, WithPadding
from pulse_p2p.errors import EngineError
from pulse_p2p.rollouts.trainer.audit.measuring import measure
from pulse_p2p.rollouts.trainer.scheduling.drafts import Stretch
from tests.support.batching import STAGGERED, alone, assert_as_alone, row, run
from tests.support.families import (
    FAMILIES,
    HAS_NEW_TRANSFORMERS,
    LATENT,
    ROUTED,
    SHAPE,
    TEXT,
    family_model,
    needs_new_transformers,
    nudge,
)
from tests.support.models import tiny_model

WINDOW = TEXT | {"sliding_window": 8}
# Each takes a way that no family in the manual does.
ODD = {
    "gemma2": (Together, WINDOW | {"attn_logit_softcapping": 0.5}),
    "gemma4_text": (
        Together,  # with layers that share their keys, and heads of two widths
        WINDOW
        | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
        | {"num_kv_shared_layers": 2, "global_head_dim": 32, "vocab_size_per_layer_input": 272},
    ),
    "olmoe": (Together, WINDOW | {"num_experts": 4, "num_experts_per_tok": 2}),  # which ignores that window
    "mamba": (Together, SHAPE),  # which cannot go on from its state with a piece
    "bloom": (WithPadding, SHAPE),
    "llama4_text": (WithPadding, TEXT | {"attention_chunk_size": 16, "intermediate_size_mlp": 64}),
    "deepseek_v32": (Apart, SHAPE | ROUTED | LATENT | {"num_key_value_heads": 4, "index_topk": 16}),
}


@pytest.fixture(autouse=True)
def short_pieces(monkeypatch):
    monkeypatch.setattr(batching, "_CPU_PIECE", 40)
    monkeypatch.setattr(decoder, "_PIECE_TOKENS", 24)


def with_room(monkeypatch, batcher, rows, length):
    room_bytes = rows * batcher.reader.store.cost(0, length, 1)
    monkeypatch.setattr(room, "free_memory", lambda: 1e12)
    monkeypatch.setattr(batcher.reader.store._room, "bytes", lambda *_: room_bytes)
    monkeypatch.setattr(batcher, "_backend", replace(batcher._backend, row_cost=1))


@pytest.mark.parametrize(
    ("family", "has_kernel"),
    [
        *((family, True) for family in FAMILIES),
        *((family, False) for family in ("gpt_oss", "gemma3", "qwen3_5")),
    ],
)
def test_rows_that_come_and_go_do_not_disturb_each_other(family, has_kernel, monkeypatch):
    if not has_kernel:
        monkeypatch.setattr(readers, "_kernel_for", lambda *_: None)
    batcher = Batcher(model := family_model(family), 8)
    assert_as_alone(model, run(batcher, STAGGERED))
    if HAS_NEW_TRANSFORMERS:
        assert type(batcher.reader) is (WithPadding if family == "deepseek_v3" else Together)
        assert not batcher.reader.store._users[1:].any()


@pytest.mark.parametrize("family", ODD)
def test_other_families_get_the_quickest_way_that_is_right_for_them(family):
    torch.manual_seed(0)
    kind, settings = ODD[family]
    if not HAS_NEW_TRANSFORMERS and family not in transformers.CONFIG_MAPPING:
        pytest.skip("this release of transformers lacks it")
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **settings)
    )
    batcher = Batcher(model.eval(), 8)
    assert type(batcher.reader) is kind or not HAS_NEW_TRANSFORMERS
    assert_as_alone(model, drafts := run(batcher, STAGGERED))
    for each, draft in drafts.items():
        (found,) = measure(lambda _: model, each, draft.part(), draft.stretches)
        assert max(map(abs, found.reading.gaps)) < 1e-3


def test_a_way_that_gives_other_numbers_is_not_taken(monkeypatch):
    monkeypatch.setattr(readers, "_kernel_for", lambda *_: lambda query, *_: torch.zeros_like(query))
    batcher = Batcher(model := tiny_model(), 8)
    assert type(batcher.reader) is WithPadding
    assert_as_alone(model, run(batcher, STAGGERED))


@pytest.mark.parametrize("family", FAMILIES)
def test_an_audit_agrees_with_rows_that_kept_their_caches_across_versions(family):
    batcher, models = Batcher(model := family_model(family), 8), {}

    def update(step):
        if step in (0, 4, 5, 15, 17):  # at 4 and 17, a prompt is half read
            nudge(model)
            batcher.note_update()
            models[len(models) + 1] = copy.deepcopy(model)
        return len(models)

    drafts = run(batcher, STAGGERED, update)
    assert drafts[row(3, 24)].versions()[3:6] == [1, 2, 3]
    for each, draft in drafts.items():
        found = list(measure(models.get, each, draft.part(), draft.stretches))
        assert [gap for some in found for gap in some.reading.gaps] == pytest.approx(
            [0] * draft.count, abs=1e-3
        )
        assert [m for some in found for m in some.reading.margins] == pytest.approx(
            [0] * draft.count, abs=1e-3
        )


@pytest.mark.parametrize("settings", [{}, {"prompt_logprobs": 1}])
def test_a_long_prompt_is_read_between_the_tokens_of_others(settings):
    (batcher := Batcher(model := tiny_model(), 8)).add(0, row(3, 50))
    batcher.step()
    batcher.add(1, long := row(120, 1, **settings))
    steps = []
    while not steps or len(steps[-1]) == 1:
        steps.append(batcher.step())
    assert len(steps) >= 3 * (1 + len(settings)) and all(step[0].row == 0 for step in steps)
    if settings:
        ((_, reading),) = measure(lambda _: model, long, steps[-1][1], [Stretch(0, "a", 1, True)])
        assert len(reading.gaps) == 120 and abs(reading.gaps).max() < 1e-4
        assert steps[-1][1].prompt.logprobs == pytest.approx(
            alone(model, long.prompt[:1], long.prompt[1:]), abs=1e-3
        )


def test_a_long_prompt_is_read_although_every_step_brings_a_version():
    batcher = Batcher(model := tiny_model(), 8)
    assert_as_alone(
        model, run(batcher, {row(120, 2, prompt_logprobs=0): 0}, lambda _: batcher.note_update() or 1)
    )


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if isinstance(result, torch.Tensor) and result.is_floating_point() and not function.is_view:
            self.elements = max(self.elements, result.numel() * (not function._schema.is_mutable))
        return result


@pytest.mark.parametrize("family", ["gpt_oss", "gemma3", "deepseek_v3"])
def test_memory_grows_no_faster_than_a_prompt(family):
    model = family_model(family)
    model.config.get_text_config().max_position_embeddings = 2000
    batcher, largest = Batcher(model, 8), []
    for length in (100, 400):
        with Largest() as mode:
            drafts = run(batcher, {(long := row(length, 2, prompt_logprobs=0)): 0})
            list(measure(lambda _: model, long, drafts[long].part(), drafts[long].stretches))
        largest.append(mode.elements)
    assert largest[1] <= 5 * largest[0]


@needs_new_transformers
def test_a_step_writes_the_cache_in_place():
    (batcher := Batcher(tiny_model(), 8)).add(0, row(100, 20))
    while not batcher.step():
        pass
    memory = batcher.reader.store.memory
    with Largest() as mode:
        batcher.step()
    assert mode.elements == 257 and batcher.reader.store.memory is memory  # the logits


@needs_new_transformers
def test_rollouts_share_their_prompts_pages_and_give_back_what_leaves_a_window():
    batcher = Batcher(family_model("gpt_oss"), 8)  # one layer of each kind
    for seed in range(4):
        batcher.add(seed, row(100, 20, seed, first=0))
    while not batcher.step():
        pass
    assert batcher.reader.store._used == (3 + 4) + (1 + 4)


def test_rows_wait_for_memory_and_the_youngest_are_handed_back_at_once(monkeypatch):
    batcher, held, handed_back = Batcher(model := tiny_model(), 8), [], []
    rows = {row(4, 60, seed): 0 for seed in range(6)}
    expected = run(Batcher(model, 8), rows)
    with_room(monkeypatch, batcher, 4, 64)

    def shrink(step):
        with_room(monkeypatch, batcher, 2 if 30 <= step < 58 else 4, 64)
        held.append((len(batcher._running()), batcher.places))
        return 1

    drafts = run(batcher, rows, shrink, handed_back)
    assert (held[20], held[55]) == ((4, 4), (2, 2)) and handed_back == [(30, 2), (30, 3)]
    assert_as_alone(model, drafts)
    assert [each.part().tokens for each in drafts.values()] == [e.part().tokens for e in expected.values()]


def test_the_context_is_what_fits_and_a_longer_row_fails_alone(monkeypatch):
    batcher = Batcher(model := tiny_model(), 8)
    assert batcher.context == 128
    with_room(monkeypatch, batcher, 1, 64)
    assert batcher.context == 64
    drafts = run(batcher, {row(65, 2): 0, row(60, 9, 1): 0, row(60, 5, 2): 0})
    assert all("does not fit in this machine's memory" in str(drafts.pop(each)) for each in [*drafts][:2])
    assert_as_alone(model, drafts)


def test_a_fixed_batch_runs_whole_or_not_at_all(monkeypatch):
    batcher = Batcher(tiny_model(), 2)
    for rooms in (5, 4):
        with_room(monkeypatch, batcher, rooms, 32)
        for seed in range(5):
            batcher.add(seed, row(2, 1, seed), is_fixed=True)
        if rooms == 5:
            assert len(batcher.step()) == 5
    with pytest.raises(EngineError, match="A batch of 5"):
        batcher.step()


@needs_new_transformers
@pytest.mark.parametrize("most", [25, 3])
def test_a_device_that_runs_out_gets_less_at_once_and_only_what_never_fits_fails(monkeypatch, most):
    batcher, read = Batcher(model := tiny_model(), 8), Together.read

    def limited(reader, pieces):
        if sum(len(piece.tokens) for piece in pieces) > most:
            raise torch.OutOfMemoryError
        return read(reader, pieces)

    monkeypatch.setattr(Together, "read", limited)
    drafts = run(batcher, {row(2, 6, seed): 0 for seed in range(5)} | {row(60, 6): 1}, handed_back=[])
    if most == 3:
        assert "does not fit in this machine's memory" in str(drafts.pop(row(60, 6)))
    assert_as_alone(model, drafts)


def test_a_row_that_diverges_leaves_nothing_in_the_pages_of_the_next(monkeypatch):
    monkeypatch.setattr(readers, "_kernel_for", lambda *_: None)
    batcher = Batcher(model := tiny_model(tied=False), 8)
    model.model.embed_tokens.weight.data[41] = torch.nan
    assert "not finite" in str(*run(batcher, {row(30, 2): 0}).values())
    assert_as_alone(model, run(batcher, {row(2, 2, 5): 0, row(9, 2, 6): 0}))


@pytest.mark.parametrize(
    ("kernel", "shares"), [("5.15.1-microsoft-standard-WSL2", [0.725]), ("6.1.0-amd64", [])]
)
def test_under_wsl_torch_may_take_only_what_the_card_has_free(monkeypatch, kernel, shares):
    found, gib = [], 1 << 30
    monkeypatch.setattr(platform, "release", lambda: kernel)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (1.5 * gib, 10 * gib))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 6 * gib)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda share, _: found.append(share))
    room.confine(torch.device("cuda:0"))
    assert found == shares


@torch.no_grad()
def test_a_decoder_may_be_given_its_prompts_as_the_first_tokens():
    model, tokens = tiny_model().eval(), torch.tensor([[1, 2, 3], [4, 5, 6]])
    (own := Decoder(model)).next_logits(tokens[:, :2])
    torch.testing.assert_close(own.next_logits(tokens[:, 2:]), model(input_ids=tokens).logits[:, -1])


@torch.no_grad()
def test_a_trainers_own_module_is_read_through_its_wrapper_and_whatever_else_it_puts_out():
    model = family_model("mixtral", output_router_logits=True)
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    )
    prompt, tokens = range(30), [*range(50, 90)]
    found = torch.cat([*logits_in_pieces(model, prompt, tokens)]).log_softmax(-1)[range(40), tokens]
    assert found.tolist() == pytest.approx(alone(model, prompt, tokens), abs=1e-3)


def test_without_bf16_instructions_products_go_through_fp32_and_are_rounded_once(monkeypatch):
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: False)
    monkeypatch.setattr(products, "_SLICE", 30_000)
    linear, rows = torch.nn.Linear(256, 300).bfloat16(), torch.randn(2, 5, 256).bfloat16()
    exact = copy.deepcopy(linear).double()(rows.double())
    products.quicken(linear)
    for given, wanted in ((rows, exact), (rows[0, 0], exact[0, 0])):
        assert linear(given).dtype == torch.bfloat16
        torch.testing.assert_close(linear(given).double(), wanted, rtol=2**-8, atol=1e-5)
    assert "forward" in vars(linear) or not torch.backends.mkldnn.is_available()
