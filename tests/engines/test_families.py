"""Each family of model goes through one swarm, and comes out as the model that the trainer has."""

import copy
import re
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import pulse_p2p
from pulse_p2p.checkpoints.config import is_at_least
from pulse_p2p.checkpoints.model_files import describe, files_from
from pulse_p2p.checkpoints.tensors import TensorSource
from pulse_p2p.engines.hf import decoder
from pulse_p2p.engines.hf.engine import TransformersEngine
from pulse_p2p.nodes.trainer.publisher import parts_of
from tests import ROOT
from tests.support.batching import alone
from tests.support.families import FAMILIES, family_model, load_like, nudge
from tests.support.models import fallback_tokenizer, logits, tiny_tokenizer, train
from tests.support.nodes import LONG, Nodes, eventually
from tests.support.weights import assert_same

pytestmark = pytest.mark.slow

# One is short, one passes Phi-3's original context as it grows, one is past it, and one is there twice.
PROMPTS = ["a", "ab 鑫淼", "b" * 30, "a"]


@pytest.fixture(scope="module")
def swarm(tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("families")) as nodes:
        publisher = nodes.publisher(merge=False)
        volunteer = nodes.volunteer(publisher.invite, "a")

        def served(version):
            """How that version reached the engine."""
            return eventually(lambda: [e["via"] for e in volunteer.events if e["version"] == version])[0]

        def publish(model):
            return served(publisher.publish(model).result(LONG))

        def publish_folder(folder):
            follower = publisher.watch(folder)
            return served(follower.poll(0) or follower.poll(10))

        yield SimpleNamespace(**locals())


@pytest.fixture(autouse=True)
def uncast(swarm):
    parts_of(swarm.publisher).versions.vetter.dtype = None


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_served_as_it_was_trained(swarm, family, tmp_path):
    model, follower = family_model(family), swarm.volunteer.follower
    tokenizer = (tiny_tokenizer, fallback_tokenizer)[list(FAMILIES).index(family) % 2]()
    parts_of(swarm.publisher).versions.vetter.given = files_from(tokenizer)
    assert swarm.publish(model) == "start"
    own = copy.deepcopy(model)
    follower.update(own, LONG)

    nudge(model)
    assert swarm.publish(model) == "sparse"
    if family.startswith("qwen3_5") and not is_at_least(5, 6):
        pytest.skip("this release misnames tensors in a folder; check_releases.py serves the module")
    model.save_pretrained(tmp_path / "saved")
    saved, exported = load_file(tmp_path / "saved/model.safetensors"), swarm.nodes.weights(follower)
    tied = parts_of(swarm.publisher).author.last.layout.ties  # a folder leaves such a name out
    assert_same({n: t for n, t in exported.items() if n not in {tie.alias for tie in tied}}, saved)

    # A folder continues what the module began, so their names and layouts are the same.
    layout = parts_of(swarm.publisher).author.last.layout.tensors
    nudge(model)
    model.save_pretrained(tmp_path / "saved")
    swarm.publish_folder(tmp_path / "saved")
    assert parts_of(swarm.publisher).author.last.layout.tensors == layout
    follower.update(own, LONG)
    nudge(model)
    model.save_pretrained(tmp_path / "saved")
    assert swarm.publish_folder(tmp_path / "saved") == "sparse"
    assert follower.writer.feed.scatter(own) == swarm.publisher.version
    assert_same(own.state_dict(), model.state_dict())

    rollouts = swarm.publisher.generate(PROMPTS, max_tokens=9, seed=1, batch_size=4, stop_token_ids=range(30))
    assert [rollout.prompt_ids for rollout in rollouts] == tokenizer(PROMPTS).input_ids
    for rollout in rollouts:
        prompt, tokens = rollout.prompt_ids, rollout.token_ids
        assert rollout.logprobs == pytest.approx(alone(model, prompt, tokens), abs=1e-3)
        with torch.no_grad(), pytest.MonkeyPatch.context() as patch:
            patch.setattr(decoder, "_PIECE_LOGITS", 1000)
            pieces = list(decoder.logits_in_pieces(model, prompt, tokens))
        assert max(map(len, pieces)) <= 3
        audited = torch.cat(pieces).log_softmax(-1)[range(len(tokens)), tokens]
        assert rollout.logprobs == pytest.approx(audited.tolist(), abs=1e-3)
        said = tokens[:-1] if rollout.finish_reason == "stop" else tokens
        assert rollout.text == tokenizer.decode(said, skip_special_tokens=True)


