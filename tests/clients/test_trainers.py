"""Trainers that know a swarm only by its folder and its API. check_renderers.py has prime-rl's own client."""

import asyncio
import base64
import runpy
import shutil

import numpy as np
import peft
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from tests import ROOT
from tests.rollouts.test_experts import routed_by
from tests.support.families import load_like, nudge
from tests.support.models import logprobs_of
from tests.support.prime_rl import PROMPT, TEMPERATURE, running

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with running(tmp_path_factory.mktemp("prime-rl")) as run:
        yield run


def generate(run, **settings):
    """As the orchestrator asks."""
    settings |= {"temperature": TEMPERATURE, "top_k": -1, "min_p": 0.0, "return_token_ids": True}
    settings |= {"logprobs": 1, "max_tokens": 6, "skip_special_tokens": False, "stop_token_ids": [256]}
    reply = run.post("/inference/v1/generate", token_ids=PROMPT, sampling_params=settings, cache_salt="1")
    (choice,) = reply.json()["choices"]
    logprobs = [each["logprob"] for each in choice["logprobs"]["content"]]
    return reply.json() | choice | {"logprobs": logprobs}


def test_each_step_is_served_once_it_has_been_named(run):
    assert [each["id"] for each in run.get("/v1/models").json()["data"]] == ["trainer", str(run.files)]
    for step in (1, 2):
        folder = run.broadcast(step)
        assert run.post("/pause?mode=keep&clear_cache=false").status_code == 200
        version = run.post("/update_weights", weight_dir=str(folder)).json()["policy_version"]
        assert run.post("/update_weights", weight_dir=str(folder)).json()["policy_version"] == version
        assert run.post("/resume").status_code == 200
        reply = generate(run)
        assert (reply["policy_version"], reply["policy_step"]) == (version, step)
        assert reply["logprobs"] == pytest.approx(run.scaled(reply["token_ids"]), abs=1e-3)
    raw = generate(run, scale_logprobs=False)
    assert raw["logprobs"] == pytest.approx(logprobs_of(run.model, PROMPT, raw["token_ids"]), abs=1e-3)


def test_routed_experts_come_in_its_form(run):
    reply = generate(run, routed_experts=True, routed_experts_prompt_start=1)
    routed = reply["routed_experts"]
    assert list(routed) == ["data", "shape", "start", "dtype"] and routed["start"] == 1
    experts = np.frombuffer(base64.b64decode(routed["data"]), routed["dtype"]).reshape(routed["shape"])
    assert np.array_equal(np.sort(experts), routed_by(run.model, [*PROMPT, *reply["token_ids"]][:-1])[1:])


def test_the_metrics_give_it_the_swarms_room(run):
    samples = {
        each.name: each.samples[0] for each in text_string_to_metric_families(run.get("/metrics").text)
    }
    room = run.volunteer.engine.places * run.model.config.max_position_embeddings
    assert samples["vllm:cache_config_info"].labels == {"kv_cache_size_tokens": str(room)}
    assert samples["vllm:num_requests_running"].value == samples["vllm:num_requests_waiting"].value == 0


def test_only_a_whole_checkpoint_below_the_folder_is_read(run, tmp_path):
    before, outside = generate(run)["policy_version"], run.broadcast(90, tmp_path)
    (run.outputs / "link").symlink_to(outside)
    (run.outputs / "links").mkdir()
    (run.outputs / "links" / "model.safetensors").symlink_to(outside / "model.safetensors")
    (unfinished := run.broadcasts / "step_91").mkdir()
    for path, status, words in [
        (outside, 400, "is not in"),
        (tmp_path / "absent", 400, "is not in"),
        (run.outputs / ".." / "files", 400, "is not in"),
        (run.outputs / "link", 400, "is not in"),
        (run.outputs / "links", 400, "leads out"),
        (run.outputs / ("long" * 200), 404, "does not exist"),
        ("a\0b", 400, "weight_dir"),
        (unfinished, 503, "STABLE has not been written"),
    ]:
        reply = run.post("/update_weights", weight_dir=str(path))
        assert reply.status_code == status and words in reply.json()["error"]["message"], path
    assert run.post("/load_lora_adapter", lora_name="a", lora_path=str(outside)).status_code == 400
    unfinished.rmdir()
    assert generate(run)["policy_version"] == before


def test_it_goes_back_only_for_a_run_that_has(run):
    earlier, later = run.broadcast(10), run.broadcast(11)
    version = generate(run, min_step=11)["policy_version"]
    # The trainer was ahead of the orchestrator.
    assert run.post("/update_weights", weight_dir=str(earlier)).json()["policy_version"] == version
    assert generate(run)["policy_step"] == 11
    # A resumed run deletes the steps that it undoes.
    shutil.rmtree(later)
    run.post("/update_weights", weight_dir=str(earlier)).raise_for_status()
    assert [generate(run)[key] for key in ("policy_step", "policy_line")] == [10, 2]


def test_an_adapter_is_loaded_under_its_name(run):
    run.model.save_pretrained(base := run.folder / "base")
    settings = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(load_like(run.model, base, torch.float32), settings)
    adapted.save_pretrained(saved := run.broadcasts / "step_12")
    (saved / "STABLE").touch()
    run.post("/load_lora_adapter", lora_name="r2", lora_path=str(saved)).raise_for_status()
    reply = generate(run, scale_logprobs=False)
    assert reply["logprobs"] == pytest.approx(logprobs_of(adapted, PROMPT, reply["token_ids"]), abs=1e-3)
    assert run.get("/v1/models").json()["data"][-1]["id"] == "r2"
    run.post("/v1/unload_lora_adapter", lora_name="r2").raise_for_status()
    assert "r2" not in run.get("/v1/models").text.replace(str(run.files), "")


def test_the_recipes_wait_for_the_step_that_was_saved_last(run, monkeypatch):
    monkeypatch.setenv("SWARM_FOLDER", str(run.outputs))
    monkeypatch.setenv("SWARM_URL", run.url)
    complete = runpy.run_path(str(ROOT / "scripts/examples/trainers/swarm.py"))["complete"]
    nudge(run.model, 0.5)
    run.model.save_pretrained(run.outputs / "global_step_20" / "policy")  # as SkyRL does
    done = asyncio.run(complete(PROMPT, max_tokens=5, temperature=TEMPERATURE, stop=None))
    assert done.logprobs == pytest.approx(run.scaled(done.token_ids), abs=1e-3)
