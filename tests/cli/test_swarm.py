"""The network commands, as processes with real daemons."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from pulse_p2p.cli import meter as meter_module
from pulse_p2p.demo.process import NodeProcess
from tests import ROOT
from tests.support import forks
from tests.support.models import tiny_model, tiny_tokenizer, train
from tests.support.nodes import LONG, LOOPBACK, client_of, eventually, pulse
from tests.support.weights import Run, assert_same

pytestmark = pytest.mark.slow

CONFIGS = ROOT / "configs"


def alive(processes):
    def is_alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(is_alive, processes))


def test_publish_serve_join_and_status_across_restarts(nodes, tmp_path):
    model, folder = tiny_model(), tmp_path / "run"
    folder.mkdir()

    def save(step):
        train(model, step)
        model.save_pretrained(tmp_path / "saving")
        tiny_tokenizer().save_pretrained(tmp_path / "saving")
        (tmp_path / "saving").rename(folder / f"checkpoint-{step}")

    save(10)
    trainer = nodes.process("trainer", "publish", folder, "--config", CONFIGS / "trainer.toml")
    invite = trainer.wait("ready")["invite"]
    volunteer = nodes.process(
        "odd\x1b[2Jname", "serve", invite, "--config", CONFIGS / "volunteer.toml", "--api", "0"
    )
    assert volunteer.wait("synced")["via"] == "full"
    save(20)
    published, synced = trainer.wait("published", 2), volunteer.wait("synced", 2)
    assert (published["step"], published["digest"], synced["via"]) == (20, synced["digest"], "patch")
    assert 0 < published["patch_bytes"] < published["full_bytes"] / 10

    def status(*more):
        return pulse("status", invite, "--home", tmp_path / "trainer", "--listen", LOOPBACK, *more).stdout

    def listed():
        seen = json.loads(status("--json"))
        return seen["version"], [(peer["name"], peer["role"], peer["version"]) for peer in seen["peers"]]

    eventually(lambda: listed() == (2, [("trainer", "trainer", 2), ("odd?[2Jname", "volunteer", 2)]))
    assert "Version 2, step 20" in status()
    assert pulse("invite", "--home", tmp_path / "trainer").stdout.strip() == invite

    pids = [forks.real_pid(node.process) for node in (trainer, volunteer)]
    daemons = [child for pid in pids for child in psutil.Process(pid).children()]
    assert len(daemons) >= 2
    assert trainer.stop() == 0
    volunteer.stop(kill=True)
    eventually(lambda: not alive(daemons))

    save(15)
    # From here on each is a new interpreter, whose threads import what they need as they go.
    volunteer = nodes.process("odd\x1b[2Jname", "serve", invite, "--api", "0", is_fresh=True)
    assert volunteer.wait("serving")["version"] == 2
    assert [event["event"] for event in volunteer.events] == ["ready", "synced", "serving"]
    trainer = nodes.process("trainer", "publish", folder, "--dtype", "bf16", "--api", "0", is_fresh=True)
    assert trainer.wait("ready")["invite"] == invite
    assert (trainer.wait("published")["version"], trainer.wait("published")["step"]) == (3, 15)
    assert volunteer.wait("synced", 3)["via"] == "patch"

    client = client_of(volunteer.wait("ready")["api"])
    assert client.completions.create(model="", prompt="Hi", extra_body={"min_version": 3}).policy_version == 3
    # The first requests make the trainer load the tokenizer, and they come at once.
    with ThreadPoolExecutor(8) as pool:
        create = client_of(trainer.wait("ready")["api"]).completions.create
        assert set(pool.map(lambda _: create(model="", prompt="Hi").policy_version, range(8))) == {3}

    assert trainer.stop() == 0
    entry = volunteer.wait("ready")["addresses"][0]
    joiner = nodes.process(
        "joiner", "join", invite, "--peer", entry, "--until", "3", "--export", tmp_path / "out", is_fresh=True
    )
    assert joiner.process.wait(LONG) == 0
    expected = {
        name: t.bfloat16() for name, t in load_file(folder / "checkpoint-15" / "model.safetensors").items()
    }
    assert_same(load_file(tmp_path / "out" / "model.safetensors"), expected)
    assert json.loads((tmp_path / "out" / "config.json").read_text())["dtype"] == "bfloat16"
    assert (tmp_path / "out" / "tokenizer.json").exists()
    assert volunteer.stop() == 0


def test_join_takes_options_from_flags_over_the_environment_over_a_config(nodes, tmp_path):
    run, publisher = Run(), nodes.publisher()
    start = run.weights
    publisher.publish(
        weights := start | {"layers.0.weight": torch.ones(40_000, dtype=torch.bfloat16)}
    ).result(LONG)
    save_file(start, tmp_path / "start.safetensors")
    config = f'invite = "{publisher.invite}"\nlisten = "{LOOPBACK}"\nfrom = "start.safetensors"\n'
    config += 'home = "config"\nexport = "config-out"\napi_key = "for another command"\n'
    (tmp_path / "c.toml").write_bytes(config.replace("\n", "\r\n").encode("utf-8-sig"))
    environment = os.environ | {"PULSE_HOME": "variable", "PULSE_EXPORT": "variable-out"}
    result = pulse("join", "--config", "c.toml", "--export", "flag-out", cwd=tmp_path, env=environment)
    assert result.returncode == 0, result.stderr
    assert "Synced version 1 via repair" in result.stdout
    assert {path.name for path in tmp_path.iterdir() if path.is_dir()} == {"trainer", "variable", "flag-out"}
    assert_same(load_file(tmp_path / "flag-out" / "model.safetensors"), weights)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('lisen = "x"', "Did you mean 'listen'"),
        ("home = ", "not valid TOML"),
        ("home = [1]", "single value"),
        ("[serve]", "the table"),
        ('json = "maybe"', "c.toml, 'json' is not valid"),
    ],
)
def test_a_bad_config_is_named(tmp_path, text, words):
    (tmp_path / "c.toml").write_text(text)
    result = pulse("invite", "--config", tmp_path / "c.toml")
    assert (result.returncode, words in result.stderr) == (1, True)


def test_with_nobody_there_status_fails_and_join_keeps_trying(nodes, tmp_path):
    publisher = nodes.publisher()
    publisher.publish(Run().weights)
    publisher.close()
    result = pulse("status", publisher.invite, "--home", tmp_path / "none", "--listen", LOOPBACK)
    assert (result.returncode, "None of the swarm's entry points" in result.stderr) == (1, True)
    joiner = nodes.process("joiner", "join", publisher.invite, "--until", "1")
    eventually(lambda: any("Still trying" in line for line in list(joiner.log)))
    nodes.publisher()
    assert joiner.process.wait(LONG) == 0


def test_a_long_transfer_prints_plain_progress_and_a_short_one_none(monkeypatch, capsys):
    clock = [1000.0]
    monkeypatch.setattr(meter_module, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    with meter_module.Meter() as meter:
        meter.show("Short", 1, 2)
        meter.show("Short", 2, 2)
        for second in range(8):
            meter.show("Joining", second * 10**6, 10**7)
            clock[0] += 1
    assert capsys.readouterr().err.splitlines() == [
        "Joining: 10% of 10.0 MB, 1.00 MB/s, 9 s left",
        "Joining: 60% of 10.0 MB, 1.00 MB/s, 4 s left",
    ]


WITH_FORKED_VOLUNTEERS = """
import functools, pathlib, sys
from pulse_p2p.__main__ import main
from pulse_p2p.demo.process import NodeProcess
from pulse_p2p.demo.run import _Swarm
from tests.support import forks
from tests.support.nodes import eventually

