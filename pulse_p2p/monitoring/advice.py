"""Says in a sentence what holds a run's rollouts back, and what would help."""

from collections.abc import Mapping
from typing import NamedTuple

from pulse_p2p.records import figures as f

STAGE_WORDS = {
    "version": "waiting for the version",
    f.PLACE: "waiting for a place",
    f.GENERATING: "generating",
    f.RETURN: "the way back",
    f.AUDIT: "the audit",
}

_WORTH_SECONDS = 0.1  # a shorter wait is not worth a remedy, however short the rollouts are
_WORTH_SHARE = 1 / 4  # of a rollout's time, or of all tokens
_CARRYING = 2.5  # times a patch that the trainer has sent; with peers that reach each other it is under 1.7
_SMALL_PATCH_BYTES = 32_000  # a chunk or two, which the trainer gives to every neighbour at once

_WAITS = {
    f.PUBLISHING: "waiting for the trainer to publish their version",
    f.SPREADING: "waiting for their version to reach volunteers",
    f.DRAINING: "waiting for volunteers to finish older rollouts before they update",
    f.LOADING: "waiting for volunteers to fetch and load the whole model",
    f.PLACE: "waiting for a free place",
    f.RETURN: "spent on the network, to volunteers and back",
    f.AUDIT: "waiting for the audit",
}
_REMEDIES = {
    "volunteers": "more volunteers would help",
    "span_versions": "span_versions would let rollouts go on across updates",
    "int8": "--quantize int8 would make patches about ten times smaller",
    "seed": "the trainer sends each patch {copies:.1f} times, so a seed would help",
    "max_staleness": "a higher max_staleness would let earlier versions answer",
    "audit": "a GPU as --audit-device, or a lower --audit, would help",
    "max_upload": "a --max-upload below each link's speed would leave room for them",
    "time": "that passes once they have it, if they stay",
}
_BY_CAUSE = {
    f.PUBLISHING: "max_staleness",
    f.DRAINING: "span_versions",
    f.LOADING: "time",
    f.PLACE: "volunteers",
    f.AUDIT: "audit",
}


class Advice(NamedTuple):
    remedy: str | None  # a word for scripts
    sentence: str


def advise(totals: Mapping[str, float], *, is_on_grid: bool) -> Advice:
    """`totals` has the counts of `records/figures.py`, with 0 for those that it lacks."""
    if not (rollouts := totals[f.ROLLOUTS]):
        return Advice(None, "No rollout has been returned.")
    whole = sum(f.by_stage(totals).values()) or 1e-9
    cause = max(_WAITS, key=totals.__getitem__)
    start, share = f"Rollouts take {seconds(whole / rollouts)}", totals[cause] / whole
    # Tokens that are drawn twice take up places and time, so they are the cause behind those.
    again = max((f.STALE, f.MOVED), key=totals.__getitem__)
    wasted = totals[again] / (totals[f.TOKENS] + totals[f.STALE] + totals[f.MOVED] or 1)
    if wasted >= _WORTH_SHARE and (share < _WORTH_SHARE or cause == f.PLACE):
        why, remedy = "turned stale", "max_staleness"
        if again == f.MOVED:
            why, remedy = "could not be continued by another volunteer", "span_versions"
        return Advice(remedy, f"{start}, and {wasted:.0%} of tokens {why}; {_REMEDIES[remedy]}.")
    is_minor = share < _WORTH_SHARE and totals[f.GENERATING] >= whole / 2  # several small waits add up
    if is_minor or totals[cause] < _WORTH_SECONDS * rollouts:
        return Advice(None, f"{start}, and no wait holds them back; only faster volunteers would help.")
    copies = carried(totals[f.CHUNKS], totals[f.PATCHES], totals[f.VERSIONS])
    otherwise = "max_upload" if cause == f.RETURN else "max_staleness" if is_on_grid else "int8"
    remedy = _BY_CAUSE.get(cause) or ("seed" if copies else otherwise)
    words = _REMEDIES[remedy].format(copies=copies)
    words += ", unless min_step or min_version rules them out" * (cause == f.PUBLISHING)
    return Advice(remedy, f"{start}, of which {share:.0%} is {_WAITS[cause]}; {words}.")


def carried(sent: float, patch_bytes: float, patches: float = 1) -> float:
    """The times that the trainer has sent those patches, if it carries the swarm. Otherwise 0."""
    is_carrying = patch_bytes > _SMALL_PATCH_BYTES * patches and sent >= _CARRYING * patch_bytes
    return sent / patch_bytes if is_carrying else 0.0


def seconds(value: float) -> str:
    return f"{value:,.{2 if value < 1 else 1 if value < 100 else 0}f} s"
