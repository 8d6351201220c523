"""A run's beginning and end, pauses, and what a node says when its own side fails."""

import asyncio
import errno
import json
import logging
import shutil
import weakref

import pytest
import torch

import pulse_p2p
from pulse_p2p.net import loop
from pulse_p2p.store.home import Home
from pulse_p2p.store.signals import PAUSE, Signals
from tests.support.models import tiny_model, tiny_tokenizer, train
from tests.support.nodes import LONG, LOOPBACK, eventually, only_through, pulse, serving
from tests.support.weights import Run, assert_same

ABOUT = "Sums, for a paper. Write to the lab."


def kinds(events):
    return [each["event"] for each in events]


def test_a_run_ends_and_another_begins_with_a_new_model(nodes, caplog):
    caplog.set_level(logging.INFO, "pulse_p2p")
    publisher, heard = nodes.publisher(files=tiny_tokenizer(), about=ABOUT, min_interval=1000), []
    publisher.publish(model := tiny_model().bfloat16(), step=0).result(LONG)
    node = nodes.volunteer(publisher.invite, "a", on_event=heard.append)
    publisher.generate(["a"], n=3, max_tokens=1, timeout=LONG)
    loaded, count = weakref.ref(node.engine.loaded.model), sum(each.numel() for each in model.parameters())
    assert f"This swarm has a llama model of {count:,} weights" in caplog.text
    assert ABOUT in caplog.text

    train(model, 1, 1e-2)
    publisher.publish(model, step=1)  # it waits for the interval, and must not be lost
    assert publisher.finish() == 3
    publisher.close()
    eventually(lambda: loaded() is None and node.follower.version == 3)
    assert_same(nodes.weights(node.follower), model.state_dict())
    (finished,) = (each for each in heard if each["event"] == "finished")
    assert [finished[key] for key in ("version", "step", "rollouts", "tokens")] == [3, 1, 3, 3]

    node.follower.close()
    follower = nodes.follower(node.follower.invite, "a")
    eventually(lambda: any(entry.wait > 1 for entry in follower.node.driver.book.entries.values()))
    assert "Cannot reach" not in caplog.text
    node = nodes.volunteer(publisher.invite, "b")
    (publisher := nodes.publisher(files=tiny_tokenizer())).publish(tiny_model(layers=3).bfloat16(), step=0)
    assert publisher.generate(["a"], max_tokens=1, timeout=LONG)[0].version == follower.wait(4, LONG) == 4
    assert follower.head.about == ABOUT
    assert "A new run has begun" in caplog.text
    assert "This swarm now has a llama model" in caplog.text


def test_a_pause_hands_work_back_and_resuming_downloads_nothing(nodes):
    publisher, home = nodes.publisher(files=tiny_tokenizer()), nodes.folder / "a"
    publisher.publish(model := tiny_model().bfloat16()).result(LONG)
    node = nodes.volunteer(publisher.invite, "a")
    serving(publisher, node)
    step = node.engine.step
    node.engine.step = lambda: Signals(home).set(PAUSE, True) or step()
    pending = publisher.submit(["a"], max_tokens=40, ignore_eos=True, timeout=LONG)
    eventually(lambda: "paused" in kinds(node.events))
    assert node.engine.loaded is None
    assert "The model is unloaded" in pulse("pause", "--home", home).stdout
    other = nodes.volunteer(publisher.invite, "b")
    assert set(pending.result()[0].tokens_by_volunteer()) == {node.id, other.id}

    train(model, 1, 1e-2)
    node.follower.wait(publisher.publish(model).result(LONG), LONG)
    del node.engine.step
    assert pulse("resume", "--home", home).returncode == 0
    serving(publisher, node)
    assert kinds(node.events) == ["serving", "paused", "resumed", "serving"]
    assert nodes.vias("a") == [(1, "full"), (2, "patch")]
    assert "No `pulse serve` has run" in pulse("pause", "--home", nodes.folder / "trainer").stderr


