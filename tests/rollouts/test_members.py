"""Strangers on a real swarm: replayed tokens, lasting bans, approval, and the record of who did what."""

import json
import logging
import sqlite3
from dataclasses import asdict, replace

import pytest
import torch

import pulse_p2p
from pulse_p2p.nodes.trainer.handover import hand_over
from pulse_p2p.records.address import Endpoint
from pulse_p2p.store.home import Home
from tests.support.auditing import PROMPT, Chooser, generate, metrics, trainer
from tests.support.models import tiny_model
from tests.support.nodes import LONG, eventually, pulse, serving

pytestmark = pytest.mark.slow


def volunteers(nodes, *words):
    done = pulse("volunteers", *words, "--home", nodes.folder / "trainer", "--json")
    assert done.returncode == 0, done.stderr
    return {each["id"]: each for each in map(json.loads, done.stdout.splitlines())}


def test_a_rollout_can_be_replayed_and_its_signature_checked_from_its_json(nodes):
    publisher, model = trainer(nodes, audit=0), tiny_model().bfloat16().float().train()
    nodes.volunteer(publisher.invite, "a", engine := Chooser(cheats=False))
    settings = {"top_p": 0.9, "frequency_penalty": 0.3, "logit_bias": {7: 2}, "cache_salt": "x", "n": 1}
    (honest,) = generate(publisher, **settings)
    engine.cheats = True
    (chosen,) = generate(publisher, seed=[honest.seed], **settings)
    honest = pulse_p2p.Rollout(**json.loads(json.dumps(asdict(honest))))
    assert max(pulse_p2p.replay(model, honest)) < 0.5 < 2 < max(pulse_p2p.replay(model, chosen))
    assert len(pulse_p2p.replay(model, honest)) == 20 and model.training
    assert (honest.check_signatures(), replace(honest, signatures=[]).check_signatures()) == ([True], [False])
    for changed in (
        {"seed": 1},
        {"token_ids": chosen.token_ids},
        {"token_versions": [2] * 20},
        {"prompt_ids": [1]},
    ):
        assert replace(honest, **changed).check_signatures() == [False]


def test_a_volunteer_that_chooses_its_tokens_is_banned_for_good_and_its_rollouts_are_named(nodes, caplog):
    publisher = trainer(nodes, audit=1, audit_dtype=torch.bfloat16, metrics=0)
    cheat = nodes.volunteer(publisher.invite, "cheat", Chooser(cheats=False))
    earlier = generate(publisher)
    assert all(rollout.audited for rollout in earlier)
    found = metrics(publisher)
    assert found["pulse_node_tokens_total",] == found["pulse_volunteer_tokens_total", cheat.id] == 80
    assert found["pulse_audit_margin_nats_bucket", "1.0"] == found["pulse_audit_margin_nats_count",] == 80

    cheat.engine.cheats = True
    pending = publisher.submit(PROMPT, n=4, max_tokens=20, seed=1)
    (ban,) = eventually(publisher.bans)
    assert (ban["volunteer"], ban["rollouts"]) == (cheat.id, [rollout.id for rollout in earlier])
    assert "not those that the trainer's seed draws" in ban["reason"]
    honest = nodes.volunteer(publisher.invite, "honest")
    assert {rollout.volunteer for rollout in pending.result(LONG)} == {honest.id}

    publisher.close(0)
    hand_over(Home(nodes.folder / "trainer"), None, None, nodes.folder / "heir", [], Endpoint("127.0.0.1", 0))
    caplog.clear()
    heir = trainer(nodes, "heir")
    serving(heir, cheat, honest)
    assert {rollout.volunteer for rollout in generate(heir, n=16)} == {honest.id}
    record = next(each for each in heir.volunteers if each.id == cheat.id)
    assert (record.tokens, record.set_aside) == (80, ban["reason"])
    eventually(lambda: "has set this node aside" in caplog.text and cheat.volunteer._work.accepted == 80)


def test_approval_and_bans_by_hand_reach_a_running_trainer(nodes, caplog):
    caplog.set_level(logging.INFO, "pulse_p2p")
    publisher = trainer(nodes, approve=True)
    a, b = (nodes.volunteer(publisher.invite, name) for name in "ab")
    serving(publisher, a, b)
    with pytest.raises(pulse_p2p.WaitTimeout, match="only approved volunteers"):
        generate(publisher, timeout=0.3)
    eventually(lambda: f"pulse volunteers approve {a.id}`. Its id is {a.id}" in caplog.text)
    eventually(lambda: len(volunteers(nodes)) == 2)
    assert volunteers(nodes, "approve", f"#{a.id[-4:]}")[a.id]["approved"]
    assert {rollout.volunteer for rollout in generate(publisher)} == {a.id} and not b.volunteer._work.tokens

    running = publisher.submit(PROMPT, n=32, max_tokens=120, ignore_eos=True)
    eventually(lambda: a.volunteer._work.tokens > 80)
    publisher.ban(a.id)
    with pytest.raises(pulse_p2p.InputError, match="Unban it first"):
        publisher.approve(a.id)
    publisher.unban(a.id)  # while its answers to the work that was taken back are still on their way
    publisher.approve(a.id)
    assert len(running.result(LONG)) == 32 and len(eventually(publisher.bans)) == 1

    volunteers(nodes, "ban", a.id)
    eventually(lambda: len(publisher.bans()) == 2)
    publisher.close(0)
    found = volunteers(nodes)
    assert (found[a.id]["tokens"], found[a.id]["rollouts"], found[b.id]["tokens"]) == (80 + 32 * 120, 36, 0)
    assert found[a.id]["banned"] and found[b.id]["last_contact"]
    assert (
        "No volunteer's id" in pulse("volunteers", "ban", "nobody", "--home", nodes.folder / "trainer").stderr
    )
    assert "3,920" in pulse("volunteers", "--home", nodes.folder / "trainer").stdout


@pytest.mark.parametrize("fault", ["damaged", "later"])
def test_a_trainer_does_not_start_without_its_bans(nodes, fault):
    nodes.publisher().close(0)
    path = nodes.folder / "trainer" / "volunteers.sqlite"
    if fault == "damaged":
        path.write_bytes(b"x" * 4096)
    else:
        sqlite3.connect(path).execute("PRAGMA user_version = 99").connection.close()
    with pytest.raises(pulse_p2p.HomeError, match=r"volunteers\.sqlite"):
        nodes.publisher()
