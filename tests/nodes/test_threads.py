"""Once a node runs, only its network thread touches the protocol core and the scheduler."""

import sys
import threading
import traceback

import pytest

from pulse_p2p.nodes.events import EventThread, event
from pulse_p2p.records.ledger import Ledger
from pulse_p2p.rollouts.trainer.scheduling.scheduler import Scheduler
from pulse_p2p.swarm.cache import VersionCache
from pulse_p2p.swarm.core import Core
from pulse_p2p.swarm.sync.planner import Planner
from tests.support.models import tiny_model, tiny_tokenizer, train
from tests.support.nodes import LONG, serving


@pytest.fixture
def trespasses(monkeypatch):
    """Where another thread has read from an object that a running network thread has used."""
    found = []

    def watched(self, name):
        own, thread = object.__getattribute__(self, "__dict__"), threading.current_thread()
        if thread.name == "pulse-network":
            own["owner"] = thread
        elif "owner" in own and own["owner"].is_alive():
            found.append(traceback.format_stack(limit=2)[0])
        return object.__getattribute__(self, name)

    for kind in (Core, Ledger, Planner, Scheduler, VersionCache):
        monkeypatch.setattr(kind, "__getattribute__", watched)
    return found


def test_publishing_following_serving_and_repair_keep_to_it(trespasses, nodes):
    publisher, model = nodes.publisher(files=tiny_tokenizer(), merge=False, audit=1.0), tiny_model()
    volunteer = nodes.volunteer(publisher.invite, "a")
    follower = volunteer.follower
    for step in range(3):
        train(model, step)
        version = publisher.publish(model, step).result(LONG)
        serving(publisher, volunteer)
        assert publisher.generate("a", max_tokens=2, timeout=LONG)[0].version == version
        assert follower.head.version == follower.progress().version == version
    follower.writer.replica.read(follower.writer.replica.layout.blocks[0])[0] ^= 1
    nodes.export(follower)  # which finds the damage, and waits for the repair
    publisher.close()
    assert publisher.volunteers[0].rollouts == 3
    assert set(trespasses) == set()

    assert follower._core.head and trespasses  # so a trespass would have been seen


def test_events_go_on_after_a_function_that_exits(caplog):
    seen = []
    events = EventThread(lambda each: seen.append(each["event"]) or sys.exit())
    events(event("synced")), events(event("finished")), events.close()
    assert seen == ["synced", "finished"] and "on_event failed" in caplog.text
