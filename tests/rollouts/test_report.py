"""What a real swarm's trainer counts, and where that shows."""

import json
import threading
import time

import pytest
import torch

from pulse_p2p.engines.hf.engine import TransformersEngine
from pulse_p2p.nodes.trainer.publisher import parts_of
from pulse_p2p.records import figures
from pulse_p2p.store import logbook
from pulse_p2p.store.logbook import Logbook, LoggedRun
from tests.support.auditing import PROMPT, Chooser, generate, metrics, trainer
from tests.support.models import tiny_model, tiny_tokenizer, train
from tests.support.nodes import LONG, eventually, pulse, serving


class Held(TransformersEngine):
    """Has one place, and draws only while it `may`."""

    def __init__(self):
        super().__init__(torch.device("cpu"), 1)
        self.has_begun, self.may = threading.Event(), threading.Event()

    def step(self):
        self.has_begun.set()
        return super().step() if self.may.wait(0.01) else []


def reported(home):
    done = pulse("report", "--home", home, "--json")
    assert done.returncode == 0, done.stderr
    return list(map(json.loads, done.stdout.splitlines()))


def test_a_run_is_counted_across_restarts_and_the_next_run_apart(nodes):
    publisher, model, home = trainer(nodes, metrics=0, audit=0), tiny_model(), nodes.folder / "trainer"
    volunteer = nodes.volunteer(publisher.invite, "slow \x1b[2J", engine := Held())
    serving(publisher, volunteer)
    began, pending = time.monotonic(), publisher.submit(PROMPT, n=24, max_tokens=5, ignore_eos=True)
    assert engine.has_begun.wait(LONG)
    on_the_way = time.monotonic() - began
    eventually(lambda: metrics(publisher)["pulse_rollouts_waiting",] == 8)
    time.sleep(max(0.2, on_the_way))  # so that the wait for a place is the longest
    engine.may.set()
    first, *_, last = pending.result(LONG)
    assert first.seconds["generating"] >= 0.19 and last.seconds["place"] >= 0.19
    said = metrics(publisher)
    assert said["pulse_advice_info", "volunteers"] == said["pulse_volunteer_share_ratio", volunteer.id] == 1
    assert said["pulse_rollout_seconds", "place"] > said["pulse_rollout_seconds", "generating"] > 0

    client = nodes.client(parts_of(publisher).gateway.for_api(LONG, None))
    asked = {"model": "", "prompt": PROMPT, "max_tokens": 3, "extra_body": {"ignore_eos": True}}
    assert len(list(client.completions.create(n=2, stream=True, **asked))) == 6
    eventually(lambda: figures.totals(Logbook(home).counts(1))["rollouts"] == 26)
    (running,) = reported(home)
    assert running["lately"]["remedy"] == "volunteers" and running["lately"]["waiting"] == 0
    volunteer.follower.close()
    publisher.close(0)

    publisher = nodes.publisher(dtype=torch.bfloat16, files=tiny_tokenizer())
    train(model, 1)
    publisher.publish(model, 1).result(LONG)
    patch = publisher.patch_bytes
    cheat = nodes.volunteer(publisher.invite, "cheat", Chooser())
    pending = publisher.submit(PROMPT, n=2, max_tokens=20, ignore_eos=True)
    eventually(lambda: any(each.banned for each in publisher.roster))
    honest = nodes.volunteer(publisher.invite, "honest")
    pending.result(LONG)
    publisher.finish()
    patch += publisher.patch_bytes
    publisher.publish(model, 0).result(LONG)
    generate(publisher, n=1, max_tokens=7)
    publisher.close(0)

    one, two = reported(home)
    assert (one["run"], one["versions"], one["first_version"], one["last_version"]) == (1, 3, 1, 3)
    assert one["patch_bytes"] == patch and one["sent_bytes"] == patch + one["full_bytes"] / 3
    assert one["trainer_upload_bytes"] > one["full_bytes"] / 6 and one["lately"] is None
    assert (one["rollouts"], one["tokens"], one["unfinished"]) == (28, 166, 0)
    by_id = {each["id"]: each for each in one["volunteers"]}
    assert [by_id[each.id]["tokens"] for each in (volunteer, honest, cheat)] == [126, 40, 0]
    assert by_id[honest.id]["share"] == pytest.approx(40 / 166) and by_id[volunteer.id]["hours"] > 0.2 / 3600
    assert by_id[cheat.id]["thrown_away"] == one["thrown_away"] and one["thrown_away"]["doubted"] >= 20
    assert (two["run"], two["versions"], two["tokens"], two["volunteers"][0]["name"]) == (2, 1, 7, "honest")
    shown = pulse("report", "--home", home).stdout
    assert "166 tokens in 28 rollouts" in shown and "after an audit" in shown and "slow ?[2J" in shown
    assert "not a trainer's home" in pulse("report", "--home", nodes.folder / "honest").stderr


def test_a_flood_of_volunteers_stays_in_a_runs_totals_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(logbook, "MAX_MEMBERS", 2)
    counts = {(str(n), name): n for n in range(1, 6) for name in ("tokens", "served")}
    (book := Logbook(tmp_path)).add(LoggedRun(1, 0, 0, 1, 1, False), counts, None)
    book.trim(1)
    assert {peer for peer, _ in book.counts(1)} == {"", "4", "5"}
    assert figures.totals(book.counts(1)) == figures.totals(counts)
