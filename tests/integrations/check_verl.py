"""The real verl trains on a swarm, with the command in docs/verl.md. For scripts/check-verl.sh.

verl has an environment of its own, and so another release of transformers than the volunteer.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pandas
import pytest
from safetensors.torch import load_file

from tests import ROOT
from tests.support.families import family_model
from tests.support.models import tiny_tokenizer
from tests.support.nodes import LOOPBACK, eventually
from tests.support.weights import assert_same

pytestmark = pytest.mark.slow

PYTHON = ROOT / "build" / "verl" / "bin" / "python"
STEPS, PATIENCE = 4, 900
ACTOR, MODEL, ROLLOUT = (f"actor_rollout_ref.{part}" for part in ("actor", "model", "rollout"))
SMALL = f"""
    +{ROLLOUT}.engine_kwargs.pulse.listen={LOOPBACK} {ROLLOUT}.temperature=0.8
    trainer.total_training_steps={STEPS} trainer.logger=[file] trainer.default_local_dir=saved
    data.max_prompt_length=32 data.max_response_length=8 {ACTOR}.optim.lr=2e-2
    trainer.device=cpu +{MODEL}.override_config.attn_implementation=sdpa {MODEL}.use_remove_padding=False
    {ACTOR}.fsdp_config.use_torch_compile=False data.dataloader_num_workers=0
    {ROLLOUT}.agent.num_workers=1 reward.num_workers=1
    transfer_queue.backend.SimpleStorage.num_data_storage_units=1
    ray_kwargs.ray_init.num_cpus=12 +ray_kwargs.ray_init.num_gpus=2 +ray_kwargs.ray_init.address=local
    +ray_kwargs.ray_init.object_store_memory=200000000
""".split()
ENVIRONMENT = {
    "PYTHONPATH": str(ROOT / "tests" / "support" / "cpu_verl"),
    "VERL_USE_EXTERNAL_MODULES": "pulse_cpu_verl",
    "VERL_PLATFORM": "cpu",
    "VERL_ENGINE_DEVICE": "cuda",  # under which its FSDP engine is registered
    "VERL_FILE_LOGGER_PATH": "metrics.jsonl",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this makes its address loopback
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "HF_HUB_OFFLINE": "1",
}
REWARD = """
import json

def compute_score(data_source, solution_str, ground_truth, extra_info):
    with open("rewarded.jsonl", "a") as file:
        print(json.dumps(extra_info, default=str), file=file)
    return sum(letter.isascii() and letter.isalpha() for letter in solution_str) / 8
