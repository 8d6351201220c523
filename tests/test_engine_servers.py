"""vLLM and SGLang going wrong, which takes stand-ins; and how they are found, started and stopped."""

import os
import signal
import sys

import httpx2
import numpy as np
import psutil
import pytest
import torch

from pulse_p2p import EngineError, InputError
from pulse_p2p.codec.change import Change
from pulse_p2p.engines.catalog import SERVERS, make_engine
from pulse_p2p.engines.servers.worker import job
from pulse_p2p.engines.servers.workspace import Workspace
from pulse_p2p.records.layout import Block, Layout, TensorSpec
from pulse_p2p.weights.packing import Packer
from pulse_p2p.weights.tensors import to_numpy
from tests.support.engines import NOISE, Rig, model, standin_environment, step
from tests.support.models import tiny_tokenizer
from tests.support.nodes import LONG, Nodes, eventually, pulse

both = pytest.mark.parametrize("name", SERVERS)


@pytest.fixture(scope="module", params=SERVERS)
def running(request, tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("server")) as nodes:
        yield Rig(nodes, request.param, "--quirk pairs")


@pytest.fixture
def rig(running):
    running.publish(model()).notes()
    return running


def test_an_update_is_sparse_and_writes_no_checkpoint(rig, monkeypatch):
    monkeypatch.delattr("pulse_p2p.engines.servers.workspace.SafetensorsWriter")
    rig.publish(step(rig.trainer, 0)).assert_right()
    rig.publish(rig.trainer)
    assert rig.notes() == ["sparse"]
    assert not list(rig.folder.rglob("*.safetensors"))


def test_a_tensor_that_is_fused_only_with_its_partner_changes_alone(rig):
    rig.trainer.model.layers[0].mlp.up_proj.weight.data[::2] *= -2
    rig.publish(rig.trainer).assert_right()
    assert rig.notes() == ["sparse"]


@pytest.mark.parametrize("fault", ["halfway", "skips a rank", "inside"])
def test_after_a_failed_update_it_claims_no_version_until_it_has_reloaded(rig, fault, monkeypatch, caplog):
    claims, offer = [], rig.node.volunteer._caller.offer
    monkeypatch.setattr(rig.node.volunteer._caller, "offer", lambda v, n: claims.append(v) or offer(v, n))
    rig.fault(fault)
    rig.publish(step(rig.trainer, 0)).assert_right()
    assert rig.notes()[-1] == "dense" and "failed" in caplog.text
    assert (claims[0], claims[-1]) == (0, rig.publisher.version)
    rig.publish(step(rig.trainer, 1)).assert_right()
    assert rig.notes() == ["sparse"]


def test_a_prefix_cache_that_outlives_an_update_is_not_used(rig):
    rig.generate()
    rig.fault("keeps cache")
    rig.publish(step(rig.trainer, 0)).assert_right()
    assert not (rig.folder / "fault").exists()


def test_a_new_nan_takes_one_dense_reload(rig):
    rig.trainer.model.norm.weight.data[0] = torch.nan
    rig.publish(rig.trainer).publish(model()).assert_right()
    assert rig.notes() == ["dense", "sparse"]


@pytest.mark.parametrize("fault", ["dies", "refuses"])
def test_a_batch_that_fails_midway_is_done_again(rig, fault, caplog):
    rig.fault(fault)
    rig.assert_right()
    assert "A batch from the trainer failed" in caplog.text


def test_raw_and_scaled_rows_share_a_batch(rig):
    futures = [
        rig.publisher.submit([[1, 2, 3]], max_tokens=20, temperature=0.6, scale_logprobs=bool(n % 2))
        for n in range(6)
    ]
    assert all(rig.gap(f.result(LONG)[0], 0.6 if n % 2 else 1) < NOISE for n, f in enumerate(futures))


@both
def test_a_row_that_an_engine_will_not_do_fails_alone_and_only_once(nodes, name, caplog):
    rig = Rig(nodes, name, "--max-model-len 40").publish(model())
    wrong = {
        "after 37 of 50 tokens": ([1, 2, 3], {"max_tokens": 50}),
        "refused": ([1] * 45, {"max_tokens": 1}),
    }
    if name == "vllm":
        wrong["temperature of 3"] = [1], {"max_tokens": 1, "temperature": 3}
    for words, (prompt, options) in wrong.items():
        caplog.clear()
        bad = rig.publisher.submit([prompt], **{"temperature": 0} | options)
        good = rig.publisher.submit([[1, 2, 3]], max_tokens=37, temperature=0)
        with pytest.raises(InputError, match=words):
            bad.result(LONG)
        assert len(good.result(LONG)[0].token_ids) == 37
        assert caplog.text.count("A batch from the trainer failed") == 1


def test_an_engine_that_is_killed_is_said_to_be(rig, caplog):
    os.kill(rig.engine.process.pid, signal.SIGKILL)
    eventually(lambda: "signal 9" in caplog.text)
    rig.assert_right()


