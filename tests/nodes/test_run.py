"""A run's beginning and end, pauses, and what a node says when its own side fails."""

import asyncio
import errno
import json
import logging
import shutil
import threading
import weakref
from concurrent.futures import wait
from functools import partial

import httpx2
import peft
import pytest
import torch

import pulse_p2p
from pulse_p2p.net import loop
from pulse_p2p.nodes.events import _CATCHING_UP_SECONDS
from pulse_p2p.store.home import Home
from pulse_p2p.store.signals import PAUSE, Signals
from tests.support.models import tiny_model, tiny_tokenizer, train
from tests.support.nodes import LONG, LOOPBACK, copy_home, eventually, only_through, pulse, serving
from tests.support.weights import Run, assert_same

ABOUT = "Sums, for a paper. Write to the lab."


def kinds(events):
    return [each["event"] for each in events]


def health(url):
    return httpx2.get(url + "/health", trust_env=False, timeout=LONG)


def complete(url):
    return httpx2.post(url + "/v1/completions", json={"prompt": "a"}, trust_env=False, timeout=LONG)


@pytest.fixture
def usual_wait_for_events(nodes, monkeypatch):
    monkeypatch.setattr("pulse_p2p.nodes.events._CATCHING_UP_SECONDS", _CATCHING_UP_SECONDS)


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
    assert follower.head.about == ""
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


def test_a_trainer_stops_when_another_signs_with_its_key(nodes):
    first, run = nodes.publisher(), Run()
    follower = nodes.follower(first.invite, "a")
    follower.wait(first.publish(run.weights).result(LONG), LONG)
    copy_home(first, nodes.folder / "copy", "p2pd-*", "identity.key", "network", "signed*")
    second = nodes.publisher("copy", peers=follower.addresses, tuning={"hearing": LONG})
    follower.wait(second.publish(run.step()).result(LONG), LONG)
    eventually(lambda: first.node.error)
    with pytest.raises(pulse_p2p.Halted, match="version 2, signed with this trainer's key, but not by this"):
        first.publish(run.step())
    assert follower.wait(second.publish(run.step()).result(LONG), LONG) == 3


def test_a_step_that_is_not_published_fails_all_that_depends_on_it_until_one_is(nodes):
    publisher, home = nodes.publisher(files=tiny_tokenizer(), api=0), nodes.folder / "trainer"
    publisher.publish(model := tiny_model().bfloat16(), step=0).result(LONG)
    waiting = publisher.submit("a", max_tokens=1, timeout=LONG)
    home.rename(away := nodes.folder / "away")
    publisher.publish(model, step=1)
    for call in (
        waiting.result,
        partial(publisher.generate, "a"),
        publisher.finish,
        partial(publisher.publish, model, 1),
    ):
        with pytest.raises(
            pulse_p2p.HomeError, match=r"Step 1 was not published.*deleted or moved.*Put it back"
        ):
            call()
    assert "Step 1 was not published" in complete(publisher.api).json()["error"]["message"]
    assert "could not be published" in health(publisher.api).text

    away.rename(home)
    assert publisher.publish(model, step=2).result(0) == 2
    assert "No volunteer" in health(publisher.api).text
    home.rename(away)
    publisher.publish(model, step=3)
    with pytest.raises(pulse_p2p.HomeError, match="Step 3 was not published"):
        publisher.close(0)


def test_weights_that_are_refused_stop_rollouts_from_those_before(nodes, tmp_path):
    publisher, model = nodes.publisher(files=tiny_tokenizer()), tiny_model().bfloat16()
    model.save_pretrained(tmp_path / "run" / "checkpoint-1")
    folder = publisher.watch(tmp_path / "run")
    assert folder.poll(0) or folder.poll(10)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights="olora")
    peft.get_peft_model(tiny_model(), config).save_pretrained(tmp_path / "run" / "checkpoint-2")
    assert not (folder.poll(20) or folder.poll(30))
    with pytest.raises(pulse_p2p.BadCheckpoint, match=r"Step 2 was not published.*checkpoint-2"):
        publisher.generate("a")

    publisher.publish(model, step=3).result(LONG)
    model.config.num_hidden_layers += 1
    with pytest.raises(pulse_p2p.BadCheckpoint):
        publisher.publish(model, step=4)
    with pytest.raises(pulse_p2p.BadCheckpoint, match="Step 4 was not published"):
        publisher.finish()