def test_finish_takes_the_last_checkpoint_and_nodes_exit_if_told_to(nodes):
    (run := nodes.folder / "run").mkdir()
    tiny_model().bfloat16().save_pretrained(run / "checkpoint-1")
    trainer = nodes.process("trainer", "publish", run, "--about", ABOUT, "--min-interval", 1000)
    seed = nodes.process("seed", "seed", invite := trainer.wait("ready")["invite"], "--exit-when-finished")
    follower = nodes.follower(invite, "a")
    follower.wait(1, LONG), seed.wait("ready")
    said = pulse("status", invite, "--listen", LOOPBACK, "--home", nodes.folder / "none", "--json").stdout
    assert [json.loads(said)[key] for key in ("family", "about", "finished")] == ["llama", ABOUT, False]

    tiny_model(seed=1).bfloat16().save_pretrained(run / "checkpoint-2")
    assert pulse("finish", "--home", nodes.folder / "trainer").returncode == 0
    assert (seed.wait("finished")["step"], follower.wait(3, LONG)) == (2, 3)
    assert (trainer.process.wait(LONG), seed.process.wait(LONG)) == (0, 0)

    done = pulse("finish", "--home", nodes.folder / "trainer")  # with no trainer running
    assert "The run is over, at version 4" in done.stdout, done.stderr
    assert follower.wait(4, LONG) == 4


def test_a_trainer_stops_when_another_signs_with_its_key(nodes, monkeypatch):
    monkeypatch.setattr("pulse_p2p.nodes.trainer_node._HEARING_SECONDS", LONG)
    first, run = nodes.publisher(), Run()
    follower = nodes.follower(first.invite, "a")
    follower.wait(first.publish(run.weights).result(LONG), LONG)
    unique = shutil.ignore_patterns("p2pd-*", "identity.key", "network")
    shutil.copytree(nodes.folder / "trainer", nodes.folder / "copy", ignore=unique)
    second = nodes.publisher("copy", peers=follower.addresses)
    follower.wait(second.publish(run.step()).result(LONG), LONG)
    eventually(lambda: first.sender.node.error)
    with pytest.raises(pulse_p2p.Halted, match="version 2, signed with this trainer's key, but not by this"):
        first.publish(run.step())
    assert follower.wait(second.publish(run.step()).result(LONG), LONG) == 3


def test_a_trainer_whose_home_is_deleted_says_so(nodes):
    (publisher := nodes.publisher()).publish((run := Run()).weights).result(LONG)
    shutil.rmtree(nodes.folder / "trainer")
    with pytest.raises(pulse_p2p.HomeError, match=r"has been deleted or moved.*Put it back"):
        publisher.publish(run.step()).result(LONG)


def test_an_epoch_that_cannot_be_stored_is_warned_of_once(tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr("pulse_p2p.checkpoints.atomic.write", refuse)
    home = Home(tmp_path)
    home.remember_trust((b"",)), home.remember_trust((b"",))
    assert caplog.text.count("cannot be written to: Read-only file system. Check its disk") == 1


def test_a_volunteer_that_reaches_peers_but_not_the_trainer_warns(nodes, monkeypatch, caplog):
    monkeypatch.setattr("pulse_p2p.rollouts.trainer_client._SILENT_SECONDS", 0)
    publisher = nodes.publisher(files=tiny_tokenizer(), dtype=torch.bfloat16)
    follower = nodes.follower(publisher.invite, "a", on_event=lambda _: 1 / 0)
    follower.wait(publisher.publish(tiny_model()).result(LONG), LONG)
    assert "on_event failed" in caplog.text
    publisher.close(0)
    nodes.volunteer(only_through(follower), "b")
    eventually(lambda: "reaches other peers but not the trainer" in caplog.text)


def test_only_our_own_failures_on_the_network_thread_are_errors(caplog):
    async def fail():
        asyncio.get_running_loop().call_soon(lambda: 1 / 0)
        asyncio.get_running_loop().call_soon(Home, None)
        await asyncio.sleep(0.01)

    loop.run(fail())
    (record,) = (each for each in caplog.records if each.levelno >= logging.ERROR)
    assert "A bug in pulse-p2p, at store/home.py" in record.message
