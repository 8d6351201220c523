"""`pulse monitor`."""

import logging
import math
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Annotated

from pulse_p2p.cli.looking import entry_points
from pulse_p2p.cli.options import InviteText, Json
from pulse_p2p.cli.output import Events, start_logging
from pulse_p2p.nodes.events import event
from pulse_p2p.nodes.groups import Option
from pulse_p2p.nodes.options import Named
from pulse_p2p.nodes.ports import http_endpoint

if TYPE_CHECKING:
    from pulse_p2p.monitoring.swarm_view import State

log = logging.getLogger(__name__)

_REPEAT_SECONDS = 10.0


def monitor(
    invite: InviteText,
    web: Annotated[
        str | None, Option("HOST:PORT", "Serve a page, and /metrics. A bare port means loopback.")
    ] = None,
    *,
    where: Named,
    json: Json = False,
) -> None:
    """Watch a swarm's peers and versions, live."""
    from pulse_p2p.monitoring.monitor import Monitor
    from pulse_p2p.monitoring.routes import monitor_app
    from pulse_p2p.net.http import HttpServer
    from pulse_p2p.records.invite import Invite

    start_logging()
    parsed, events = Invite.parse(invite), Events(json)
    contacts, opened, notes = entry_points(parsed, where), {}, []
    watching = Monitor(parsed, where.folder(parsed))
    latest = watching.view.state(time.time())
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        if endpoint := http_endpoint(web):
            server = stack.enter_context(HttpServer(endpoint))
            server.serve(monitor_app(endpoint, lambda: latest))
            opened["web"] = server.url
            notes = [f"Page at {server.url}"]
            if not endpoint.is_loopback:
                notes.append(f"Whoever can reach {endpoint} sees the peers' names and addresses.")
                log.warning("%s", notes[-1])
        events(event("ready", **opened))
        show = _live(stack, notes) if sys.stdout.isatty() and not json else _lines(events if json else None)

        def seen(state: "State") -> None:
            nonlocal latest
            show(latest := state)

        watching.watch(contacts, where.endpoint, seen)


def _live(stack: ExitStack, notes: list[str]) -> Callable[["State"], None]:
    from rich.console import Group
    from rich.live import Live
    from rich.text import Text

    from pulse_p2p.cli.overview import overview

    live = stack.enter_context(Live(auto_refresh=False, screen=True))

    def show(state: "State") -> None:
        width, height = live.console.size
        live.update(Group(overview(state, width, height - len(notes)), *map(Text, notes)), refresh=True)

    return show


def _lines(events: Events | None) -> Callable[["State"], None]:
    """Prints what has changed in more than its rates. As events, the rest follows every so often."""
    from pulse_p2p.cli.overview import overview

    told: object = None
    told_at, was_empty = -math.inf, True

    def show(state: "State") -> None:
        nonlocal told, told_at, was_empty
        gist = state["version"], state["warnings"], [(p["id"], p["state"], p["lag"]) for p in state["peers"]]
        is_due = state["time"] - told_at >= _REPEAT_SECONDS
        if events and (gist != told or is_due):
            events(state | event("state"))
        elif not events and gist != told and (is_due or was_empty):
            print(overview(state, 80).plain + "\n", flush=True)
        else:
            return
        told, told_at, was_empty = gist, state["time"], state["connecting"] or not state["peers"]

    return show
