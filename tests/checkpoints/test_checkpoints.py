"""A trainer signs only the model that was trained, whatever shape its checkpoint has."""

import copy
import json
import re
import shutil
from itertools import count
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

import pulse_p2p
from pulse_p2p.checkpoints.checkpoint import INDEX
from pulse_p2p.checkpoints.vetting import Vetter
from pulse_p2p.nodes.trainer.folder_publisher import FolderPublisher
from pulse_p2p.nodes.trainer.publisher import parts_of
from tests.support.models import logits, tiny_model, tiny_tokenizer, train
from tests.support.nodes import LONG, Nodes, eventually, serving

pytestmark = pytest.mark.slow

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("checkpoints")) as nodes:
        publisher = nodes.publisher(merge=False)
        yield publisher, nodes.volunteer(publisher.invite, "a")


@pytest.fixture
def swarm(shared, tmp_path):
    """Watches the folder `run`."""
    publisher, volunteer = shared
    parts_of(publisher).versions.vetter = Vetter()
    run, clock = tmp_path / "run", count(0, 2)
    run.mkdir()
    folder = publisher.watch(run)

    def poll():
        return folder.poll(next(clock)) or folder.poll(next(clock))

    def assert_serves(model):
        serving(publisher, volunteer)
        torch.testing.assert_close(logits(volunteer.engine.loaded.model), logits(model), atol=1e-4, rtol=0)

    return SimpleNamespace(**locals())


def tensors_of(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def with_lora(folder, tied=False, resized=None, **settings):
    tiny_model(tied=tied).save_pretrained(folder)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    if resized:
        base.resize_token_embeddings(resized, mean_resizing=False)
    settings = {"r": 2, "target_modules": ["q_proj"], "init_lora_weights": False} | settings
    train(model := peft.get_peft_model(base, peft.LoraConfig(**settings)).eval(), 0, 1e-2)
    return model


def test_a_config_that_changes_under_the_same_shapes_is_published(swarm):
    first = tiny_model()
    swarm.publisher.publish(first).result(LONG)
    swarm.assert_serves(first)
    files = swarm.publisher.files
    first.config.use_cache = not first.config.use_cache  # as trainers do; it is worth no reload
    swarm.publisher.publish(first).result(LONG)
    assert swarm.publisher.files == files
    first.config.rms_norm_eps = 0.5
    (second := type(first)(first.config).eval()).load_state_dict(first.state_dict())
    assert not torch.allclose(logits(first), logits(second), atol=1e-2)
    swarm.publisher.publish(second).result(LONG)
    swarm.assert_serves(second)


def test_the_file_of_one_rank_waits_for_the_others(swarm, caplog):
    model, step = tiny_model(tied=False), swarm.run / "step_1"
    model.config.save_pretrained(step)
    tensors = tensors_of(model)
    second = {name: tensors.pop(name) for name in list(tensors) if ".layers.1." in name}
    save_file(tensors, step / "model.safetensors")
    assert swarm.poll() is None
    assert "Waiting" in caplog.text and "lack model.layers.1." in caplog.text
    (step / "model.safetensors").rename(step / "tmp-rank0.safetensors")
    save_file(second, step / "tmp-rank1.safetensors")
    assert swarm.poll() is None and f"no {INDEX}" in caplog.text
    places = dict.fromkeys(tensors, "tmp-rank0.safetensors") | dict.fromkeys(second, "tmp-rank1.safetensors")
    (step / INDEX).write_text(json.dumps({"weight_map": places}))
    assert swarm.poll()
    swarm.assert_serves(model)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t: t | {UP: t[UP][:64]}, rf"{UP} has the shape \(64, 64\).*one rank's shards"),
        (lambda t: t | {UP: torch.empty(0)}, f"{UP} is an empty placeholder.*zero_to_fp32"),
        (lambda t: {f"policy.{n}": v for n, v in t.items()}, r"have policy\..*checkpoint names"),
        (lambda t: t | {UP.replace(".1.", ".2."): t[UP].clone()}, r"have model\.layers\.2\..*no place"),
        (lambda t: {n: v for n, v in t.items() if n != UP}, f"lack {UP}"),
    ],
    ids=["shard", "zero3", "prefix", "another layer", "missing"],
)
def test_weights_that_do_not_fit_are_refused_with_a_name_and_a_remedy(swarm, caplog, change, words):
    model, before = tiny_model(tied=False), swarm.publisher.version
    model.config.save_pretrained(swarm.run / "step_1")
    save_file(tensors := change(tensors_of(model)), swarm.run / "step_1/model.safetensors")
    assert swarm.poll() is None and re.search(words, caplog.text)
    parts_of(swarm.publisher).versions.vetter.given = {"config.json": model.config.to_json_string().encode()}
    with pytest.raises(pulse_p2p.BadCheckpoint, match=words):
        swarm.publisher.publish(tensors)
    assert swarm.publisher.version == before


