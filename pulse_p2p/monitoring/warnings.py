"""What is wrong with a swarm, in sentences, from the state that a monitor shows."""

import statistics
from collections import Counter
from collections.abc import Iterator
from typing import Any

from pulse_p2p.monitoring.advice import carried
from pulse_p2p.records import peers
from pulse_p2p.records.account import BANNED, UNAPPROVED, UNREPLAYABLE
from pulse_p2p.records.peers import TRAINER, VOLUNTEER
from pulse_p2p.text import counted

State = dict[str, Any]

NOBODY_GENERATES = "Nobody can generate"
SLOW = "The swarm answers slowly"

_DENSE_SHARE = 0.2  # of the full size; an RL step takes under 0.02
_BEHIND = 3  # versions

_LOADING, _OWN_API = "loading", "own API"
# What keeps a volunteer from generating: in words, and the remedy.
_HINDRANCES = {
    BANNED: ("banned", "`pulse volunteers` lists the bans."),
    UNAPPROVED: ("not approved", "Let one in with `pulse volunteers approve ID`."),
    UNREPLAYABLE: ("on an engine that the audit cannot replay", "`pulse volunteers approve ID` trusts one."),
    peers.PAUSED: ("paused", "`pulse resume` on its machine ends a pause."),
    _OWN_API: ("serving with --no-rollouts", ""),
    _LOADING: ("still getting the model ready", ""),
}


def warnings(state: State, present: list[State], lags: list[int], unheard: int) -> Iterator[str]:
    """`unheard` counts the volunteers that the trainer is in touch with, and the monitor is not."""
    if state["connecting"] or state["finished"]:
        return
    if state["slow"]:
        yield f"{SLOW}, so what is shown may be out of date. A machine or a link is overloaded."
    elif unheard:
        yield f"{SLOW}: the trainer hears from {counted(unheard, 'volunteer')} whose reports are late."
    if not present:
        yield "No peer answers. The swarm's entry points may be down, or this machine offline."
    elif state["stale"]:
        yield "Stale: the trainer is silent. Peers go on seeding."
    if present and not unheard and (why := _why_nobody_generates(state, present)):
        yield f"{NOBODY_GENERATES}: {why}"
    if state["halted"]:
        yield "Halted: peers have seen two manifests for one version. Their logs have the proof."
    before, last = [None, None, *state["versions"]][-2:]
    is_step = not (before and last and _is_another_run(before, last))
    if last and is_step and (share := last["patch_bytes"] / max(last["full_bytes"], 1)) >= _DENSE_SHARE:
        yield (
            f"Patches are dense: version {last['version']} took {share:.0%} of the full size."
            " A lower learning rate helps, and for fp32 weights --dtype bf16."
        )
    if (times := _carried(state["versions"])) and sum(map(_is_cut_off, present)) > 1:
        yield (
            f"The trainer is carrying the swarm: it sends each patch {times:.1f} times, because too few peers"
            " reach each other. Ask volunteers to run `pulse doctor`, or add a `pulse seed`."
        )
    if lags and (lag := statistics.median_low(lags)) >= _BEHIND:
        yield (
            f"The swarm is falling behind: most peers lack {lag} versions."
            " Raise the trainer's --min-interval."
        )


def _why_nobody_generates(state: State, present: list[State]) -> str | None:
    hindered = Counter(_hindrance(peer) for peer in present if peer["role"] == VOLUNTEER or peer["engine"])
    if not hindered:
        followers = sum(peer["role"] == peers.FOLLOWER for peer in present)
        only = f", only {counted(followers, 'follower')}" if followers else ""
        return f"no volunteer is online{only}. A volunteer runs `pulse serve` with the invite."
    if None in hindered or (not state["version"] and hindered.keys() == {_LOADING}):
        return None
    found = [(hindered[key], *words) for key, words in _HINDRANCES.items() if key in hindered]
    causes = [f"{counted(n, 'volunteer')} {'is' if n == 1 else 'are'} {words}" for n, words, _ in found]
    return " ".join([", ".join(causes) + ".", *(remedy for _, _, remedy in found if remedy)])


def _hindrance(peer: State) -> str | None:
    if peer["hindered"] in _HINDRANCES:
        return peer["hindered"]
    if not peer["takes_prompts"]:
        return _OWN_API
    return None if peer["serving"] else _LOADING


def _is_cut_off(peer: State) -> bool:
    """Whether other peers may be unable to supply it."""
    is_closed = peer["reach"] == peers.CLOSED or (peer["reach"] is None and peer["reachable"] is False)
    return is_closed and peer["role"] != TRAINER


def _is_another_run(before: State, after: State) -> bool:
    return before["full_bytes"] != after["full_bytes"] or (after["step"] or 0) < (before["step"] or 0)


def _carried(versions: list[State]) -> float:
    """For two of the last three patches. The newest may still be on its way."""
    times = sorted(carried(each["trainer_upload_bytes"] or 0, each["patch_bytes"]) for each in versions[-3:])
    return times[-2] if len(times) > 1 else 0.0