@pytest.mark.parametrize("output", ["output_router_logits", "output_hidden_states", "output_attentions"])
def test_what_else_a_trainers_model_puts_out_is_not_computed(swarm, output):
    swarm.publish(model := family_model("mixtral", attn_implementation="eager", **{output: True}))
    assert not getattr(swarm.volunteer.engine.loaded.model.config, output)
    for each in swarm.publisher.generate([[5], [6, 7, 8]], max_tokens=4, batch_size=2):
        assert each.logprobs == pytest.approx(alone(model, each.prompt_ids, each.token_ids), abs=1e-3)


@pytest.mark.parametrize("family", ["glm4_moe", "deepseek_v3"])
@pytest.mark.parametrize("source", ["module", "folder"])
def test_a_cast_spares_what_the_model_keeps_in_fp32(swarm, family, source, tmp_path):
    model = family_model(family)
    if not swarm.publisher.version:  # a run's first weights settle its dtype, whatever is set before
        swarm.publish(model)
    parts_of(swarm.publisher).versions.vetter.dtype = "BF16"
    model.save_pretrained(tmp_path)
    swarm.publish(model) if source == "module" else swarm.publish_folder(tmp_path)
    served, name = swarm.volunteer.engine.loaded.model, "model.layers.1.mlp.gate.e_score_correction_bias"
    assert served.dtype == torch.bfloat16
    assert_same({name: served.state_dict()[name]}, {name: model.state_dict()[name]})
    assert torch.equal(logits(served), logits(load_like(model, tmp_path, torch.bfloat16)))


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "gemma3", "qwen3_5"])
def test_lora_on_all_linear_layers(swarm, family, tmp_path):
    family_model(family).save_pretrained(tmp_path / "base")
    base = load_like(family_model(family), tmp_path / "base", torch.float32)
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    )
    for step, way in enumerate(["start", "sparse", None]):
        train(model, step, 1e-2)
        if way:
            assert swarm.publish(model) == way
        else:
            model.save_pretrained(tmp_path / "adapter")
            swarm.publish_folder(tmp_path / "adapter")
        torch.testing.assert_close(
            logits(swarm.volunteer.engine.loaded.model), logits(model), atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("family", ["gemma3", "qwen3_moe"])
def test_a_joiner_keeps_all_blocks_of_the_checkpoint_that_a_module_came_from(nodes, family, tmp_path):
    (model := family_model(family)).save_pretrained(tmp_path / "base")
    publisher = nodes.publisher()
    publisher.publish(load_like(model, tmp_path / "base", torch.float32)).result(LONG)
    follower = nodes.follower(publisher.invite, "a", start_from=tmp_path / "base")
    base, held = load_file(tmp_path / "base/model.safetensors"), nodes.weights(follower)
    assert_same({name: held[name] for name in base}, base)
    assert nodes.vias("a") == [(1, "patch")]  # no block was fetched


def test_a_swarm_under_a_modules_own_names_keeps_them(nodes, tmp_path):
    """The first release published those."""
    model, first = family_model("qwen3_moe"), nodes.publisher()
    own = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    parts_of(first).versions.publish(TensorSource(own), 0, describe(model, own).all_files()).result(LONG)
    first.close(0)
    publisher = nodes.publisher()
    volunteer = nodes.volunteer(publisher.invite, "a")
    eventually(lambda: volunteer.events)
    nudge(model)
    publisher.publish(model, 1).result(LONG)
    assert eventually(lambda: volunteer.events[1:])[0]["via"] == "sparse"
    assert_same(nodes.weights(volunteer.follower), model.state_dict())
    assert torch.equal(logits(volunteer.engine.loaded.model), logits(model))


@pytest.mark.parametrize("family", ["t5", "bert", "rwkv"])
def test_a_family_that_cannot_be_served_is_refused_by_name_before_the_download(nodes, family):
    sizes = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 2, "intermediate_size": 16}
    config = transformers.AutoConfig.for_model(family, **sizes, num_attention_heads=2)
    model, publisher = transformers.AutoModel.from_config(config), nodes.publisher()
    publisher.publish(model).result(LONG)
    engine = TransformersEngine(torch.device("cpu"))
    refusing = nodes.follower(publisher.invite, "a", admit=engine.admit)
    with pytest.raises(pulse_p2p.EngineError, match=rf"\({family}\)"):
        refusing.wait(1, LONG)
    assert not refusing.writer.replica.versions
    assert nodes.follower(publisher.invite, "b").wait(1, LONG) == 1


def test_the_manual_lists_these_families():
    page = (ROOT / "docs/models.md").read_text()
    table = page.partition("## Tested families")[2].partition("##")[0]
    assert set(re.findall(r"`(\w+)`", "".join(re.findall(r"^\|.*", table, re.M)))) - {"model_type"} == set(
        FAMILIES
    )
