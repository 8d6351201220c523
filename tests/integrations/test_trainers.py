"""Trainers of each kind publish, and learn from what volunteers generate."""

import os
import re
import runpy
import subprocess
import sys

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import pulse_p2p
from pulse_p2p.checkpoints.trained import open_trained
from pulse_p2p.engines.hf.batcher import Batcher
from pulse_p2p.nodes.trainer.publisher import parts_of
from pulse_p2p.records.work import Part, Row, Sampling
from tests import ROOT
from tests.support import forks
from tests.support.models import (
    cold_load,
    logits,
    logprobs_of,
    tiny_model,
    tiny_tokenizer,
    train,
)
from tests.support.nodes import LONG, LOOPBACK, eventually, serving
from tests.support.weights import assert_same

pytestmark = pytest.mark.slow

PROMPT = [40, 41, 42, 43]


def in_bf16(model):
    return {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}


def reinforce(generate):
    """Five steps. Returns every rollout, and the fp32 weights."""
    model, seen = tiny_model(), []
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    for step in range(5):
        prompts = [[10 + step, *range(20, 21 + n)] for n in range(4) for _ in range(4)]
        seen += (drawn := generate(model, step, prompts, [100 * step + n for n in range(16)]))
        rewards = torch.tensor([sum(token < 128 for token in tokens) / len(tokens) for tokens, _ in drawn])
        for prompt, (tokens, sampled), advantage in zip(
            prompts, drawn, rewards - rewards.mean(), strict=True
        ):
            found = model(input_ids=torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
            own = found.log_softmax(-1)[range(len(tokens)), tokens]
            (-advantage * (own - torch.tensor(sampled)).exp().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return seen, model.state_dict()


def test_training_through_the_swarm_equals_training_with_full_checkpoints(nodes, tmp_path):
    """The central claim of the PULSE paper."""
    publisher = nodes.publisher(dtype=torch.bfloat16, merge=False)
    volunteers = [nodes.volunteer(publisher.invite, name) for name in "ab"]

    def through_the_swarm(model, step, prompts, seeds):
        publisher.publish(model, step).result(LONG)
        serving(publisher, *volunteers)  # or one might be loading, with torch's default dtype changed
        rollouts = publisher.generate(prompts, seed=seeds, max_tokens=8, batch_size=8, max_staleness=0)
        return [(rollout.token_ids, rollout.logprobs) for rollout in rollouts]

    def from_a_checkpoint(model, step, prompts, seeds):
        model.save_pretrained(tmp_path / f"step-{step}")
        batcher, drawn = Batcher(cold_load(tmp_path / f"step-{step}"), 8), []
        rows = [Row(tuple(p), s, Sampling(8, end_tokens=(256,))) for p, s in zip(prompts, seeds, strict=True)]
        for batch in (rows[:8], rows[8:]):
            for number, row in enumerate(batch):
                batcher.add(number, row, is_fixed=True)
            parts = [part for _ in range(8) for part in batcher.step()]
            drawn += [Part.joined([part for part in parts if part.row == n]) for n in range(8)]
        return [(part.tokens, part.logprobs) for part in drawn]

    (rollouts, weights), (expected, expected_weights) = (
        reinforce(through_the_swarm),
        reinforce(from_a_checkpoint),
    )
    assert rollouts == expected
    assert_same(weights, expected_weights)
    assert all(0 < event["changed"] < 0.5 for event in nodes.events["trainer"][1:])
    assert "patch" in {via for name in "ab" for _, via in nodes.vias(name)}


def test_ddp_fsdp2_and_trl_on_two_gloo_ranks(tmp_path):
    shared = {
        "WORLD_SIZE": "2",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "MASTER_ADDR": "127.0.0.1",
    }
    ranks = [
        subprocess.Popen(
            [*forks.prefix(), sys.executable, "-m", "tests.support.ranks", str(rank), tmp_path],
            cwd=ROOT,
            env=os.environ | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        said = [rank.communicate(timeout=2 * LONG)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]
    for kind in ("ddp", "fsdp"):
        published = load_file(tmp_path / kind / "model.safetensors")
        assert published.keys() == tiny_model().state_dict().keys()
        assert_same(published, load_file(tmp_path / f"{kind}.safetensors"))
    for rank, output in enumerate(said):
        assert re.findall(r"^[01] [0-9 ]+$", output, re.M) == [f"{rank} 5 5 5 5", f"{rank} 6 6 6 6"]


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "_orig_mod.module."])
def test_prefixes_in_a_state_dict_or_a_file_are_dropped(nodes, tmp_path, prefix):
    plain = in_bf16(tiny_model())
    prefixed = {prefix + name: tensor for name, tensor in plain.items()}
    save_file(prefixed, tmp_path / "step_1.safetensors")
    with open_trained(tmp_path / "step_1.safetensors") as (source, _):
        assert source.layout.specs.keys() == plain.keys()
    publisher = nodes.publisher()
    publisher.publish(prefixed).result(LONG)
    assert parts_of(publisher).author.last.layout == source.layout


def adapted(folder, **settings):
    tiny_model().bfloat16().save_pretrained(folder)
    settings = {
        "r": 4,
        "lora_alpha": 32,
        "target_modules": ["q_proj", "v_proj"],
        "init_lora_weights": False,
    } | settings
    return peft.get_peft_model(cold_load(folder), peft.LoraConfig(**settings))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"use_dora": True, "use_rslora": True, "rank_pattern": {"v_proj": 2}},
        {"target_modules": ["embed_tokens", "up_proj"], "modules_to_save": ["lm_head"]},
    ],
    ids=["plain", "dora", "trained head"],
)
def test_volunteers_generate_with_the_adapter_and_the_base_is_untouched(nodes, tmp_path, settings):
    model, publisher = adapted(tmp_path / "base", **settings), nodes.publisher()
    frozen = {name: p.detach().clone() for name, p in model.named_parameters() if not p.requires_grad}
    volunteer = nodes.volunteer(publisher.invite, "a")
    for step in range(3):
        train(model, step, 1e-2)
        publisher.publish(model, step)
        (rollout,) = publisher.generate(PROMPT, max_tokens=1, seed=step)
        assert torch.equal(logits(volunteer.engine.loaded.model), logits(model))
        assert rollout.logprobs == pytest.approx(logprobs_of(model, PROMPT, rollout.token_ids), abs=0.1)
    assert volunteer.engine.loaded.sparse
    assert_same({name: p.detach() for name, p in model.named_parameters() if not p.requires_grad}, frozen)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    assert (
        nodes.events["trainer"][-1]["patch_bytes"]
        <= (tmp_path / "adapter/adapter_model.safetensors").stat().st_size
    )
    exported = nodes.export(volunteer.follower)
    with open_trained(exported) as (source, _):
        assert source.layout == parts_of(publisher).author.last.layout
    for file in exported.glob("adapter*"):
        file.replace(tmp_path / "adapter" / file.name)
    assert torch.equal(
        logits(peft.PeftModel.from_pretrained(cold_load(exported), tmp_path / "adapter")), logits(model)
    )


