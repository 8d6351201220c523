"""`pulse doctor`: each check, right and wrong."""

import json
import os
import socket
from types import SimpleNamespace

import pytest
import torch

from pulse_p2p.doctor import connection, resources
from pulse_p2p.engines.cards import Card, Hardware
from pulse_p2p.net import hivemind_api
from pulse_p2p.nodes.options import NodeOptions
from pulse_p2p.records.address import Endpoint
from pulse_p2p.records.invite import Invite
from pulse_p2p.records.run import Run
from pulse_p2p.store.home import Network
from tests.support.models import tiny_model, tiny_tokenizer
from tests.support.nodes import LONG, LOOPBACK, pulse

pytestmark = pytest.mark.slow

GB = 10**9
MANIFEST = SimpleNamespace(
    model_bytes=8 * GB,
    engine_bytes=8 * GB,
    unpacked_bytes=8 * GB,
    patch=SimpleNamespace(size=GB // 10),
    run=Run(dtype="BF16"),
)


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


@pytest.mark.parametrize(
    ("free", "quota", "remedy"),
    [(30, None, ""), (30, 10 * GB, "Raise --max-disk"), (10, 30 * GB, "Free some")],
)
def test_disk(monkeypatch, tmp_path, free, quota, remedy):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=free * GB))
    found = resources.disk(MANIFEST, tmp_path / "new" / "home", quota)
    assert (found.remedy or "").startswith(remedy) and found.verdict == ("warn" if remedy else "ok")


@pytest.mark.parametrize(
    ("card", "is_running", "verdict", "remedy"),
    [
        (Card("Card", 24 * GB, 24 * GB, 8), False, "ok", ""),
        (Card("Card", 24 * GB, 9 * GB, 8), False, "warn", "Close"),
        (Card("Card", 24 * GB, 7 * GB, 8), False, "fail", "Close"),
        (Card("Card", 24 * GB, 1 * GB, 8), True, "ok", ""),
        (Card("Card", 8 * GB, 8 * GB, 8), False, "fail", "Choose a larger card"),
        (Card("T4", 16 * GB, 16 * GB, 7), False, "fail", "Use a card of the RTX 30 series"),
    ],
)
def test_a_made_up_gpu(monkeypatch, card, is_running, verdict, remedy):
    made = SimpleNamespace(name="vllm", device_name=card.name, hardware=Hardware((card,)))
    monkeypatch.setattr(resources, "make_engine", lambda *_: made)
    found = resources.engine(MANIFEST, is_running, "vllm", None, None, None)[1]
    assert found.verdict == verdict and (found.remedy or "").startswith(remedy)


def test_a_quantised_model_counts_as_its_engine_holds_it(monkeypatch):
    manifest = SimpleNamespace(**vars(MANIFEST) | {"unpacked_bytes": 16 * GB})
    for name, verdict in [("vllm", "ok"), ("transformers", "fail")]:
        hardware = Hardware((Card("Card", 12 * GB, 12 * GB, 8),))
        made = SimpleNamespace(name=name, device_name="Card", hardware=hardware)
        monkeypatch.setattr(resources, "make_engine", lambda *_, made=made: made)
        assert resources.engine(manifest, False, name, None, None, None)[1].verdict == verdict
    monkeypatch.setattr(resources, "free_memory", lambda: 15 * GB)
    assert [resources.memory(manifest, False, on).verdict for on in ("Card", "cpu")] == ["ok", "fail"]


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
    assert follower.head.run.dtype == "BF16"
