"""A server going wrong on demand, which takes a stand-in; and how an installed one is found."""

import itertools
import os
import signal
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
import torch

from pulse_p2p import EngineError, InputError
from pulse_p2p.checkpoints.tensors import to_numpy
from pulse_p2p.codec.change import Change
from pulse_p2p.engines.catalog import SERVERS, make_engine
from pulse_p2p.engines.drawing.noise import NOISES
from pulse_p2p.engines.servers import probe, streams
from pulse_p2p.engines.servers.server import NotFinite
from pulse_p2p.engines.servers.worker import job
from pulse_p2p.engines.servers.workspace import Workspace
from pulse_p2p.records.layout import Block, Layout, TensorSpec
from pulse_p2p.records.work import GUMBEL, Part, Row, Sampling
from pulse_p2p.rollouts.protocol import HandedBack
from pulse_p2p.rollouts.trainer.scheduling.scheduler import Scheduler
from pulse_p2p.updates.changes import Packer
from tests.support.engines import NOISE, Rig, model, standin_environment, step
from tests.support.nodes import LONG, Nodes, eventually, pulse

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("server")) as nodes:
        yield Rig(nodes, "vllm", "--quirk pairs")


@pytest.fixture
def rig(running):
    running.publish(model()).notes()
    return running


def test_a_tensor_that_is_fused_only_with_its_partner_changes_alone(rig):
    rig.trainer.model.layers[0].mlp.up_proj.weight.data[::2] *= -2
    rig.publish(rig.trainer).assert_right()
    assert rig.notes() == ["sparse"]


@pytest.mark.parametrize("fault", ["halfway", "skips a rank", "inside"])
def test_after_a_failed_update_it_claims_no_version_until_it_has_reloaded(rig, fault, monkeypatch, caplog):
    claims, offer = [], rig.node.volunteer._client.offer
    monkeypatch.setattr(rig.node.volunteer._client, "offer", lambda r: claims.append(r.version) or offer(r))
    rig.fault(fault)
    rig.publish(step(rig.trainer, 0)).assert_right()
    assert rig.notes()[-1] == "dense" and "failed" in caplog.text
    assert [version for version, _ in itertools.groupby(claims)][-2:] == [0, rig.publisher.version]
    rig.publish(step(rig.trainer, 1)).assert_right()
    assert rig.notes() == ["sparse"]


def test_a_prefix_cache_that_outlives_an_update_is_not_used(rig):
    rig.generate()
    rig.fault("keeps cache")
    rig.publish(step(rig.trainer, 0)).assert_right()
    assert not (rig.folder / "fault").exists()


@pytest.mark.parametrize("fault", ["dies", "refuses"])
def test_a_batch_that_fails_midway_is_done_again(rig, fault, caplog):
    rig.fault(fault)
    rig.assert_right()
    assert "A batch from the trainer failed" in caplog.text


def test_an_engine_that_is_killed_is_said_to_be(rig, caplog):
    os.kill(rig.engine.process.pid, signal.SIGKILL)
    eventually(lambda: "signal 9" in caplog.text)
    rig.assert_right()


def test_a_row_that_the_server_sets_aside_goes_back_to_the_trainer_and_comes_whole(rig, monkeypatch):
    monkeypatch.setattr(streams, "_STARVED_SECONDS", 0.0)
    monkeypatch.setattr(streams, "_LONGEST_READ", 0.0)
    heard, received = [], Scheduler.received
    monkeypatch.setattr(Scheduler, "received", lambda *given: heard.append(given[2]) or received(*given))
    rig.fault("sets aside")
    rollouts = rig.generate(n=2, max_tokens=30, ignore_eos=True)
    assert all(len(rollout.token_ids) == 30 and rig.gap(rollout) < NOISE for rollout in rollouts)
    assert any(isinstance(message, HandedBack) for message in heard)
    assert not rig.worker.standing.withholding


def test_the_context_is_read_back_from_the_server(rig):
    assert "--max-model-len auto" in " ".join(psutil.Process(rig.engine.process.pid).cmdline())
    assert rig.worker.context == rig.engine.server.context == rig.trainer.config.max_position_embeddings


def test_sglang_is_held_to_its_cache_and_to_a_rows_own_end_tokens(tmp_path):
    server = SERVERS["sglang"](Workspace(tmp_path / "engine"), 1)
    model().config.save_pretrained(server.workspace.model)
    info = dict.fromkeys(["dp_size", "tp_size", "pp_size"], 1) | {"speculative_algorithm": None}
    server.call = lambda _: info | {"max_req_input_len": 994, "max_total_num_tokens": 1000, "page_size": 16}
    server.meet()
    assert 900 < server.context < 1000 - 16
    requests = [
        server.request(Row((1,), 0, Sampling(5, end_tokens=ends)), "") for ends in [(), (7,), (7, 256)]
    ]
    assert [request["sampling_params"]["ignore_eos"] for request in requests] == [True, True, False]


def test_vllm_is_refused_if_it_speculates_without_a_flag(tmp_path):
    server = SERVERS["vllm"](Workspace(tmp_path / "engine"), 1)
    server.call = lambda *_: {"results": [{"speculates": True}]}
    with pytest.raises(EngineError, match="speculative"):
        server.meet()


@pytest.mark.parametrize(
    ("seeded", "found"), [(99, GUMBEL), (1, None)], ids=["all tokens", "the first alone"]
)
def test_the_noise_must_explain_every_token_of_a_request(rig, monkeypatch, seeded, found):
    def draw(_, row):
        parts, random = [], torch.Generator().manual_seed(0)
        for place in range(row.sampling.max_tokens):
            logprobs = torch.randn(20, generator=random).log_softmax(0)
            noise = NOISES[GUMBEL](row.seed + (place >= seeded), len(row.prompt) - 1 + place, 20)
            token = int((logprobs / row.sampling.temperature + noise).argmax())
            parts.append(Part.of(0, [token], [float(logprobs[token])], [list(enumerate(logprobs.tolist()))]))
        return Part.joined(parts)

    monkeypatch.setattr(streams, "draw", draw)
    assert probe.noise(rig.engine.server, rig.engine.probed) == found


