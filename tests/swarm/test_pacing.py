"""Merging of steps, and rate limits."""

import asyncio
import threading

import pytest
import torch

from pulse_p2p import InputError, Publisher
from pulse_p2p.net.throttle import Throttle
from pulse_p2p.nodes.trainer.options import Pacing
from pulse_p2p.nodes.trainer.publisher import parts_of
from pulse_p2p.swarm.sync.pace import Pace
from pulse_p2p.text import parse_rate
from pulse_p2p.versions.merger import Merger
from tests.support.nodes import LONG, LOOPBACK, eventually, neighbours
from tests.support.weights import Run, assert_same

HOUR = 3600


@pytest.fixture
def run():
    return Run(tensors=16, size=60_000, rate=3e-5)


def stuck_swarm(nodes, run, **options):
    """A follower that holds version 1, and applies nothing more until the event is set."""
    publisher = nodes.publisher(**options)
    follower, going = nodes.follower(publisher.invite, "a"), threading.Event()
    nodes.callback(going.set)
    follower.wait(publisher.publish(run.weights).result(LONG), LONG)
    eventually(
        lambda: (
            publisher.node.call(lambda: [n.settled for n in parts_of(publisher).core.neighbours.values()])
            == [1]
        )
    )
    work = follower.writer.run
    follower.node.driver._work = lambda command: going.wait() and work(command)
    return publisher, follower, going


def test_peers_decide_only_within_the_bounds():
    pace = Pace(*Pacing(min_interval=2, max_interval=10).intervals)
    assert [pace.is_due(elapsed, False) for elapsed in (1, 2)] == [False, True]
    assert [pace.is_due(elapsed, True) for elapsed in (9, 10)] == [False, True]
    assert Pace(*Pacing(merge=False).intervals).is_due(0, True)
    assert Pacing(min_interval=100).intervals == (100, 100)


@pytest.mark.parametrize(
    "options",
    [
        {"min_interval": -1},
        {"max_interval": float("nan")},
        {"min_interval": "5"},
        {"min_interval": 5, "max_interval": 2},
        {"merge": False, "min_interval": 5},
        {"max_upload": "fast"},
    ],
)
def test_bad_options_are_refused_before_a_home_is_made(tmp_path, options):
    with pytest.raises(InputError):
        Publisher(tmp_path / "home", LOOPBACK, **options)
    assert not (tmp_path / "home").exists()


def test_steps_merge_while_the_swarm_is_behind(nodes, run):
    publisher, follower, going = stuck_swarm(nodes, run, max_interval=HOUR)
    pending = [publisher.publish(run.step(), step) for step in range(20)]
    assert pending[0].result(LONG) == 2
    assert not any(future.done() for future in pending[1:])
    going.set()
    assert {future.result(LONG) for future in pending[1:]} == {3}
    follower.wait(3, LONG)
    assert_same(nodes.weights(follower), run.weights)
    assert [event["step"] for event in nodes.events["trainer"]] == [None, 0, 19]


@pytest.mark.parametrize("options", [{"max_interval": 0.2}, {"merge": False}])
def test_a_peer_that_never_catches_up_cannot_stall_publishing(nodes, run, options):
    publisher, _, _ = stuck_swarm(nodes, run, **options)
    assert [publisher.publish(run.step()).result(LONG) for _ in range(4)] == [2, 3, 4, 5]
    assert len(neighbours(publisher)) == 1


def test_closing_writes_the_step_that_waits(nodes, run):
    publisher = nodes.publisher(min_interval=HOUR)
    follower = nodes.follower(publisher.invite, "a")
    follower.wait(publisher.publish(run.weights).result(LONG), LONG)
    pending = [publisher.publish(run.step()) for _ in range(3)]
    assert publisher.version == 1
    publisher.close()
    assert [future.result(0) for future in pending] == [2, 2, 2]
    follower.wait(2, LONG)
    assert_same(nodes.weights(follower), run.weights)


def test_steps_merge_on_a_device_copy_too(nodes):
    run = Run(tensors=2, size=3000, rate=1e-4)
    publisher = nodes.publisher(min_interval=HOUR, gpu_copy=True, dtype=torch.bfloat16)
    follower = nodes.follower(publisher.invite, "a")
    follower.wait(publisher.publish(run.master).result(LONG), LONG)
    for _ in range(3):
        run.step()
        publisher.publish(run.master)
    publisher.close()
    follower.wait(2, LONG)
    assert_same(nodes.weights(follower), run.weights)


def test_a_step_that_cannot_be_read_leaves_the_one_before_waiting():
    written = []
    merger = Merger(Pace(HOUR, HOUR), lambda: False, lambda step: written.append(step) or len(written))
    assert merger.submit(lambda: "first").result(LONG) == 1
    pending = merger.submit(lambda: "second")
    with pytest.raises(ZeroDivisionError):
        merger.submit(lambda: 1 / 0)
    merger.close()
    assert (pending.result(0), written) == (2, ["first", "second"])


def test_without_merging_every_step_is_a_version():
    written = []
    merger = Merger(
        Pace(*Pacing(merge=False).intervals), lambda: True, lambda step: written.append(step) or len(written)
    )
    pending = [merger.submit(lambda step=step: step) for step in range(200)]
    merger.close()
    assert [future.result(0) for future in pending] == list(range(1, 201))


@pytest.mark.parametrize(
    ("text", "rate"),
    [
        ("20Mbit", 2.5e6),
        ("20 Mbps", 2.5e6),
        ("20mbit/s", 2.5e6),
        ("20Mb/s", 2.5e6),
        ("2.5MB/s", 2.5e6),
        ("2.5MB", 2.5e6),
        ("500 KiB/s", 512_000),
        ("1Gbit", 125e6),
        (2_500_000, 2.5e6),
    ],
)
def test_rates_read_as_people_type_them(text, rate):
    assert parse_rate(text) == rate


@pytest.mark.parametrize(
    "text", ["20", "20M", "20mb", "fast", "-5Mbit", "0Mbit", "1kbit", "", True, float("nan")]
)
def test_a_rate_that_is_unclear_or_unusable_is_refused(text):
    with pytest.raises(InputError):
        parse_rate(text)


def test_a_throttle_spaces_out_what_several_streams_take(monkeypatch):
    waits = []

    async def main():
        monkeypatch.setattr(asyncio.get_running_loop(), "time", lambda: 1000.0)
        throttle = Throttle(1e6)
        for _ in range(100):
            await throttle.take(100_000)

    async def sleep(seconds):
        waits.append(seconds)

    monkeypatch.setattr(asyncio, "sleep", sleep)
    asyncio.run(main())
    assert waits == sorted(waits)
    assert 10 < waits[-1] < 11
