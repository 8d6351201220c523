"""What a monitor makes of the peers' reports, and how it prints that."""

import json
import math

import pytest
from prometheus_client.parser import text_string_to_metric_families
from rich.cells import cell_len
from rich.console import Console

from pulse_p2p.cli.overview import overview
from pulse_p2p.errors import Untrusted
from pulse_p2p.monitoring import metrics
from pulse_p2p.monitoring.swarm_view import SwarmView
from pulse_p2p.records.account import Account, Period, Total
from pulse_p2p.records.journal import Entry, Journal, sign, verify
from pulse_p2p.records.keys import SigningKey
from pulse_p2p.records.peers import Arrived
from pulse_p2p.text import plain
from tests.support.memory import CREDENTIALS, TRAINER
from tests.support.scene import HOSTILE, Scene


@pytest.fixture
def scene():
    return Scene()


def test_a_silent_peer_turns_stale_then_gone_and_is_forgotten(scene):
    scene.hear("a", 5, up=100)
    start, states = scene.now, {}
    for seconds in (12, 18, 25):
        scene.now = start + seconds
        scene.hear("a", 5, stamp=start, up=100)  # the DHT still has its last record
        states[scene.peer("a")["state"]] = scene.peer("a")["up"]
    assert states == {"synced": 100, "stale": 100, "gone": 0}
    scene.now += 1000
    scene.hear("b", 5)
    assert [peer["name"] for peer in scene.state["peers"]] == ["b"]


def test_a_peer_cannot_stay_listed_by_dating_its_record_ahead(scene):
    scene.hear("a", 5, stamp=scene.now + 500)
    scene.now += 25
    assert scene.peer("a")["state"] == "gone"


def test_lag_is_the_engines_and_a_joiner_has_a_share_instead(scene):
    scene.hear("engine", 5, serving=3, engine="vllm")
    scene.hear("joiner", 0, "joining", target=5, done=1, total=4, pieces=b"\x0d")
    seen = [[scene.peer(name)[key] for key in ("state", "lag", "progress")] for name in ("engine", "joiner")]
    assert seen == [["serving", 2, 1], ["joining", None, 0.25]]
    scene.hear("slow", 4, target=5, done=4, total=5)
    assert "patching 80%" in overview(scene.state, 80).plain
    assert scene.peer("joiner")["pieces"] == "1011".ljust(64, "0")


def test_a_version_reaches_half_and_then_all_of_those_who_had_an_earlier_one(scene):
    def spread():
        return [scene.state["versions"][-1][key] for key in ("half_seconds", "all_seconds", "waiting")]

    def arrive(name, milliseconds):
        scene.now += 1
        scene.hear(name, 5, arrivals=(Arrived(5, milliseconds, int(scene.now)),))

    for name in "abcd":
        scene.hear(name, 4)
    scene.hear("joiner", 0, "joining")
    arrive("a", 500)
    assert spread() == [None, None, 3]
    arrive("b", 1500), arrive("c", 2500)
    assert spread() == [1.5, None, 1]
    scene.now += 56
    arrive("d", 100)  # it was cut off, and heard of the version a minute late
    assert spread() == [1.5, 54, 0]


def test_warnings(scene):
    def warnings():
        return [warning.partition(":")[0] for warning in scene.state["warnings"]]

    scene.hear("a", 3, serving=3, engine="vllm")
    assert warnings() == []
    scene.journal(*[1] * 4, 3 * 10**8)
    scene.hear("b", 2), scene.hear("c", 1)
    assert warnings() == ["Patches are dense", "The swarm is falling behind"]
    scene.journal(*[1] * 5)
    scene.now += 30
    scene.hear("a", 5, "halted", serving=5, engine="vllm")
    assert warnings() == ["Stale", "Halted"]


def test_only_the_trainer_writes_the_journal_and_it_cannot_be_put_back():
    journal = Journal(1, 100.0, ())
    assert verify(Journal, sign(journal, CREDENTIALS, TRAINER), CREDENTIALS.swarm, 100.0) == journal
    for key, expiry in ((SigningKey(b"x" * 32), 100.0), (TRAINER, 200.0)):
        with pytest.raises(Untrusted):
            verify(Journal, sign(journal, CREDENTIALS, key), CREDENTIALS.swarm, expiry)


