"""`pulse doctor`: each check, right and wrong."""

import json
import os
import socket
from types import SimpleNamespace

import pytest
import torch

from pulse_p2p.doctor import connection, resources
from pulse_p2p.engines import catalog
from pulse_p2p.engines.cards import Card, Hardware
from pulse_p2p.net import hivemind_api
from pulse_p2p.nodes.options import EngineOptions, JoinOptions, NodeOptions
from pulse_p2p.records.address import Endpoint
from pulse_p2p.records.invite import Invite
from pulse_p2p.store.home import Network
from tests.support.manifests import qwen3_8b
from tests.support.models import tiny_model, tiny_tokenizer
from tests.support.nodes import LONG, LOOPBACK, pulse

pytestmark = pytest.mark.slow

GB = 10**9


@pytest.fixture
def invite(nodes):
    publisher = nodes.publisher(files=tiny_tokenizer())
    publisher.publish(tiny_model()).result(LONG)
    return publisher.invite


def examined(invite=None, listen=LOOPBACK, announce=()):
    options = NodeOptions(listen=listen, announce=announce)
    link = connection.examine(invite and Invite.parse(invite), [], options, Network())
    assert all(finding.remedy for finding in link.findings if finding.verdict in ("warn", "fail"))
    return {finding.check: finding for finding in link.findings}


def test_beside_a_running_node_with_a_clock_that_is_off(nodes, invite, tmp_path):
    follower = nodes.follower(invite, "a")
    follower.wait(1, LONG)
    (tmp_path / "sitecustomize.py").write_text(
        "import time; real = time.time; time.time = lambda: real() - 600"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "PULSE_HOME": str(tmp_path / "a")}
    done = pulse("doctor", invite, "--listen", LOOPBACK, "--device", "cpu", "--json", env=environment)
    ready, *checks = map(json.loads, done.stdout.splitlines())
    found = {check["check"]: check for check in checks}
    assert (done.returncode, ready["event"]) == (0, "ready")
    assert {name: check["verdict"] for name, check in found.items()} == dict.fromkeys(
        ["daemon", "swarm", "reachability", "memory", "disk", "gpu"], "ok"
    ) | {"clock": "warn", "nat": "skip"}
    assert "10 min behind" in found["clock"]["text"]
    assert f":{follower.addresses[0].split('/')[4]}." in found["reachability"]["text"]


def test_without_an_invite_a_failure_exits_1_with_its_remedy(tmp_path):
    (tmp_path / "file").touch()
    done = pulse("doctor", "--home", tmp_path / "file" / "home", "--listen", LOOPBACK, "--engine", "vllm")
    assert (done.returncode, done.stderr) == (1, "Error: 2 checks failed: disk, gpu.\n")
    assert "Remedy: Choose another --home." in done.stdout and "Remedy: Run `pip install vllm" in done.stdout


def test_a_port_that_leads_nowhere_is_found_out(invite):
    assert examined(invite)["reachability"].verdict == "ok"
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        found = examined(invite, announce=[f"127.0.0.1:{port}"])["reachability"]
    assert found.verdict == "warn" and f"forward port {port}" in found.remedy


def test_a_housemate_that_gets_through_does_not_make_the_port_open():
    listen = Endpoint("192.168.1.2", 4001)
    housemate, beyond_two_routers = (listen, True), (Endpoint("100.64.0.7", 4001), False)
    assert connection._most_telling([housemate, beyond_two_routers], listen) == beyond_two_routers


def test_a_busy_port_a_dead_swarm_and_a_daemon_that_cannot_run(nodes, monkeypatch, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        found = examined((publisher := nodes.publisher()).invite, f"127.0.0.1:{busy.getsockname()[1]}")
    assert found["reachability"].verdict == "fail" and "no version yet" in found["swarm"].text
    publisher.close(0)
    assert examined(publisher.invite)["swarm"].verdict == "fail"
    monkeypatch.setattr(hivemind_api.load(), "daemon", str(tmp_path / "absent"))
    assert examined()["daemon"].verdict == "fail"


@pytest.fixture
def made_up(monkeypatch, tmp_path):
    def examine(manifest, memory=64, disk=500, card=(24, 24, 8), name="vllm", is_running=False, **options):
        cards = (Card("Card", card[0] * GB, card[1] * GB, card[2]),) if card else ()
        made = SimpleNamespace(name=name, device_name="Card" if card else "cpu", hardware=Hardware(cards))
        monkeypatch.setattr(catalog, "make_engine", lambda *_: made)
        for module in (resources, catalog):
            monkeypatch.setattr(module, "free_memory", lambda: memory * GB)
        monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=disk * GB))
        wanted = EngineOptions(engine=name, device=None if card else "cpu")
        found = resources.examine(
            manifest, is_running, wanted, JoinOptions(**options), tmp_path / "new" / "home"
        )
        return SimpleNamespace(**{finding.check: finding for finding in found})

    return examine