def test_a_value_head_is_published_and_passed_over(swarm):
    model = tiny_model(tied=False)
    model.config.save_pretrained(swarm.run / "step_1")
    tensors = tensors_of(model) | {"v_head.summary.weight": torch.ones(1, 64)}
    save_file(tensors, swarm.run / "step_1/model.safetensors")
    assert swarm.poll()
    swarm.assert_serves(model)


def test_a_module_of_zero3_placeholders_is_refused_outside_its_job(swarm):
    model = tiny_model()
    for parameter in model.parameters():
        parameter.ds_shape, parameter.data = parameter.shape, torch.empty(0)
    with pytest.raises(pulse_p2p.InputError, match=r"lm_head\.weight is an empty ZeRO-3.*every rank"):
        swarm.publisher.publish(model)


def test_weights_of_a_kind_that_transformers_lacks_are_published_for_join(nodes, tmp_path, caplog):
    (tmp_path / "files").mkdir()
    (tmp_path / "files/config.json").write_text('{"model_type": "homemade"}')
    publisher = nodes.publisher(files=tmp_path / "files")
    publisher.publish({"w": torch.ones(3, dtype=torch.bfloat16)}).result(LONG)
    assert "(homemade)" in caplog.text and "can join, but not serve" in caplog.text
    assert nodes.weights(nodes.follower(publisher.invite, "a"))["w"].tolist() == [1, 1, 1]
    with pytest.raises(pulse_p2p.BadCheckpoint, match="homemade"):
        publisher.generate([1])


def test_a_model_that_was_cast_with_its_rotary_buffers_is_the_one_that_is_served(swarm, caplog):
    swarm.publisher.publish(model := tiny_model().bfloat16()).result(LONG)
    assert "model.rotary_emb.inv_freq had been rounded" in caplog.text
    swarm.assert_serves(model)


def test_rounded_rotary_buffers_are_refused_where_other_ranks_may_not_follow(swarm, monkeypatch):
    monkeypatch.setattr("pulse_p2p.checkpoints.sharded.is_only_rank", lambda: False)
    swarm.publisher.publish(model := tiny_model().bfloat16()).result(LONG)
    assert model.model.rotary_emb.inv_freq.dtype == torch.bfloat16
    with pytest.raises(pulse_p2p.BadCheckpoint, match=r"model\.rotary_emb\.inv_freq.*from_pretrained\(dtype"):
        swarm.publisher.generate([1])
    swarm.publisher.publish(tiny_model()).result(LONG)
    assert swarm.publisher.generate([1], max_tokens=1)


def test_a_volunteer_outlives_a_version_that_it_cannot_load(swarm, monkeypatch, caplog):
    model, publisher = tiny_model(), swarm.publisher
    good = publisher.publish(model).result(LONG)
    swarm.assert_serves(model)
    with monkeypatch.context() as patch:  # as a trainer that checks nothing
        patch.setattr(Vetter, "_checked", lambda _, layout, files: files)
        publisher.publish({n: t for n, t in tensors_of(model).items() if n != UP}).result(LONG)
    eventually(lambda: f"Version {good + 1} cannot be served. The weights lack {UP}" in caplog.text)
    publisher.approve(publisher.volunteers[0].id)  # since the audit has no weights of that layout any more
    assert publisher.generate([1, 2], max_tokens=1, min_version=good)[0].version == good
    train(model, 0, 1e-2)
    publisher.publish(model).result(LONG)
    swarm.assert_serves(model)


def test_a_full_save_under_pefts_own_names_is_refused(swarm, tmp_path, caplog):
    model = with_lora(tmp_path / "base")
    model.config.save_pretrained(swarm.run / "step_1")
    save_file(tensors_of(model), swarm.run / "step_1/model.safetensors")
    assert swarm.poll() is None
    assert "in a LoRA model" in caplog.text


@pytest.mark.parametrize("beside", ["merged", "base"])
def test_an_adapter_beside_whole_weights_is_applied_once(swarm, tmp_path, caplog, beside):
    model, step = with_lora(tmp_path / "base"), swarm.run / "step_1"
    whole = copy.deepcopy(model).merge_and_unload() if beside == "merged" else tiny_model(tied=False)
    whole.save_pretrained(step)
    model.save_pretrained(step)
    assert swarm.poll()
    swarm.assert_serves(model)

    shutil.rmtree(tmp_path / "base")
    shutil.copytree(step, swarm.run / "step_2")
    assert swarm.poll() is None
    assert "may or may not be merged" in caplog.text


