"""What a volunteer's machine and connection allow, with real daemons."""

import pytest
import torch

from pulse_p2p import Follower, InputError
from pulse_p2p.engines import catalog
from pulse_p2p.engines.cards import LEAST_SPARE
from pulse_p2p.engines.fit import TooLarge
from pulse_p2p.errors import NetworkError
from pulse_p2p.nodes import allowance
from pulse_p2p.nodes.trainer.publisher import parts_of
from pulse_p2p.nodes.volunteer.serving import start_volunteer
from pulse_p2p.records.budget import LEAST_MEMORY
from pulse_p2p.store.signals import PAUSE, Signals
from tests.support.models import tiny_model, tiny_tokenizer
from tests.support.nodes import LONG, LOOPBACK, eventually, only_through, serving
from tests.support.weights import Run, assert_same


def test_a_node_with_little_memory_survives_kills_and_a_paused_one_gives_its_memory_back(nodes):
    weights = {f"layers.{n}.weight": torch.zeros(1 << 21, dtype=torch.bfloat16) for n in range(7)}
    publisher = nodes.publisher(merge=False)

    def publish(step):
        for tensor in weights.values():
            tensor[step::997] += 1
        return publisher.publish(weights).result(LONG)

    publish(0)
    for step, word in enumerate(("ready", "synced"), 1):
        node = nodes.process("a", "join", publisher.invite, "--max-memory", "64MiB")
        node.wait(word)
        publish(step)
        node.stop(kill=True)
    follower = nodes.follower(publisher.invite, "a", max_memory="64MiB")
    follower.wait(publish(3), LONG)
    assert not follower.writer.replica._arrays
    volunteer = nodes.volunteer(only_through(follower), "b")
    volunteer.follower.wait(publisher.version, LONG)
    assert_same(nodes.weights(volunteer.follower), weights)
    replica, signals = volunteer.follower.writer.replica, Signals(nodes.folder / "b")
    for step, is_paused in ((4, True), (5, False)):
        signals.set(PAUSE, is_paused)
        eventually(lambda is_paused=is_paused: len(replica._arrays) == (0 if is_paused else 7))
        volunteer.follower.wait(publish(step), LONG)
        assert_same(nodes.weights(volunteer.follower), weights)


@pytest.mark.parametrize(
    "options", [{"max_memory": "1MB"}, {"max_memory": "lots"}, {"max_monthly_upload": "5"}]
)
def test_limits_that_make_no_sense_are_refused(tmp_path, options):
    with pytest.raises(InputError, match="--max-m"):
        Follower("invite", tmp_path / "home", **options)


def test_the_months_upload_is_counted_over_restarts(nodes, monkeypatch, caplog):
    publisher, run = nodes.publisher(), Run()
    publisher.publish(run.weights).result(LONG)
    with nodes.follower(publisher.invite, "a", max_monthly_upload="1GB") as first:
        nodes.follower(only_through(first), "b", tuning={"discover": False}).wait(1, LONG)
        sent = first.node.activity().traffic.sent
        eventually(lambda: first.node._allowance._used.nbytes > sent > 100_000)
    with pytest.raises(NetworkError, match=r"this month's.*raise --max-monthly-upload"):
        nodes.follower(publisher.invite, "a", max_monthly_upload=sent)
    monkeypatch.setattr(allowance, "_FOR_WEIGHTS", sent / 10**9)
    with nodes.follower(publisher.invite, "a", max_monthly_upload="1GB") as sparing:
        sparing.wait(publisher.publish(run.step()).result(LONG), LONG)
        assert (
            not sparing.node.call(lambda: sparing._core.is_supplying)
            and "passes no weights on" in caplog.text
        )
        monkeypatch.setattr(allowance, "this_month", lambda: "next")
        eventually(lambda: sparing.node.call(lambda: sparing._core.is_supplying))
        sparing.node._allowance._limit = 1
        with pytest.raises(NetworkError, match="next month"):
            sparing.wait(99, LONG)


def test_a_volunteer_that_is_too_small_downloads_nothing_and_the_trainer_hears_what_would_help(
    nodes, monkeypatch, caplog
):
    events, model = [], tiny_model().bfloat16()
    publisher = nodes.publisher(files=tiny_tokenizer(), on_event=events.append)
    publisher.publish(model).result(LONG)
    serving(publisher, nodes.volunteer(publisher.invite, "a"))
    monkeypatch.setattr(
        catalog, "free_memory", lambda: LEAST_SPARE + LEAST_MEMORY + 3 * model.num_parameters() // 2
    )
    for name in ("_ANSWER_SECONDS", "_LEAVING_SECONDS"):  # or on a slow machine it would leave without a word
        monkeypatch.setattr(f"pulse_p2p.rollouts.volunteer.client.{name}", LONG)
    options = {"home": nodes.folder / "b", "listen": LOOPBACK}
    follower, _ = start_volunteer(publisher.invite, options, catalog.Chosen(None), nodes, lambda _: None)
    with pytest.raises(TooLarge, match="ask the trainer for --quantize int8"):
        follower.wait(1, LONG)
    assert not follower.writer.replica.versions
    told = eventually(lambda: [each for each in events if each["event"] == "turned_away"])
    assert [(each["count"], each["volunteers"], each["fit_with_int8"]) for each in told] == [(1, 2, 1)]
    eventually(lambda: "1 of 2 volunteers (50%)" in caplog.text)
    assert "int8 would admit 1" in caplog.text
    account = parts_of(publisher).node.telemetry.account
    follower.close()
    eventually(lambda: sorted(total.is_connected for total in account(0, 0).totals) == [False, True])