def test_a_checkpoint_that_is_refused_at_the_start_stops_rollouts_until_it_is_removed(nodes, tmp_path):
    publisher = nodes.publisher(files=tiny_tokenizer(), api=0)
    tiny_model().bfloat16().save_pretrained(tmp_path / "run" / "checkpoint-1")
    (refused := tmp_path / "run" / "checkpoint-2").mkdir()
    torch.save({}, refused / "pytorch_model.bin")
    folder = publisher.watch(tmp_path / "run")
    assert [folder.poll(now) for now in (0, 10, 20)] == [None, 1, None]
    with pytest.raises(pulse_p2p.BadCheckpoint, match=r"Step 2 was not published.*checkpoint-2"):
        publisher.generate("a")
    assert "Step 2 was not published" in complete(publisher.api).json()["error"]["message"]
    shutil.rmtree(refused)
    folder.poll(30)
    assert "No volunteer" in health(publisher.api).text


def test_a_restart_keeps_its_protections_and_answers_nothing_from_the_weights_before(nodes):
    publisher, model = nodes.publisher(approve=True, files=tiny_tokenizer()), tiny_model().bfloat16()
    publisher.publish(model, step=500).result(LONG)
    node = nodes.volunteer(publisher.invite, "a", has_api=True)
    publisher.close(0)
    publisher = nodes.publisher(api=0)
    eventually(lambda: any(each.waits for each in publisher.volunteers))
    publisher.approve(node.id)
    serving(publisher, node)
    asked = [{"min_step": 3}, {"min_version": 1}, {"max_staleness": 9}, {}]
    early = [publisher.submit([1], max_tokens=1, timeout=LONG, **bound) for bound in asked]
    assert not wait(early, 0.3).done and health(publisher.api).status_code == 503
    publisher.publish(model, step=3)
    assert [each.result()[0].step for each in early] == [3] * 4 and health(publisher.api).status_code == 200

    node.follower.wait(publisher.finish(), LONG)
    own = nodes.client(node.volunteer)
    assert own.completions.create(model="", prompt=[1], extra_body={"min_version": 3}).policy_version == 3
    url = str(own.base_url).removesuffix("/v1/")
    assert health(url).status_code == 200
    Signals(nodes.folder / "a").set(PAUSE, True)
    assert (health(url).status_code, "paused" in health(url).text) == (503, True)

    publisher.publish(model.state_dict(), step=0).result(LONG)  # another run, which has no config
    assert "config.json" not in publisher.files


def test_on_event_may_be_slow_and_may_finish_the_run(nodes, usual_wait_for_events):
    heard, go_on = [], threading.Event()

    def on_event(event):
        go_on.wait(LONG)
        heard.append((event["event"], event["version"]))
        if heard == [("published", 1)]:
            publisher.finish()

    publisher, run = nodes.publisher(on_event=on_event, merge=False), Run()
    for _ in range(2):
        pending = publisher.publish(run.step())
    assert (pending.result(LONG), heard) == (2, [])
    go_on.set()
    eventually(lambda: len(heard) == 4)
    assert heard == [("published", 1), ("published", 2), ("published", 3), ("finished", 3)]


def test_an_epoch_that_cannot_be_stored_is_warned_of_once(tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr("pulse_p2p.checkpoints.atomic.write", refuse)
    home = Home(tmp_path)
    home.remember_trust((b"",)), home.remember_trust((b"",))
    assert caplog.text.count("cannot be written to: Read-only file system. Check its disk") == 1


def test_a_followers_on_event_that_hangs_holds_up_no_version_and_misses_no_event(
    nodes, usual_wait_for_events
):
    publisher, run, go_on, heard = nodes.publisher(merge=False), Run(), threading.Event(), []
    follower = nodes.follower(publisher.invite, "a", on_event=lambda e: go_on.wait(LONG) and heard.append(e))
    for _ in range(2):
        follower.wait(publisher.publish(run.step()).result(LONG), LONG)
    assert not heard
    go_on.set(), follower.close()
    assert [each["version"] for each in heard if each["event"] == "synced"] == [1, 2]


def test_a_volunteer_that_reaches_peers_but_not_the_trainer_warns(nodes, monkeypatch, caplog):
    monkeypatch.setattr("pulse_p2p.rollouts.volunteer.client._SILENT_SECONDS", 0)
    publisher = nodes.publisher(files=tiny_tokenizer(), dtype=torch.bfloat16)
    follower = nodes.follower(publisher.invite, "a", on_event=lambda _: 1 / 0)
    follower.wait(publisher.publish(tiny_model()).result(LONG), LONG)
    eventually(lambda: "on_event failed" in caplog.text)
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
