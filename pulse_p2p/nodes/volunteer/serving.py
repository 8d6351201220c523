"""Starts a volunteer, which makes sure that the model fits before it downloads any of it."""

from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any

from pulse_p2p.engines.catalog import Chosen
from pulse_p2p.engines.fit import TooLarge
from pulse_p2p.nodes.events import OnEvent
from pulse_p2p.nodes.follower import Follower
from pulse_p2p.nodes.volunteer.node import Volunteer
from pulse_p2p.records.peers import VOLUNTEER
from pulse_p2p.records.version import VersionInfo


def start_volunteer(
    invite: str, options: Mapping[str, Any], chosen: Chosen, stack: ExitStack, on_event: OnEvent, **more: Any
) -> tuple[Follower, Volunteer]:
    """Until `stack` is closed. `options` are the follower's, and `more` the volunteer's."""
    started = Future[Volunteer]()

    def admit(info: VersionInfo) -> None:
        try:
            chosen.admit(info)
        except TooLarge as error:
            started.result().turn_away(error)
            raise

    hooks = {"on_event": on_event, "role": VOLUNTEER, "engine_bytes": chosen.host_bytes, "admit": admit}
    follower = stack.enter_context(Follower(invite, **{**options, **hooks}))
    stack.callback(started.cancel)  # or a start that fails would leave `admit` waiting
    started.set_result(volunteer := stack.enter_context(Volunteer(follower, chosen, on_event, **more)))
    return follower, volunteer
