"""What every node does while it runs: says what it does and has given."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING

from pulse_p2p.cli.meter import Meter
from pulse_p2p.text import counted, size

if TYPE_CHECKING:
    from pulse_p2p.monitoring.telemetry import Activity
    from pulse_p2p.nodes.node import Node

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_LINE_SECONDS = 60.0
# Before it exits, a node passes the end of a run on. With no neighbour, it waits for news of a later run.
_PASSING_SECONDS, _CONFIRMING_SECONDS = 3.0, 20.0


def watch(node: "Node", stack: ExitStack, *, until_finished: bool = False) -> Iterator["Activity"]:
    """Yields several times a second, and raises the error that stops the node."""
    activity, said, said_at = node.activity(), "", time.monotonic()
    stack.callback(lambda: log.info("Since it started, this node has %s.", _given(activity)))
    meter = stack.enter_context(Meter())
    running_at = time.monotonic()
    while True:
        now, doing, given = activity.progress, _doing(activity), _given(activity)
        status = f"{doing}, up {size(activity.up)}/s, down {size(activity.down)}/s"
        status += f", {activity.tokens:,.0f} tokens/s" if activity.work.engine else ""
        label = f"{now.state.capitalize()}, version {now.version}"
        meter.show(label, now.done, now.total, f"{status}\nSo far, it has {given}")
        if (
            not (meter.is_live or activity.is_finished)
            and time.monotonic() - said_at >= _LINE_SECONDS
            and (news := f"{doing}{activity.work}") != said
        ):
            said, said_at = news, time.monotonic()
            log.info("%s. So far, this node has %s.", doing, given)
        yield activity
        running_at = running_at if activity.is_finished else time.monotonic()
        waits = _PASSING_SECONDS if now.state == "synced" else _CONFIRMING_SECONDS
        if until_finished and time.monotonic() - running_at > waits and not now.total:
            return
        time.sleep(_POLL_SECONDS)
        activity = node.activity()


def _doing(activity: "Activity") -> str:
    from pulse_p2p.records.peers import PAUSED

    state, work = activity.progress.state, activity.work
    if work.rests == PAUSED or activity.is_finished:
        doing = "Paused" if work.rests == PAUSED else "Waiting for the next run"
    elif work.serving and state in ("synced", "patching"):
        doing = f"Serving version {work.serving}"
    elif state == "synced":
        doing = (
            f"{'Loading' if work.engine else 'Seeding'} version {activity.version}"
            if activity.version
            else "Waiting"
        )
    else:
        doing = state.capitalize() + (f" at version {activity.version}" if activity.version else "")
    return f"{doing}, {counted(activity.neighbours, 'neighbour')}"


def _given(activity: "Activity") -> str:
    traffic, work = activity.traffic, activity.work
    made = (
        f", and made {counted(work.rollouts, 'rollout')} of {counted(work.tokens, 'token')}"
        if work.engine
        else ""
    )
    if work.accepted:
        made += f"; in all its runs, the trainer has accepted {counted(work.accepted, 'token')} from it"
    return f"sent {size(traffic.stream_out)} and received {size(traffic.stream_in)} of weights{made}"
