"""A run's counts as the object that `pulse report --json` prints. docs/report.md describes its keys."""

from collections.abc import Mapping
from typing import Any

from pulse_p2p.monitoring.advice import advise
from pulse_p2p.records import figures as f
from pulse_p2p.records.figures import Counts
from pulse_p2p.store.logbook import Logbook, LoggedRun
from pulse_p2p.store.roster import Roster
from pulse_p2p.text import plain


def of_runs(logbook: Logbook, roster: Roster, *, is_running: bool) -> list[dict[str, Any]]:
    names = {peer: plain(member.name) for peer, member in roster.members().items()}
    runs = [_of_run(run, logbook.counts(run.number), names) for run in logbook.runs()]
    if runs and is_running:
        runs[-1]["lately"] = logbook.lately()
    return runs


def pace(totals: Mapping[str, float], *, is_on_grid: bool) -> dict[str, Any]:
    """Where rollouts spend their time."""
    advice = advise(totals, is_on_grid=is_on_grid)
    return {
        "seconds": f.by_stage(totals, totals[f.ROLLOUTS]) if totals[f.ROLLOUTS] else None,
        "queue": totals[f.QUEUED] / (totals[f.ASKED] or 1),
        "advice": advice.sentence,
        "remedy": advice.remedy,
    }


def _of_run(run: LoggedRun, counts: Counts, names: Mapping[str, str]) -> dict[str, Any]:
    totals, shares = f.totals(counts), f.shares(counts)
    peers = sorted({peer for peer, _ in counts} - {f.NOBODY}, key=lambda peer: (-shares.get(peer, 0), peer))
    return {
        "run": run.number,
        "began": run.began,
        "ended": run.ended,
        "first_version": run.first_version,
        "last_version": run.last_version,
        "versions": int(totals[f.VERSIONS]),
        "patch_bytes": int(totals[f.PATCHES]),
        "sent_bytes": int(totals[f.PATCHES] + totals[f.WHOLE]),
        "full_bytes": int(totals[f.FULL]),
        "trainer_upload_bytes": int(totals[f.UPLOADED]),
        **_yielded(totals),
        **pace(totals, is_on_grid=run.is_on_grid),
        "lately": None,
        "volunteers": [
            {"id": peer, "name": names.get(peer, ""), "share": shares.get(peer, 0.0)}
            | _yielded({name: counts.get((peer, name), 0) for name in _OF_VOLUNTEERS})
            for peer in peers
        ],
    }


_OF_VOLUNTEERS = f.ROLLOUTS, f.TOKENS, f.RECEIVED, f.SERVED, *f.LOSSES


def _yielded(totals: Mapping[str, float]) -> dict[str, Any]:
    thrown = {reason: int(totals[reason]) for reason in f.LOSSES}
    return {
        "rollouts": int(totals[f.ROLLOUTS]),
        "tokens": int(totals[f.TOKENS]),
        "thrown_away": thrown,
        "unfinished": max(int(totals[f.RECEIVED] - totals[f.TOKENS]) - sum(thrown.values()), 0),
        "hours": totals[f.SERVED] / 3600,
    }
