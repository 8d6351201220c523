"""`pulse monitor`."""

import logging
import math
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Annotated

from pulse_p2p.cli.looking import entry_points
from pulse_p2p.cli.options import Config, HomeDir, InviteText, Json, Listen, Name, Peers, option
from pulse_p2p.cli.output import Events, start_logging
from pulse_p2p.roles.events import event

if TYPE_CHECKING:
    from pulse_p2p.protocol.census import State

log = logging.getLogger(__name__)

_REPEAT_SECONDS = 10.0


def monitor(
    invite: InviteText,
    web: Annotated[
        str | None, option("--web", "HOST:PORT", "Serve a page, and /metrics. A bare port means loopback.")
    ] = None,
    home: HomeDir = None,
    listen: Listen = None,
    peer: Peers = None,
    name: Name = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Watch a swarm's peers and versions, live."""
    from pulse_p2p.net.http import HttpServer
    from pulse_p2p.protocol.census import Census
    from pulse_p2p.records.address import Endpoint, parse_listen
    from pulse_p2p.records.invite import Invite
    from pulse_p2p.roles.monitor import watch
    from pulse_p2p.web.app import monitor_app

    start_logging()
    parsed, own, events = Invite.parse(invite), parse_listen(listen), Events(json)
    contacts, opened = entry_points(parsed, home, peer), {}
    latest = Census().state(0.0)
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        if web is not None:
            endpoint = Endpoint.parse(web, default_host="127.0.0.1")
            server = stack.enter_context(HttpServer(endpoint))
            server.serve(monitor_app(endpoint, lambda: latest))
            opened["web"] = server.url
            if not endpoint.is_loopback:
                log.warning("Whoever can reach %s sees the peers' names and addresses.", endpoint)
        events(event("ready", **opened))
        show = _live(stack) if sys.stdout.isatty() and not json else _lines(events if json else None)

        def seen(state: "State") -> None:
            nonlocal latest
            show(latest := state)

        watch(parsed, contacts, own, seen)


def _live(stack: ExitStack) -> Callable[["State"], None]:
    from rich.live import Live

    from pulse_p2p.cli.overview import overview

    live = stack.enter_context(Live(auto_refresh=False))
    # Two lines are left for the page's address and the cursor.
    return lambda state: live.update(
        overview(state, live.console.width, live.console.height - 2), refresh=True
    )


def _lines(events: Events | None) -> Callable[["State"], None]:
    """Prints what has changed in more than its rates. As events, the rest follows every so often."""
    from pulse_p2p.cli.overview import overview

    told: object = None
    told_at = -math.inf

    def show(state: "State") -> None:
        nonlocal told, told_at
        gist = state["version"], state["warnings"], [(p["id"], p["state"], p["lag"]) for p in state["peers"]]
        is_due = state["time"] - told_at >= _REPEAT_SECONDS
        if events and (gist != told or is_due):
            events(state | event("state"))
        elif not events and gist != told and is_due:
            print(overview(state, 80).plain + "\n", flush=True)
        else:
            return
        told, told_at = gist, state["time"] if state["peers"] else told_at

    return show
