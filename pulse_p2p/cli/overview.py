"""A swarm's state as lines for a terminal. They are built as `Text`, so nothing in them is read as markup."""

import textwrap
from collections import Counter
from collections.abc import Sequence

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from pulse_p2p.monitoring.swarm_view import FETCHING, State
from pulse_p2p.records.account import BANNED
from pulse_p2p.records.peers import GONE, TRAINER
from pulse_p2p.text import counted, size

_VERSIONS = 5
_LEAST_NAME = 8
_STYLES = {"serving": "green", "synced": "green", GONE: "dim", "stale": "red", "halted": "red", BANNED: "red"}
_FOOTNOTE = "* As peers report it. DIAL is whether this machine could dial the peer."


def overview(state: State, width: int, height: int | None = None) -> Text:
    """With `height`, the peers that do not fit are counted instead."""
    lines = [Text(_title(state), "bold")]
    lines += [Text(line) for words in _run(state) for line in textwrap.wrap(words, width)]
    lines += [Text(line, "yellow") for warning in state["warnings"] for line in textwrap.wrap(warning, width)]
    if (
        state["versions"]
        and (count := _VERSIONS if height is None else min((height - 10) // 2, _VERSIONS)) > 0
    ):
        lines += [Text(), *_versions(state["versions"][-count:])]
    if state["peers"]:
        heading, *entries = _peers(state["peers"], width)
        lines += [Text(), *heading]
        room = sum(map(len, entries)) if height is None else height - len(lines) - 2
        for place, entry in enumerate(entries):
            if (room := room - len(entry)) < 0:
                lines.append(
                    Text(f"... and {len(entries) - place} more, which --web and `pulse status` show.")
                )
                break
            lines += entry
        lines.append(Text(_FOOTNOTE, "dim"))
    for line in lines:
        line.rstrip()
        line.truncate(width, overflow="ellipsis")
    return Text("\n").join(lines)


def _title(state: State) -> str:
    online = [peer for peer in state["peers"] if peer["state"] != GONE]
    present = [peer for peer in online if peer["role"] != TRAINER]
    peers = counted(len(present), "peer")
    if state["connecting"]:
        return "Looking for the swarm." + " This is what the monitor last knew." * bool(state["peers"])
    if not state["version"]:
        return f"Nothing has been published yet. {peers}." if online else "Looking for the swarm."
    step = "" if state["step"] is None else f", step {state['step']}"
    return (
        f"Version {state['version']}{step}, {size(state['full_bytes'])}, digest {state['digest'][:12]}."
        f" {peers}, {sum(peer['lag'] == 0 for peer in present)} up to date."
    )


def _run(state: State) -> list[str]:
    lines = [f"It has {state['model']}."] if state["model"] else []
    lines += [f"The trainer says: {state['about']}"] if state["about"] else []
    is_current = state["lately"] and state["lately"]["seconds"] and not (state["stale"] or state["finished"])
    lines += [state["lately"]["advice"]] if is_current else []
    return lines + ["The run is over."] * state["finished"]


def _versions(versions: list[State]) -> list[Text]:
    def row(version: State) -> list[str]:
        patch = version["patch_bytes"]
        return [
            str(version["version"]),
            _known(version["step"], "{}"),
            _known(version["changed"], "{:.2%}"),
            size(patch) if patch else "-",
            f"{patch / max(version['full_bytes'], 1):.2%}" if patch else "-",
            _known(version["half_seconds"], "{:.1f} s"),
            _known(version["all_seconds"], "{:.1f} s"),
            size(version["trainer_upload_bytes"]) if patch else "-",
        ]

    headings = ["VERSION", "STEP", "CHANGED", "PATCH", "OF FULL", "TO HALF*", "TO ALL*", "TRAINER SENT"]
    heading, *rows = ("  ".join(cells) for cells in _aligned([headings, *map(row, versions)], 0))
    return [Text(heading, "bold"), *map(Text, rows)]


def _peers(peers: list[State], width: int) -> list[list[Text]]:
    """The heading, and then each peer's lines."""
    headings = ["ROLE*", "STATE*", "DIAL", "REACH*", "VER*", "LAG*", "UP/S*", "DOWN/S*"]
    heading, *rows = _aligned([headings, *map(_cells, peers)], 4)
    uses = Counter(peer["name"] for peer in peers)
    # A volunteer's is what `pulse volunteers ban` takes.
    tags = [f" #{peer['id'][-4:]}" if uses[peer["name"]] > 1 or peer["engine"] else "" for peer in peers]
    longest = max(cell_len(peer["name"] + tag) for peer, tag in zip(peers, tags, strict=True))
    room = max(min(longest, width - len("  ".join(["", *heading]))), _LEAST_NAME)
    entries = [[Text("  ".join(["NAME*".ljust(room), *heading]), "bold")]]
    for peer, tag, (role, state, *rest) in zip(peers, tags, rows, strict=True):
        name = set_cell_size(_shortened(peer["name"], room - len(tag)) + tag, room)
        style = _STYLES.get(peer["state"], "yellow")
        cells = (
            Text(name),
            Text(role),
            Text(state, "yellow" if style == "green" and peer["lag"] else style),
            *map(Text, rest),
        )
        entries.append([Text("  ").join(cells)])
        if peer["engine"] and peer["state"] != GONE:
            engine = f"  {peer['engine']} on {peer['device']}, {peer['tokens_per_second']:,.0f} tokens/s*"
            entries[-1].append(Text(engine, "dim"))
    return entries


def _cells(peer: State) -> list[str]:
    """Each is capped, so that one peer cannot push the columns of all off the screen."""
    share = f" {int(100 * peer['progress'])}%" if peer["state"] in FETCHING else ""
    if peer["state"] == "behind" and peer["target"]:
        share = f" {int(100 * peer['target_progress'])}%"
    return [
        _shortened(peer["role"], 9),
        _shortened(peer["state"], 12) + share,
        {True: "yes", False: "no", None: "?"}[peer["reachable"]],
        peer["reach"] or "?",
        _shortened(str(peer["version"] or "-"), 7),
        _known(peer["lag"], "{}"),
        *(_shortened(size(peer[way]), 7) for way in ("up", "down")),
    ]


def _aligned(rows: Sequence[list[str]], left: int) -> list[list[str]]:
    """The first `left` columns hold words, and the rest numbers."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return [
        [set_cell_size(cell, widths[n]) if n < left else cell.rjust(widths[n]) for n, cell in enumerate(row)]
        for row in rows
    ]


def _shortened(text: str, width: int) -> str:
    return text if cell_len(text) <= width else set_cell_size(text, width - 1) + "…"


def _known(value: float | None, pattern: str) -> str:
    return "-" if value is None else pattern.format(value)