def test_torchtunes_merged_weights_need_no_base(swarm, tmp_path):
    model, step = with_lora(tmp_path / "base"), swarm.run / "epoch_0"
    copy.deepcopy(model).merge_and_unload().save_pretrained(step)
    model.save_pretrained(step)
    torch.save({}, step / "adapter_model.pt")
    shutil.rmtree(tmp_path / "base")
    assert swarm.poll()
    swarm.assert_serves(model)


@pytest.mark.filterwarnings("ignore::UserWarning")  # peft's, about tied weights
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("resized", [None, 264])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ],
    ids=["none", "embedding", "head", "both", "kept tied"],
)
def test_an_adapter_that_comes_with_embeddings(swarm, tmp_path, tied, resized, settings):
    model = with_lora(tmp_path / "base", tied, resized, **settings)
    model.save_pretrained(swarm.run / "checkpoint-1")
    assert swarm.poll()
    swarm.assert_serves(model)
    swarm.publisher.publish(model).result(LONG)
    swarm.assert_serves(model)


def test_text_is_answered_while_a_checkpoints_tokenizer_is_still_to_come(swarm):
    model, tokenizer = tiny_model(), tiny_tokenizer()
    folder = FolderPublisher(parts_of(swarm.publisher).versions, swarm.run, takes_text=True)
    model.save_pretrained(swarm.run / "step_1")
    assert [folder.poll(0), folder.poll(2)] == [None, None]
    tokenizer.save_pretrained(swarm.run / "step_1")
    assert folder.poll(4) or folder.poll(6)
    train(model, 0)
    model.save_pretrained(swarm.run / "step_2")
    assert folder.poll(8) or folder.poll(10)
    (rollout,) = swarm.publisher.generate("text", max_tokens=1)
    assert (rollout.step, rollout.prompt_ids) == (2, tokenizer("text").input_ids)


@pytest.mark.parametrize(
    "place",
    [
        "global_step_{}/actor/huggingface",  # verl
        "global_step_{}/actor/model/huggingface",
        "global_step_{}/huggingface",
        "global_step{}_hf",  # OpenRLHF
        "checkpoints_ppo_ray/global_step{}_hf",
        "weights/step_{}",  # prime-rl
        "hf_{}",  # slime
        "weight_v{:06}",
        "policy/epoch_{}",  # torchtune
        "checkpoint-{}",  # Axolotl
    ],
)
def test_a_trainers_folder_is_followed_while_it_is_written(swarm, tmp_path, place):
    model = tiny_model(seed=len(place))
    for step in (9, 10):
        train(model, step, 1e-2)
        model.save_pretrained(saved := tmp_path / f"saved-{step}", max_shard_size="200KB")
        (folder := swarm.run / place.format(step)).mkdir(parents=True)
        if "actor" in place:
            torch.save({}, swarm.run / f"global_step_{step}/actor/model_world_size_1_rank_0.pt")
        shards = sorted(saved.glob("*.safetensors"))
        assert len(shards) > 1
        for file in (saved / "config.json", *shards):
            shutil.copy(file, folder)
            assert swarm.poll() is None
        shutil.copy(saved / INDEX, folder)
        assert swarm.poll()
        assert swarm.publisher.generate([1], max_tokens=1)[0].step == step
    swarm.assert_serves(model)


def test_prime_rls_broadcasts_wait_for_their_marker(swarm, caplog):
    model, step = tiny_model(), swarm.run / "run_default/broadcasts/step_3"
    model.save_pretrained(step)
    parts_of(swarm.publisher).versions.vetter.given = {"config.json": (step / "config.json").read_bytes()}
    (step / "config.json").unlink()
    assert swarm.poll() is None and "STABLE has not been written" in caplog.text
    (step / "STABLE").touch()
    assert swarm.poll()
    swarm.assert_serves(model)


@pytest.mark.parametrize("is_of_the_first_release", [False, True])
def test_the_dtype_is_remembered_until_it_is_taken_back(nodes, tmp_path, is_of_the_first_release):
    def published(**options):
        publisher = nodes.publisher(**options)
        publisher.publish(tiny_model()).result(LONG)
        last = parts_of(publisher).author.last
        publisher.close(0)
        return {spec.dtype for spec in last.layout.tensors}, json.loads(last.files()["config.json"]).get(
            "dtype"
        )

    assert published(dtype=torch.bfloat16) == ({"BF16"}, "bfloat16")
    if is_of_the_first_release:
        (tmp_path / "trainer/this-run").unlink()
    assert published() == ({"BF16"}, "bfloat16")
    assert published(dtype="keep")[0] == {"F32"}
    assert published()[0] == {"F32"}