def publish_and_be_seen(swarm, trainer, step, reward, publish=_Swarm.publish, folder=sys.argv[1]):
    publish(swarm, trainer, step, reward)
    eventually(pathlib.Path(folder, f"seen {step + 1}").exists)

_Swarm.publish = publish_and_be_seen
NodeProcess.__init__ = functools.partialmethod(NodeProcess.__init__, prefix=forks.prefix())
del sys.argv[1:5]  # FOLDER python -m pulse_p2p
main()
"""


def family(process):
    """What it runs, and all that this has started, even by way of the forks' server."""
    with suppress(psutil.NoSuchProcess):  # a library may run a short command
        program = psutil.Process(forks.real_pid(process))
        return {program}.union(*map(family, program.children()))
    return set()


def test_the_demo_trains_a_real_model_and_leaves_nothing_behind(nodes, monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT)
    prefix = [*forks.prefix(), sys.executable, "-c", WITH_FORKED_VOLUNTEERS, tmp_path]
    demo, seen = NodeProcess("The demo", ["demo", "--steps", "4"], prefix=prefix), set()
    nodes.callback(demo.stop)
    for version in range(1, 6):  # it waits after each, so that no node ends while they are listed
        demo.wait("spread", version)
        seen |= family(demo.process)
        (tmp_path / f"seen {version}").touch()
    assert "Paris" in demo.wait("answered", 5)["answer"]
    assert demo.process.wait(LONG) == 0
    assert len(seen) >= 12  # the trainer and five volunteers, each with its daemon
    assert not alive(seen)
    spreads = [event for event in demo.events if event["event"] == "spread"]
    assert [spread["matching"] for spread in spreads] == [3, 3, 2, 2, 4]
    assert [sum(spread["rollouts"].values()) for spread in spreads] == [0, 8, 8, 8, 8]
    assert all(0 < spread["patch_bytes"] < spread["full_bytes"] / 100 for spread in spreads[1:])
    assert {event["name"]: event["via"] for event in demo.events if "via" in event} == {
        "C": "patch",
        "D": "full",
    }
