"""What a real vLLM or SGLang must do beyond the conformance suite. `scripts/check-engines.sh` runs it."""

import os
import re
import signal
import tempfile
from pathlib import Path

import httpx2
import numpy as np
import psutil
import pytest
import torch

from pulse_p2p import InputError
from pulse_p2p.demo.process import NodeProcess
from pulse_p2p.engines.servers import leash
from tests.support import forks
from tests.support.engines import NOISE, PROMPT, Rig, adapted, adapter_step, model, real_engine, step
from tests.support.families import family_model, routed_by
from tests.support.models import tiny_tokenizer
from tests.support.nodes import LONG, Nodes, eventually, pulse

pytestmark = pytest.mark.slow

CONTEXT = {"vllm": "--max-model-len", "sglang": "--context-length"}


@pytest.fixture(scope="module")
def real(request):
    return real_engine(request.config)


@pytest.fixture(scope="module")
def running(real, tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("server")) as nodes:
        yield Rig(nodes, real.name, f"{CONTEXT[real.name]} 64", real)


@pytest.fixture
def rig(running):
    running.publish(model()).vias()
    return running


def test_an_update_is_sparse_and_writes_no_checkpoint(rig, monkeypatch):
    monkeypatch.delattr("pulse_p2p.engines.servers.workspace.SafetensorsWriter")
    rig.publish(step(rig.trainer, 0)).assert_right()
    rig.trainer.model.layers[0].mlp.up_proj.weight.data[:20] *= -2  # without the tensor that it is fused with
    rig.publish(rig.trainer).assert_right()
    assert rig.vias() == ["sparse", "sparse"]
    assert not list(rig.folder.rglob("*.safetensors"))


def test_vllm_reports_experts_through_its_prefix_cache_and_across_an_update(real, nodes):
    if real.name != "vllm" or (real.device == "cpu" and "CUDA_VISIBLE_DEVICES" not in os.environ):
        pytest.skip("only vLLM's runner for GPUs reports them")
    rig = Rig(
        nodes, "vllm", "--max-model-len 96" + " --enable-return-routed-experts" * (real.device == "cpu"), real
    )
    sizes = {"hidden_size": 128, "head_dim": 64, "num_experts": 16, "initializer_range": 0.04}
    trainer = family_model("qwen3_moe", **sizes, num_hidden_layers=3, mlp_only_layers=[0]).bfloat16()
    rig.publish(trainer)
    for rollout in [*rig.generate(routed_experts=True, n=2), *rig.generate(routed_experts=True)]:
        expected = routed_by(trainer, [*rollout.prompt_ids, *rollout.token_ids[:-1]])
        assert rollout.audited and (np.sort(rollout.routed_experts) == expected).mean() > 0.95
    assert rig.generate()[0].routed_experts is None
    long = rig.publisher.submit(
        PROMPT, max_tokens=60, ignore_eos=True, routed_experts=True, span_versions=True
    )
    eventually(lambda: any(each.steps for each in list(rig.worker.assignments.values())))
    rig.publish(step(trainer, 0))
    (rollout,) = long.result(10 * LONG)
    assert rollout.audited and rollout.routed_experts.shape == (len(PROMPT) + 59, 3, 2)
    assert set(rollout.token_versions) == {1, 2}
    assert rig.vias() == ["start", "sparse"] and not rig.worker.standing.record.failures


def test_a_new_nan_takes_one_dense_reload(rig):
    rig.trainer.model.norm.weight.data[0] = torch.nan
    rig.publish(rig.trainer).publish(model()).assert_right()
    assert rig.vias() == ["reload", "sparse"]


def test_raw_and_scaled_rows_share_a_batch(rig):
    futures = [
        rig.publisher.submit([[1, 2, 3]], max_tokens=20, temperature=0.6, scale_logprobs=bool(n % 2))
        for n in range(6)
    ]
    assert all(rig.gap(f.result(LONG)[0], 0.6 if n % 2 else 1) < NOISE for n, f in enumerate(futures))


def test_a_row_that_an_engine_will_not_do_fails_alone_once_and_in_words(rig, real, caplog):
    wrong = {
        "room for a context of more than 64 tokens": ([1, 2, 3], {"max_tokens": 100, "ignore_eos": True}),
        "context of more than 64 tokens": ([1] * 70, {"max_tokens": 1}),
    }
    if real.name == "vllm":
        wrong["temperature of 3"] = [1], {"max_tokens": 1, "temperature": 3}
    for words, (prompt, options) in wrong.items():
        caplog.clear()
        bad = rig.publisher.submit([prompt], **{"temperature": 0} | options)
        good = rig.publisher.submit([[1, 2, 3]], max_tokens=37, temperature=0)
        with pytest.raises(InputError, match=words):
            bad.result(rig.patience)
        assert len(good.result(rig.patience)[0].token_ids) == 37
        assert caplog.text.count("A batch from the trainer failed") == ("temperature" in words)


def test_a_rollout_may_fill_the_context_that_the_engine_has(rig):
    assert rig.engine.context == 64
    assert len(rig.generate([[1, 2, 3]], max_tokens=61, ignore_eos=True)[0].token_ids) == 61