def test_a_folder_of_adapters_is_published_with_the_base_that_they_name(nodes, tmp_path):
    model, publisher = adapted(tmp_path / "base"), nodes.publisher()
    model.save_pretrained(tmp_path / "run/checkpoint-1")
    folder = publisher.watch(tmp_path / "run")
    assert [folder.poll(0), folder.poll(10)] == [None, 1]
    volunteer = nodes.volunteer(publisher.invite, "a")
    publisher.generate(PROMPT, max_tokens=1)
    assert torch.equal(logits(volunteer.engine.loaded.model), logits(model))

    (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(pulse_p2p.BadCheckpoint, match="--base"), open_trained(tmp_path / "run/checkpoint-1"):
        pass
    with open_trained(tmp_path / "run/checkpoint-1", str(tmp_path / "moved")) as (source, _):
        assert source.layout == parts_of(publisher).author.last.layout


def test_adapters_that_volunteers_could_not_run_are_refused(nodes, tmp_path):
    publisher, merged = nodes.publisher(), adapted(tmp_path / "base")
    merged.merge_adapter()
    other = peft.get_peft_model(
        tiny_model(), peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[])
    )
    for model, words in [(merged, "not merged"), (other, "only LoRA")]:
        with pytest.raises(pulse_p2p.InputError, match=words):
            publisher.publish(model)


@pytest.mark.parametrize("example", ["torch_loop", "trl_grpo"])
def test_the_examples_run(nodes, tmp_path, monkeypatch, capsys, example):
    tiny_model().save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    (first := nodes.publisher()).close(0)
    volunteer = nodes.volunteer(first.invite, "a")
    arguments = ["--model", "model", "--steps", "3", "--home", "trainer", "--listen", LOOPBACK]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [example, *arguments])
    runpy.run_path(str(ROOT / "scripts" / "examples" / f"{example}.py"))
    output = capsys.readouterr()
    assert f"pulse serve $(pulse invite --home {tmp_path / 'trainer'})" in output.out
    assert "pulse1-" not in output.out + output.err
    eventually(lambda: volunteer.engine.version >= 2)
    if example == "torch_loop":
        behind = re.findall(r"staleness (-?\d+)", output.out)
        assert len(behind) == 3 and set(behind) <= {"0", "1"}