def test_a_gaming_pc_can_serve_8b_with_the_weights_on_disk(made_up):
    found = made_up(qwen3_8b(group=32), memory=7, card=(12, 11, 8), name="llama.cpp")
    assert [each.verdict for each in vars(found).values()] == ["ok"] * 3
    assert "weights on disk" in found.memory.text and "to disk a day" in found.disk.text
    assert "8.04 GB of GPU memory" in found.gpu.text and "13,000 tokens" in found.gpu.text
    assert "weights in memory" in made_up(qwen3_8b()).memory.text
    assert "weights on disk" in made_up(qwen3_8b(), max_memory="2GB").memory.text


@pytest.mark.parametrize(
    ("machine", "verdict", "remedy"),
    [
        ({"disk": 50}, "ok", ""),
        ({"disk": 50, "max_disk": 10 * GB}, "warn", "Raise --max-disk"),
        ({"disk": 10, "max_disk": 50 * GB}, "warn", "Free some"),
        ({"disk": 30, "memory": 8}, "fail", "Free some"),
        ({"disk": 30, "memory": 23}, "warn", "Free some"),  # so it stays in memory, though that is tight
    ],
)
def test_disk(made_up, machine, verdict, remedy):
    found = made_up(qwen3_8b(), **machine).disk
    assert (found.remedy or "").startswith(remedy) and found.verdict == verdict


@pytest.mark.parametrize(
    ("card", "is_running", "verdict", "remedy"),
    [
        ((24, 24, 8), False, "ok", ""),
        ((24, 17, 8), False, "warn", "Closing"),
        ((24, 7, 8), False, "fail", "Close"),
        ((24, 1, 8), True, "ok", ""),
        ((8, 8, 8), False, "fail", "Help with `pulse join`"),
        ((32, 32, 7), False, "fail", "Install it"),
    ],
)
def test_a_made_up_gpu(made_up, card, is_running, verdict, remedy):
    found = made_up(qwen3_8b(), card=card, is_running=is_running).gpu
    assert found.verdict == verdict and (found.remedy or "").startswith(remedy)


def test_a_quantised_model_counts_as_its_engine_holds_it(made_up):
    manifest = qwen3_8b(unpacked_bytes=32 * GB)
    assert [made_up(manifest, name=name).gpu.verdict for name in ("vllm", "transformers")] == ["ok", "fail"]
    assert made_up(manifest, memory=21, card=None, name="transformers").gpu.verdict == "fail"


def test_the_manifest_has_the_size_of_a_quantised_model_once_it_is_unpacked(nodes, tmp_path):
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "fp8"}}')
    publisher = nodes.publisher(files=tmp_path)
    codes, norm = torch.ones(64, 64).to(torch.float8_e4m3fn), torch.ones(64).bfloat16()
    publisher.publish({"w": codes, "w_scale_inv": torch.ones(1), "norm": norm}).result(LONG)
    (follower := nodes.follower(publisher.invite, "a")).wait(1, LONG)
    assert follower.head.unpacked_bytes == follower.head.model_bytes + 64 * 64


def test_the_manifest_names_the_dtype_that_an_engine_computes_in(nodes):
    publisher = nodes.publisher(files=tiny_tokenizer(), dtype=torch.bfloat16, quantize="int8")
    publisher.publish(tiny_model()).result(LONG)
    (follower := nodes.follower(publisher.invite, "a")).wait(1, LONG)
    run, config = follower.head.run, tiny_model().config
    assert (run.dtype, run.group, run.context) == ("BF16", 32, config.max_position_embeddings)
    assert run.token_bytes == 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    assert (run.embedding, run.is_tied) == (config.vocab_size * config.hidden_size, True)