@pytest.fixture
def hostile(scene):
    huge = (1 << 63) - 1
    for name in HOSTILE:
        scene.hear(name, 4, serving=4, engine=name[:8], device=name, tokens=12.0)
    scene.hear(
        "liar", huge, "x" * 16, "y" * 16, up=huge, down=huge, tokens=math.nan, done=huge, total=1, target=9
    )
    return scene


def test_hostile_words_stay_text_in_80_columns(hostile):
    console = Console(width=80, force_terminal=True, color_system=None)
    with console.capture() as capture:
        console.print(overview(hostile.state, 80))
    lines = capture.get().splitlines()
    assert all(line.isprintable() and cell_len(line) <= 80 for line in lines)
    assert all(any(f" on {plain(name)}, 12 tokens/s" in line for line in lines) for name in HOSTILE)
    assert any(line.startswith("NAME") and line.endswith("DOWN/S*") for line in lines)


def test_hostile_words_stay_labels_in_metrics_and_the_state_is_json(hostile):
    json.dumps(hostile.state, allow_nan=False)
    found = {
        f.name: f.samples for f in text_string_to_metric_families(metrics.of_swarm(hostile.state).decode())
    }
    assert {s.labels["name"] for s in found["pulse_peer_info"]} == {*map(plain, HOSTILE), "liar", "trainer"}
    assert sum(sample.value for sample in found["pulse_peer_lag_versions"]) == len(HOSTILE)
    assert found["pulse_patch_changed_ratio"][0].value == 0.01


def test_a_small_screen_counts_the_peers_that_do_not_fit_and_twins_are_told_apart(scene):
    for number in range(100):
        scene.hear("twin", 5, key=str(number))
    lines = overview(scene.state, 80, 22).plain.splitlines()
    twins = {line.split()[1] for line in lines if line.startswith("twin")}
    assert len(lines) == 22 and f"and {100 - len(twins)} more" in lines[-2]


def test_before_anything_is_heard():
    state = SwarmView().state(0.0)
    assert overview(state, 80).plain.startswith("Looking for the swarm.")
    assert b"pulse_swarm_version 0.0" in metrics.of_swarm(state)


def test_it_shows_who_is_open_punched_or_neither(scene):
    claims = {"a": "open", "b": "punched", "c": "closed", "released": "", "liar": "<b>"}
    for name, reach in claims.items():
        scene.hear(name, 5, reach=reach)
    assert [scene.peer(name)["reach"] for name in claims] == ["open", "punched", "closed", None, None]
    assert "punched" in overview(scene.state, 120).plain


@pytest.mark.parametrize(
    ("patches", "times", "reach", "is_warned"),
    [
        ([7_000_000] * 5, 8, "closed", True),
        ([7_000_000] * 5, 2, "closed", False),
        ([7_000_000] * 5, 8, "open", False),
        ([0] * 4 + [7_000_000], 8, "closed", False),
        ([9000] * 5, 3, "closed", False),
    ],
)
def test_it_warns_when_the_trainer_carries_the_swarm(scene, patches, times, reach, is_warned):
    scene.journal(*patches, times_sent=times)
    for name in "abc":
        scene.hear(name, 5, reach=reach)
    assert any("carrying the swarm" in warning for warning in scene.state["warnings"]) == is_warned


def test_a_peer_that_is_behind_never_counts_as_synced(scene):
    scene.hear("slow", 1, target=2, done=46, total=100)
    scene.hear("stuck", 4)
    assert [scene.peer(name)["state"] for name in ("slow", "stuck")] == ["behind"] * 2
    assert "behind 46%" in overview(scene.state, 80).plain
    assert "2 peers, 0 up to date" in overview(scene.state, 120).plain


def test_when_every_volunteer_has_left_the_count_is_zero_and_the_lag_unknown(scene):
    scene.hear("a", 4, serving=4, engine="vllm")
    assert (scene.state["warnings"], scene.state["lag"][-1]["most"]) == ([], 1)
    scene.now += 30
    scene.hear("trainer", 5, role="trainer")
    assert scene.state["warnings"][0].startswith("Nobody can generate: no volunteer is online.")
    assert scene.state["lag"][-1]["most"] is None
    assert scene.peer("a")["last_seen"] == scene.now - 30
    assert "0 peers" in overview(scene.state, 120).plain


