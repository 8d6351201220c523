"""A trainer's earlier versions: what its home keeps, and naming one."""

import json

import pytest
import torch
from safetensors.torch import load_file

from pulse_p2p import HomeError, InputError
from pulse_p2p.nodes.trainer.publisher import parts_of
from pulse_p2p.records.invite import Invite
from pulse_p2p.store.stored import Stored
from tests.support.mirrors import Published, disk, exported
from tests.support.nodes import LONG, eventually, pulse
from tests.support.weights import Run, assert_same

MODEL = 8 * 40_000 * 2


@pytest.fixture(autouse=True)
def patient_closing(monkeypatch):
    """Or a slow disk would leave the tidying to the next start."""
    monkeypatch.setattr("pulse_p2p.store.past._CLOSING_SECONDS", LONG)


def stored_of(publisher):
    return Stored(publisher.node.home.path, Invite.parse(publisher.invite).swarm)


def held(stored):
    return [manifest.version for manifest in stored.manifests()]


def test_the_home_keeps_one_model_of_history(nodes, tmp_path):
    run = Published(nodes.publisher(merge=False), Run(rate=5e-5))
    for _ in range(40):
        run.add()
        parts_of(run.publisher).author._saver.finish()  # so the disk's speed does not choose the snapshots
    run.publisher.close(0)
    first, oldest, *later = held(stored := stored_of(run.publisher))
    assert first == 1 and oldest > 2 and later == list(range(oldest + 1, 41))
    assert MODEL - 2 * run.publisher.patch_bytes < disk(tmp_path / "trainer" / "past") <= MODEL
    for version in (1, oldest, *later):
        assert_same(exported(stored, version, tmp_path), run[version])
    with pytest.raises(InputError, match=f"The oldest that is left is 1, and the next after 2 is {oldest}."):
        exported(stored, 2, tmp_path)
    with pytest.raises(InputError, match="The newest is 40"):
        exported(stored, 41, tmp_path)

    back = tmp_path / "trainer" / "past" / f"{oldest}.back"
    data = bytearray(back.read_bytes())
    data[len(data) // 2] ^= 1
    back.write_bytes(data)
    publisher = nodes.publisher()
    for attempt in (
        lambda: publisher.export(tmp_path / "bad", oldest),
        lambda: parts_of(publisher).roll_back(oldest),
    ):
        with pytest.raises(HomeError, match="is damaged"):
            attempt()
    assert not (tmp_path / "bad").exists() and publisher.version == 40


@pytest.mark.parametrize("models", [1.5, 3.2])
def test_history_gives_way_to_max_disk(nodes, tmp_path, models):
    run = Published(nodes.publisher(merge=False, max_disk=int(models * MODEL)), Run(rate=5e-5))
    for _ in range(24):
        run.add()
        parts_of(run.publisher).author._saver.finish()
        past = parts_of(run.publisher)._own.past
        with past._lock:
            assert disk(tmp_path / "trainer" / "weights") + past.used <= models * MODEL
        eventually(lambda past=past: past.used <= MODEL and not past._reserved)  # it has had its turn
        with past._lock:
            assert disk(tmp_path / "trainer" / "weights") + past.used <= models * MODEL
    run.publisher.close(0)
    versions = held(stored := stored_of(run.publisher))
    assert disk(tmp_path / "trainer") <= models * MODEL and len(versions) >= (1 if models < 2 else 6)
    assert_same(exported(stored, versions[0], tmp_path), run[versions[0]])
    with pytest.raises(InputError, match=f"The oldest that is left is {versions[0]}."):
        exported(stored, 1, tmp_path)


def test_versions_export_and_rollback_beside_a_running_script(nodes, tmp_path):
    run, home = Published(nodes.publisher(merge=False), Run()), ["--home", tmp_path / "trainer"]
    run.add(4)
    follower = nodes.follower(run.publisher.invite, "a")
    run.reaches(nodes, follower)
    listed = [json.loads(line) for line in pulse("versions", *home, "--json").stdout.splitlines()]
    keys = ("version", "step", "digest", "patch_bytes", "full_bytes")
    assert [[each[key] for key in keys] for each in listed] == [
        [each[key] for key in keys] for each in nodes.events["trainer"]
    ]
    assert pulse("export", 2, "-o", tmp_path / "two", *home).returncode == 0
    assert_same(load_file(tmp_path / "two" / "model.safetensors"), run[2])

    made = json.loads(pulse("rollback", 2, *home, "--json").stdout)
    assert (made["version"], made["step"], made["line"], run.publisher.line) == (5, 10, 2, 2)
    run[5] = run[2]
    run.reaches(nodes, follower)
    assert nodes.vias("a")[-1] == (5, "patch")
    refused = pulse("rollback", 9, *home)
    assert refused.returncode == 1 and "The newest is 5." in refused.stderr
    run.add()
    run.reaches(nodes, follower)
    assert run.publisher.line == 2


def test_export_waits_for_a_step_that_would_merge(nodes, tmp_path):
    publisher, run = nodes.publisher(min_interval=1000, dtype=torch.bfloat16), Run()
    publisher.publish(first := run.weights).result(LONG)
    publisher.publish(second := run.step())
    assert (publisher.export(tmp_path / "new"), publisher.export(tmp_path / "old", 1)) == (2, 1)
    assert_same(load_file(tmp_path / "new" / "model.safetensors"), second)
    assert_same(load_file(tmp_path / "old" / "model.safetensors"), first)
    with pytest.raises(InputError, match="pass its result"):
        publisher.export(tmp_path / "other", publisher.publish(second))