def test_a_small_cache_shortens_the_context_and_crowded_rollouts_come_whole(nodes, real, monkeypatch):
    monkeypatch.setattr("pulse_p2p.engines.servers.streams._STARVED_SECONDS", 0.0)
    monkeypatch.setattr("pulse_p2p.engines.servers.streams._LONGEST_READ", 0.0)
    small = {"vllm": "--kv-cache-memory-bytes 1400K", "sglang": "--max-total-tokens 600"}[real.name]
    trainer = model()
    trainer.config.max_position_embeddings = 4096
    rig = Rig(nodes, real.name, small, real).publish(trainer)
    assert 256 <= rig.engine.context < 4096
    prompts = [[n] * 100 for n in range(1, 17)]
    rollouts = rig.generate(prompts, max_tokens=100, ignore_eos=True, timeout=rig.patience)
    assert all(len(rollout.token_ids) == 100 and rig.gap(rollout) < NOISE for rollout in rollouts)
    assert not rig.worker.standing.withholding
    with pytest.raises(InputError, match="No volunteer has room"):
        rig.generate([[1] * (rig.engine.context - 20)], max_tokens=40, ignore_eos=True)


def test_an_adapter_is_followed_and_never_meets_the_prefix_cache_of_the_last(nodes, real):
    if real.name != "vllm":
        pytest.skip("only vLLM takes adapters")
    rig = Rig(nodes, real.name, "", real).publish(adapted(model()))
    rig.assert_right()
    for change in (adapter_step, adapter_step, step):  # the last changes the base too
        (before,) = rig.generate()
        rig.publish(change(rig.trainer, rig.publisher.version)).assert_right()
        assert rig.gap(before) > 2 * NOISE
    norm = rig.trainer.base_model.model.model.norm.weight.data
    norm[0] = torch.nan
    rig.publish(adapter_step(rig.trainer, 7))
    norm[0] = 1
    rig.publish(rig.trainer).assert_right()
    assert rig.vias() == ["start", "sparse", "sparse", "sparse", "reload", "sparse"]
    assert not [path for path in rig.folder.rglob("*.safetensors") if not path.is_symlink()]


def test_it_listens_on_loopback_and_demands_a_key_that_is_on_no_command_line(rig):
    process, server = psutil.Process(rig.engine.process.pid), rig.engine.server
    family = [process, *process.children(recursive=True)]
    hosts = {c.laddr.ip for each in family for c in each.net_connections() if c.status == "LISTEN"}
    assert hosts == {"127.0.0.1"}
    assert server.workspace.key not in " ".join(word for each in family for word in each.cmdline())
    route = "/pause" if server.package == "vllm" else "/pause_generation"
    assert httpx2.post(f"http://127.0.0.1:{server.port}{route}", json={}, trust_env=False).status_code == 401


def test_it_runs_the_model_runner_that_was_meant(rig, real):
    if real.name != "vllm" or real.device != "cpu":
        pytest.skip("only vLLM on a CPU has a choice")
    (runner,) = set(re.findall(r"\[(\w+)\.py:\d+\] Model loading took", (rig.folder / "log").read_text()))
    assert runner == (
        "model_runner" if os.environ.get("CUDA_VISIBLE_DEVICES") == "" else "standalone_model_runner"
    )


@pytest.fixture
def serve(nodes, real):
    """The start of a command, for a swarm with one version."""
    nodes.trainer = nodes.publisher(files=tiny_tokenizer())
    nodes.trainer.publish(model()).result(LONG)
    device = ["--device", real.device] if real.device else []
    return ["serve", nodes.trainer.invite, "--engine", real.name, "--engine-python", real.python, *device]


def test_a_failed_start_is_reported_with_its_cause(nodes, serve, real):
    causes = {
        "--no-such-flag": "unrecognized arguments: --no-such-flag",
        f"{CONTEXT[real.name]} 99999": "(99999) is greater than the derived",
        "--load-format pt": "Cannot find any model weights",  # in a rank
    }
    for wrong, words in causes.items():
        where = ["--home", nodes.folder / "a", "--listen", "127.0.0.1:0"]
        failed = pulse(*serve, *where, f"--engine-args={real.arguments} {wrong}")
        assert failed.returncode == 1 and words in failed.stderr.splitlines()[-1], failed.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_node_that_ends_leaves_no_process_memory_or_socket(nodes, serve, real, monkeypatch, number):
    with tempfile.TemporaryDirectory() as scratch:  # short enough for a socket
        monkeypatch.setenv("TMPDIR", scratch)
        node = nodes.process("a", *serve, f"--engine-args={real.arguments}")
        node.wait("serving", 1, 10 * LONG)
        assert nodes.trainer.generate(["a"], max_tokens=2, timeout=LONG)[0].version == 1
        children = psutil.Process(forks.real_pid(node.process)).children(recursive=True)
        inodes = leash.mapped([child.pid for child in children])
        segments = [path for inode, path in leash.segments().items() if inode in inodes]
        assert list(Path(scratch).glob("pulse-*/*"))
        os.kill(node.process.pid, number)
        assert node.process.wait(LONG) == (0 if number == signal.SIGTERM else -number)
        eventually(lambda: not {child.pid for child in children} & {pid for pid, _ in leash.processes()})
        assert not any(map(os.path.exists, segments))
        assert [
            path for path in Path(scratch).rglob("*") if not path.is_dir() and "p2pd" not in str(path)
        ] == []


@pytest.mark.timeout(1800)
def test_the_demo_trains_on_its_rollouts(nodes, real):
    options = ["--engine", real.name, "--engine-python", str(real.python), "--steps", "4"]
    nodes.callback((demo := NodeProcess("The demo", ["demo", *options])).stop)
    summary = demo.wait("engine", timeout=1800)
    assert (summary["sparse"], summary["matching"]) == (4, summary["tensors"]) and summary["rollouts"] > 0
    assert demo.process.wait(LONG) == 0