"""
LORA = [f"{MODEL}.lora_rank=8", f"{MODEL}.target_modules=[q_proj,v_proj,down_proj]"]
ASYNC, REPLAYING = "trainer.v1.trainer_mode=pulse_async", f"{ROLLOUT}.enable_rollout_routing_replay=True"


def lines(path):
    return list(map(json.loads, Path(path).read_text().splitlines()))


@pytest.fixture
def start(nodes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def start(family, *settings):
        for part in (family_model(family), tiny_tokenizer("<|im_end|>")):  # which verl asks of a Qwen
            part.save_pretrained("model")
        rows = [
            {"prompt": [{"role": "user", "content": str(n)}], "data_source": "letters"}
            | {"reward_model": {"ground_truth": ""}, "extra_info": {"index": n}}
            for n in range(64)
        ]
        pandas.DataFrame(rows).to_parquet("train.parquet")
        pandas.DataFrame(rows[:4]).to_parquet("test.parquet")
        Path("reward.py").write_text(REWARD)
        (command,) = re.findall(r"```sh\npython (.*?)```", (ROOT / "docs/verl.md").read_text(), re.DOTALL)
        with Path("verl.log").open("w") as log:
            verl = subprocess.Popen(
                [PYTHON, *shlex.split(command.replace("\\\n", "")), *SMALL, *settings],
                env=os.environ | ENVIRONMENT | {"HF_DATASETS_CACHE": str(tmp_path / "datasets")},
                stdout=log,
                stderr=log,
            )
        nodes.callback(
            lambda: (verl.terminate(), verl.wait(), print((tmp_path / "verl.log").read_text()[-8000:]))
        )
        return verl

    return start


@pytest.fixture
def train(nodes, start):
    def train(*given):
        verl = start(*given)
        eventually(lambda: verl.poll() or "Volunteers join" in Path("verl.log").read_text(), PATIENCE)
        assert verl.poll() is None
        asking = [sys.executable, "-m", "pulse_p2p", "invite", "--home", "trainer-home"]
        volunteer = nodes.volunteer(subprocess.check_output(asking, text=True).strip(), "a")
        assert verl.wait(PATIENCE) == 0
        steps = [line["data"] for line in lines("metrics.jsonl") if line["step"]]
        assert [step["swarm/volunteers"] for step in steps] == [1] * STEPS
        assert all(step["actor/grad_norm"] > 0 for step in steps)
        gaps = [step["rollout_corr/log_ppl_abs_diff"] for step in steps]
        rewarded = lines("rewarded.jsonl")
        assert {each["volunteer"] for each in rewarded} == {volunteer.id}
        weights = nodes.export(volunteer.follower)
        return SimpleNamespace(steps=steps, gaps=gaps, rewarded=rewarded, weights=weights)

    return train


def assert_on_policy(run):
    """Each step's rollouts have the log-probabilities that verl then works out with that step's weights."""
    assert max(run.gaps) < 0.03
    assert sorted({each["global_steps"] for each in run.rewarded}) == list(range(STEPS))


def saved_by_verl():
    saved = load_file(f"saved/global_step_{STEPS}/actor/huggingface/model.safetensors")
    return {name: tensor.bfloat16() for name, tensor in saved.items()}


SAVING = [f"trainer.save_freq={STEPS}", f"{ACTOR}.checkpoint.save_contents=[hf_model]"]


def test_grpo_learns_with_fsdp2(train):
    run = train("llama", *SAVING)
    assert_on_policy(run)
    assert run.steps[-1]["critic/score/mean"] > run.steps[0]["critic/score/mean"] + 0.1
    assert_same(load_file(run.weights / "model.safetensors"), saved_by_verl())


def test_a_mixture_trains_asynchronously_with_fsdp1(train):
    counting = f"{ROLLOUT}.moe_load_balance_metrics_interval=1"
    run = train("qwen3_moe", ASYNC, f"{ACTOR}.strategy=fsdp", REPLAYING, counting, *SAVING)
    assert all(step["rollout/moe/routed_experts_found"] for step in run.steps)
    assert max(each["global_steps"] for each in run.rewarded) >= 2
    assert_same(load_file(run.weights / "model.safetensors"), saved_by_verl())


@pytest.mark.parametrize("is_merged", [False, True])
def test_volunteers_follow_an_adapter(train, is_merged):
    run = train("qwen3", *LORA, f"++{MODEL}.lora.merge={is_merged}")
    assert_on_policy(run)
    assert all(step["swarm/patch_bytes"] for step in run.steps[1:])
    assert (run.weights / "adapter_model.safetensors").exists() != is_merged


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ([*LORA, f"{ACTOR}.strategy=fsdp"], "cannot be published by itself"),
        ([f"{ROLLOUT}.top_p=0.9"], "would weight them wrongly"),
        (["trainer.v1.trainer_mode=sync"], "needs trainer.v1.trainer_mode=pulse"),
        ([ASYNC, REPLAYING, "trainer.val_before_train=False"], "no routed experts to return"),
    ],
    ids=["adapter", "top_p", "its own mode", "every rollout fails"],
)
def test_what_would_not_learn_from_the_swarm_is_refused(start, settings, words):
    assert start(
        "llama", "trainer.n_gpus_per_node=1", f"{ROLLOUT}.tensor_model_parallel_size=1", *settings
    ).wait(PATIENCE)
    assert words in Path("verl.log").read_text()