def test_a_monitor_that_starts_or_wakes_blames_nobody(scene):
    assert [SwarmView(100).state(at)["connecting"] for at in (120, 140)] == [True, False]
    assert [len(SwarmView(100).state(at)["warnings"]) for at in (120, 140)] == [0, 1]
    scene.hear("a", 5)
    scene.now += 500
    scene.view.slept(500, scene.now)
    assert scene.peer("a")["state"] == "synced"


@pytest.mark.parametrize(
    "name", ["\u0645\u06cc\u200c\u0631\u0648\u0645", "\U0001f469\u200d\U0001f4bb", "\U0001fae8"]
)
def test_joiners_and_new_emoji_stay_as_typed(scene, name):
    scene.hear(name, 5)
    assert scene.peer(name)
    assert plain(f"{name}\u202e") == f"{name}?"


def test_it_warns_if_all_volunteers_are_banned_and_not_of_the_patch_that_brings_another_model(scene):
    scene.hear("a", 5, "waiting", engine="vllm", rests="finished")
    total = Total(scene.peer("a")["id"], "a", 0, 0, 0, "it lied")
    scene.view.run.read(Account(1, 0.0, (), (total,), 1))
    scene.view.read(Journal(1, 0.0, (Entry(6, 0, 0, 9, 9, 600, 1000, 0),)))
    assert scene.peer("a")["state"] == "banned"
    assert [each[:43] for each in scene.state["warnings"]] == ["Nobody can generate: 1 volunteer is banned."]


@pytest.mark.parametrize(
    ("state", "report", "waits", "shown", "why"),
    [
        ("synced", {"serving": 4}, "unreplayable", "unreplayable", "that the audit cannot replay"),
        ("synced", {"serving": 4, "takes_prompts": False}, "", "behind", "--no-rollouts"),
        ("joining", {}, "", "joining", "still getting the model ready"),
        ("synced", {"rests": "paused", "target": 5, "done": 1, "total": 2}, "", "paused", "is paused"),
        ("resyncing", {"rests": "paused"}, "", "paused", "is paused"),
    ],
)
def test_it_says_what_keeps_the_only_volunteer_from_generating(scene, state, report, waits, shown, why):
    scene.hear("a", 4, state, "volunteer", **report)
    scene.view.run.read(
        Account(1, 0.0, (), (Total(scene.peer("a")["id"], "a", 0, 0, 0, "", waits=waits),), 1)
    )
    assert scene.peer("a")["state"] == shown and why in scene.state["warnings"][0]
    scene.hear("b", 5, role="volunteer", serving=5)
    assert scene.state["warnings"] == []


def test_while_an_answer_is_slow_no_peer_is_blamed(scene):
    scene.hear("a", 5, role="volunteer", serving=5)
    scene.view.looked_at, scene.now = scene.now, scene.now + 30
    assert [peer["state"] for peer in scene.state["peers"]] == ["synced", "serving"]
    assert [each[:24] for each in scene.state["warnings"]] == ["The swarm answers slowly"]
    scene.view.looked_at = scene.now
    scene.hear("trainer", 5, role="trainer")
    assert scene.peer("a")["state"] == "gone" and "no volunteer" in scene.state["warnings"][0]
    for is_connected, warning in (False, "Nobody can generate: no "), (True, "The swarm answers slowly"):
        total = Total(scene.peer("a")["id"], "a", 0, 0, int(scene.now), "", is_connected=is_connected)
        scene.view.run.read(Account(1, float(is_connected), (), (total,), 1))
        assert [each[:24] for each in scene.state["warnings"]] == [warning]


def test_a_chart_has_a_gap_where_nothing_is_known_and_a_long_period_is_a_step(scene):
    start = int(scene.now) - 400
    scene.view.run.add(
        Period(start + end, 1000 * seconds, 1, tokens, 0)
        for end, seconds, tokens in ((5, 5, 50), (105, 5, 100), (205, 100, 300))
    )
    charted = [(row["time"] - start, row["tokens_per_second"]) for row in scene.state["rollouts"]]
    assert charted == [(5, 10), (6, None), (100, 20), (105, 20), (106, 3), (205, 3)]
    for _ in range(2):  # the monitor does not run in between
        scene.now += 100
        scene.hear("a", 4)
        lags = [row["most"] for row in scene.state["lag"]]
    assert lags == [1, None, 1] and scene.state["rollouts"][-1]["tokens_per_second"] is None