@pytest.mark.parametrize("arguments", ["--dp-size 2", "--speculative-algorithm EAGLE"])
def test_settings_that_sglang_would_get_wrong_are_refused(nodes, arguments):
    rig = Rig(nodes, "sglang", arguments)
    rig.publisher.publish(model()).result(LONG)
    assert "with these --engine-args" in rig.error()


def test_it_listens_on_loopback_and_demands_a_key_that_is_on_no_command_line(rig):
    process, server = psutil.Process(rig.engine.process.pid), rig.engine.server
    assert {c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"} == {"127.0.0.1"}
    assert server.workspace.key not in " ".join(process.cmdline())
    route = "/pause" if server.package == "vllm" else "/pause_generation"
    assert httpx2.post(f"http://127.0.0.1:{server.port}{route}", json={}, trust_env=False).status_code == 401


@pytest.mark.parametrize(
    ("name", "arguments", "words"),
    [
        ("vllm", "--quantization fp8", "repacks or derives"),
        ("sglang", "--quantization fp8", "repacks or derives"),
        ("vllm", "--quirk derived", "repacks or derives"),
        ("sglang", "--quirk assigns", "repacks or derives"),
        ("sglang", "--quirk crashes", "a sparse update broke it"),
    ],
)
def test_a_model_that_sparse_updates_would_get_wrong_is_found_out(nodes, name, arguments, words, caplog):
    rig = Rig(nodes, name, arguments).publish(model())
    assert words in caplog.text and rig.notes()
    for seed in range(2):
        rig.publish(step(rig.trainer, seed)).assert_right()
    assert rig.notes() == ["dense", "dense"]
    assert not rig.node.follower.keeper.feed.wanted


def test_a_hostile_config_reaches_the_engine_defused_and_the_quota_holds(nodes):
    rig, trainer = Rig(nodes, "vllm", max_disk="7MB"), model()
    trainer.config.auto_map = {"AutoModel": "evil.Model"}
    rig.publish(trainer)
    assert "evil" not in (rig.folder / "model" / "config.json").read_text()
    assert not list(rig.folder.parent.glob("weights/*.safetensors"))  # two copies would not have fitted
    rig.publisher.publish(model(layers=5)).result(LONG)
    assert "--max-disk" in rig.error()


def test_the_last_value_of_an_element_counts(tmp_path, monkeypatch):
    spec, far = TensorSpec("w", "BF16", (1 << 33,)), 1 << 32
    layout, workspace, loaded = Layout.of([spec], {}), Workspace(tmp_path / "engine"), []

    def changes(offset, indices, value):
        values = to_numpy(torch.full([len(indices)], value, dtype=torch.bfloat16))
        packer = Packer(layout, 1000)
        packer.add(Block(spec, offset, offset + 10), Change(np.array(indices, np.int32), values))
        return packer.finish()[0]

    monkeypatch.setattr(job, "FOLDER", workspace.path)
    steps = [changes(far, [5, 0], 1.0), changes(0, [3], 2.0), changes(far, [5], 3.0)]
    with workspace.job(layout, steps), workspace.reported_by(1):
        job.run(loaded.extend, torch.device("cpu"))
    assert (loaded[0].indices.tolist(), loaded[0].values.tolist()) == ([3, far, far + 5], [2, 1, 3])


@both
def test_what_is_missing_is_named_before_anything_starts(name, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    environment = standin_environment(tmp_path)
    for python, arguments, error, words in [
        (None, None, EngineError, f"pip install {name}=="),
        (environment, None, EngineError, "finds no GPU"),
        (tmp_path / "absent", None, EngineError, "No such file.*--engine-python"),
        (environment, "--host=0.0.0.0", InputError, "--host itself"),
        (environment, "--x 'open", InputError, "no closing quotation"),
    ]:
        with pytest.raises(error, match=words):
            make_engine(name, None, None, python, arguments)


def test_pulse_serve_reports_a_failed_start_and_leaves_no_engine_behind(nodes):
    publisher = nodes.publisher(files=tiny_tokenizer())
    publisher.publish(model()).result(LONG)
    command = ["serve", publisher.invite, "--engine", "sglang", "--device", "cpu"]
    where = ["--home", nodes.folder / "a", "--listen", "127.0.0.1:0"]
    assert "is not installed" in pulse(*command, *where, "--engine-python", sys.executable).stderr
    assert not (nodes.folder / "a").exists()

    command += ["--engine-python", standin_environment(nodes.folder)]
    failed = pulse(*command, *where, "--engine-args", "--no-such-flag")
    assert failed.returncode == 1 and "unrecognized arguments: --no-such-flag" in failed.stderr

    for number in (signal.SIGTERM, signal.SIGKILL):
        (node := nodes.process("a", *command)).wait("serving", 1)
        assert publisher.generate(["a"], max_tokens=2, timeout=LONG)[0].version == 1
        children = psutil.Process(node.process.pid).children(recursive=True)
        (engine,) = [child for child in children if "sglang.launch_server" in child.cmdline()]
        os.kill(node.process.pid, number)
        eventually(lambda engine=engine: not engine.is_running() or engine.status() == psutil.STATUS_ZOMBIE)
        assert node.process.wait(LONG) == (0 if number == signal.SIGTERM else -number)
