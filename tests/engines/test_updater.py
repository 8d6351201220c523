"""How a volunteer chooses between an update and a load, with an engine that fails on demand."""

import time
from types import SimpleNamespace

import pytest

from pulse_p2p.engines.interface import Crashed
from pulse_p2p.errors import EngineError, Unloadable
from pulse_p2p.nodes.volunteer import updater as updating
from pulse_p2p.nodes.volunteer.updater import Updater
from pulse_p2p.swarm.commands import Void
from tests.support.memory import started
from tests.support.weights import Run


class Scripted:
    """Notes its calls. Each of `faults` is raised once, by the call that it is listed for."""

    def __init__(self):
        self.version, self.takes_changes, self.calls, self.faults = 0, True, [], {}

    def _note(self, call, *more):
        self.calls.append((call, *more) if more else call)
        if self.faults.get(call):
            raise self.faults[call].pop(0)

    def admit(self, info):
        pass

    def takes_codes(self, info):
        return False

    def disk_bytes(self, info):
        return 0

    def load(self, snapshot):
        self.version = 0
        self._note("load", snapshot.info.version)
        self.version = snapshot.info.version
        return "reload"

    def stage(self, changes):
        self._note("stage", changes.version)

    def commit(self, steps):
        self.version = 0
        self._note("commit", *(changes.version for changes in steps))
        self.version = steps[-1].version

    def close(self):
        self.version = 0


class Rig:
    def __init__(self):
        self.run, self.engine = Run(), Scripted()
        self.swarm = started(self.run, "a")
        self.writer = self.swarm.peers["a"].writer
        self.updater = Updater(self.engine, self.writer, lambda: None)

    def publish(self, count=1):
        for _ in range(count):
            self.swarm.publish(self.run.step())
            self.swarm.settle()

    def update(self):
        """The way that it took, and the engine's calls since the last time."""
        serving = self.updater.update()
        calls, self.engine.calls = self.engine.calls, []
        return serving and serving["via"], calls


@pytest.fixture
def fresh(monkeypatch):
    monkeypatch.setattr(updating, "check_version", lambda _: None)
    monkeypatch.setattr(updating.Language, "of", lambda _: None)
    return Rig()


@pytest.fixture
def rig(fresh):
    assert fresh.update() == ("reload", [("load", 1)])
    return fresh


def test_changes_are_staged_as_they_come_and_committed_together(rig):
    rig.engine.faults["stage"] = [RuntimeError("out of memory")]
    rig.publish(2)
    assert rig.engine.calls == [("stage", 2), ("stage", 3)]
    assert rig.update()[1][2:] == [("commit", 2, 3)] and not rig.updater.due


@pytest.mark.parametrize("kind", [EngineError, Crashed])
def test_a_commit_that_fails_is_followed_by_a_load_and_then_by_changes_again(rig, kind):
    rig.engine.faults["commit"] = [kind("no")]
    rig.publish()
    assert rig.update() == ("reload", [("stage", 2), ("commit", 2), ("load", 2)])
    rig.publish()
    assert rig.update()[0] == "sparse"


def test_no_changes_are_kept_for_an_engine_that_takes_none_or_rests(rig):
    rig.updater.unload()
    assert not rig.writer.feed.wanted
    rig.engine.takes_changes = False
    rig.update(), rig.publish()
    assert rig.update() == ("reload", [("load", 2)])


def test_it_gives_up_at_the_fourth_crash_in_a_row(rig):
    for crashes in (3, 3, 4):
        rig.publish()
        assert rig.update()[0] == "sparse"  # which starts the count again
        rig.engine.version, rig.engine.faults["load"] = 0, [Crashed("It died.")] * crashes
        if crashes == 3:
            assert rig.update()[0] == "reload"
    with pytest.raises(EngineError, match=r"It died\. .* 4 times"):
        rig.update()


def test_a_version_that_does_not_load_is_tried_once_and_the_next_is_served(rig):
    rig.engine.version, rig.engine.faults["load"] = 0, [EngineError("It does not fit.")]
    assert rig.update() == (None, [("load", 1)])
    assert (rig.updater.due, rig.updater.refusal, rig.writer.feed.wanted) == (None, "It does not fit.", False)
    rig.publish()
    assert (rig.update()[0], rig.updater.refusal) == ("reload", "")


@pytest.mark.parametrize(("kind", "via"), [(EngineError, "reload"), (Unloadable, None)])
def test_a_version_is_tried_again_later_unless_it_is_at_fault_itself(rig, monkeypatch, kind, via):
    rig.engine.version, rig.engine.faults["load"] = 0, [kind("no")]
    assert rig.update()[0] is None
    later = time.monotonic() + 121
    monkeypatch.setattr(updating, "time", SimpleNamespace(monotonic=lambda: later))
    assert rig.update()[0] == via


def test_a_machine_that_has_never_served_stops_the_node_unless_the_version_is_at_fault(fresh):
    fresh.engine.faults["load"] = [Unloadable("bad config"), EngineError("no memory")]
    assert fresh.update()[0] is None
    fresh.publish()
    with pytest.raises(EngineError, match="no memory"):
        fresh.update()


def test_the_engines_own_checksums_are_reported_only_on_request(rig):
    rig.engine.checksums = lambda: {"w": "00"}
    for rig.writer.verify, more in [(False, {}), (True, {"checksums": {"w": "00"}})]:
        rig.publish()
        assert rig.updater.update() == {"version": rig.engine.version, "via": "sparse", **more}


def test_changes_are_never_written_onto_a_version_that_was_taken_back(rig):
    rig.publish()
    rig.writer.run(Void())
    assert rig.updater.is_taken_back and rig.writer.feed.changes(rig.updater, 2) is None
    rig.updater.unload()
    assert not (rig.updater.is_taken_back or rig.engine.version)