@pytest.mark.parametrize("shape", [(1000,), (50, 20), (2, 5, 100)])
def test_changes_are_written_a_slice_at_a_time(monkeypatch, shape):
    weight, sizes = torch.zeros(shape), []
    monkeypatch.setattr(job, "SLICE", 64)
    monkeypatch.setattr(job, "_copy", lambda a, b, _, copy=job._copy: sizes.append(b.numel()) or copy(a, b))
    loader = SimpleNamespace(load_weights=lambda tensors: weight.copy_(tensors[0][1]))
    indices = torch.arange(3, 1000, 7, dtype=torch.int32)
    job.write(loader, [job.Patch("w", shape, indices.bfloat16(), indices)])
    assert torch.equal(weight.view(-1), torch.zeros(1000).index_put((indices,), indices.bfloat16().float()))
    assert max(sizes) <= 64


@pytest.mark.parametrize(
    ("setting", "words"),
    [({"dp_size": 2}, "data-parallel"), ({"speculative_algorithm": "EAGLE"}, "speculative")],
)
def test_settings_that_sglang_would_get_wrong_are_refused(tmp_path, setting, words):
    server = SERVERS["sglang"](Workspace(tmp_path / "engine"), 1)
    server.call = lambda _: {"dp_size": 1, "speculative_algorithm": None} | setting
    with pytest.raises(EngineError, match=words):
        server.meet()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--quantization fp8", "repacks or derives"),
        ("--quirk derived", "repacks or derives"),
        ("--quirk assigns", "repacks or derives"),
        ("--quirk crashes", "a sparse update broke it"),
    ],
)
def test_a_model_that_sparse_updates_would_get_wrong_is_found_out(nodes, arguments, words, caplog):
    rig = Rig(nodes, "vllm", arguments).publish(model())
    assert words in caplog.text and rig.notes()
    for seed in range(2):
        rig.publish(step(rig.trainer, seed)).assert_right()
    assert rig.notes() == ["dense", "dense"]
    assert not rig.node.follower.writer.feed.wanted


def test_a_hostile_config_reaches_the_engine_defused_and_the_quota_holds(nodes):
    rig, trainer = Rig(nodes, "vllm", max_disk="7MB"), model()
    trainer.config.auto_map = {"AutoModel": "evil.Model"}
    rig.publish(trainer)
    assert "evil" not in (rig.folder / "model" / "config.json").read_text()
    assert not list(rig.folder.parent.glob("weights/*.safetensors"))  # two copies would not have fitted
    rig.publisher.publish(model(layers=5)).result(LONG)
    assert "--max-disk" in rig.error()


def test_the_last_value_of_an_element_counts(tmp_path):
    spec, far = TensorSpec("w", "BF16", (1 << 33,)), 1 << 32
    layout, workspace, loaded = Layout.of([spec], {}), Workspace(tmp_path / "engine"), []

    def changes(offset, indices, value):
        values = to_numpy(torch.full([len(indices)], value, dtype=torch.bfloat16))
        packer = Packer(layout, 1000)
        packer.add(Block(spec, offset, offset + 10), Change(np.array(indices, np.int32), values))
        return packer.finish(2)

    steps = [changes(far, [5, 0], 1.0), changes(0, [3], 2.0), changes(far, [5], 3.0)]
    with workspace.job(layout, steps), workspace.reported_by(1):
        job.run(workspace.path, loaded.extend, torch.device("cpu"))
    assert (loaded[0].indices.tolist(), loaded[0].values.tolist()) == ([3, far, far + 5], [2, 1, 3])


@pytest.mark.parametrize("name", SERVERS)
def test_what_is_missing_is_named_before_anything_starts(name, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    environment = standin_environment(tmp_path)
    (tmp_path / "packages" / name).mkdir(parents=True)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "packages"))
    for python, arguments, error, words in [
        (environment, None, EngineError, "finds no GPU|has an .* GPU, but"),
        (environment, "--config my.yaml", InputError, "Put its flags"),
        (environment, f"{SERVERS[name].speculative[0]}=x", InputError, "Speculative decoding"),
        (tmp_path / "absent", None, EngineError, "No such file.*--engine-python"),
        (environment, "--host=0.0.0.0", InputError, "--host itself"),
        (environment, "--x 'open", InputError, "no closing quotation"),
    ]:
        with pytest.raises(error, match=words):
            make_engine(name, None, None, python, arguments)
    monkeypatch.delenv("PYTHONPATH")
    with pytest.raises(EngineError, match=f"pip install {name}=="):
        make_engine(name)


def test_pulse_serve_makes_no_home_for_an_engine_that_is_not_installed(nodes):
    where = ["--home", nodes.folder / "a", "--listen", "127.0.0.1:0", "--engine-python", sys.executable]
    assert "is not installed" in pulse("serve", nodes.publisher().invite, "--engine", "sglang", *where).stderr
    assert not (nodes.folder / "a").exists()


def test_noise_that_diverged_weights_cannot_show_is_tried_on_the_next_version(nodes, monkeypatch):
    monkeypatch.setattr(probe, "noise", tried := Mock(side_effect=[NotFinite(), GUMBEL]))
    rig = Rig(nodes, "vllm").publish(model())
    assert not rig.worker.noise
    for seed in range(2):
        assert rig.publish(step(rig.trainer, seed)).worker.noise == GUMBEL
    assert tried.call_count == 2
