"""`pulse report`."""

import time
from collections.abc import Iterator
from typing import Any

from pulse_p2p.cli.options import Json
from pulse_p2p.cli.output import answer
from pulse_p2p.errors import InputError
from pulse_p2p.monitoring.advice import STAGE_WORDS, seconds
from pulse_p2p.nodes.options import AtHome
from pulse_p2p.records import figures
from pulse_p2p.store.signals import TRAINING, Signals
from pulse_p2p.text import counted, plain, size

_LISTED = 20  # volunteers of a run
_LOSSES = {
    figures.STALE: "turned stale",
    figures.MOVED: "could not be continued by another volunteer",
    figures.DOUBTED: "were drawn again after an audit",
    figures.BANNED: "were drawn again after a ban",
    figures.WITHDRAWN: "were for requests that were cancelled, timed out or failed",
}


def report(where: AtHome, json: Json = False) -> None:
    """Show what each of a trainer's runs has cost and yielded, and where rollouts spend their time."""
    from pulse_p2p.monitoring.report import of_runs
    from pulse_p2p.store.logbook import Logbook
    from pulse_p2p.store.roster import Roster

    home = where.folder()
    if not ((swarm := home.swarm()) and swarm.credentials):  # one that has handed over keeps its record
        raise InputError(f"{home.path} is not a trainer's home. Name that with --home.")
    runs = of_runs(Logbook(home.path), Roster(home.path), is_running=Signals(home.path).is_held(TRAINING))
    if json:
        for run in runs:
            answer(json, run)
    else:
        print("\n\n".join("\n".join(_lines(run)) for run in runs) or "No run has been counted in this home.")


def _lines(run: dict[str, Any]) -> Iterator[str]:
    began, ended = (time.strftime("%Y-%m-%d %H:%M", time.localtime(run[key])) for key in ("began", "ended"))
    yield f"Run {run['run']}, from {began} {'until now' if run['lately'] else f'to {ended}'}"
    versions = f"{run['versions']:,}, from {run['first_version']} to {run['last_version']}"
    sent = f"{size(run['sent_bytes'])}, of which {size(run['patch_bytes'])} as patches"
    thrown = sum(run["thrown_away"].values())
    rows = [
        ("versions", versions),
        ("their size", f"{sent}; in full they would be {size(run['full_bytes'])}"),
        ("trainer's upload", f"{size(run['trainer_upload_bytes'])} of weights, to all peers together"),
        ("returned", f"{counted(run['tokens'], 'token')} in {counted(run['rollouts'], 'rollout')}"),
        ("thrown away", counted(thrown, "token")),
        *(("", f"{count:,} {_LOSSES[why]}") for why, count in run["thrown_away"].items() if count),
        *[("unfinished", counted(run["unfinished"], "token"))] * bool(run["unfinished"]),
        ("volunteer hours", f"{run['hours']:,.2f}"),
    ]
    yield from (f"  {name:<18}{words}" for name, words in rows)
    if run["seconds"]:
        yield from ("", *_times(run))
    if run["volunteers"]:
        yield from ("", *_volunteers(run))
    yield from ("", f"  {run['advice']}")
    if lately := run["lately"]:
        if lately["seconds"] and lately["advice"] != run["advice"]:
            yield f"  Lately: {plain(lately['advice'])}"
        yield "  Rollouts now: {waiting:,} in the queue, and {running:,} with volunteers.".format_map(lately)


def _times(run: dict[str, Any]) -> Iterator[str]:
    paces = {"whole run": run}
    if run["lately"] and run["lately"]["seconds"]:
        paces["lately"] = run["lately"]
    rows = [
        ("a rollout's time", *paces),
        *((words, *(seconds(p["seconds"][s]) for p in paces.values())) for s, words in STAGE_WORDS.items()),
        ("rollouts in the queue", *(f"{pace['queue']:,.1f}" for pace in paces.values())),
    ]
    return (f"  {name:<24}" + "".join(f"{cell:>11}" for cell in cells) for name, *cells in rows)


def _volunteers(run: dict[str, Any]) -> Iterator[str]:
    """Names come last, where none can push a figure into another column."""
    rows = [("volunteer", "share", "tokens", "thrown away", "hours", "name")]
    for each in run["volunteers"][:_LISTED]:
        counts = f"{each['tokens']:,}", f"{sum(each['thrown_away'].values()):,}", f"{each['hours']:,.2f}"
        rows.append((f"#{each['id'][-6:]}", f"{each['share']:.1%}", *counts, each["name"]))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)][:-1]
    yield from ("  " + "  ".join([*map(str.rjust, row, widths), row[-1]]) for row in rows)
    if (more := len(run["volunteers"]) - _LISTED) > 0:
        yield f"  and {more:,} more, which --json lists"
