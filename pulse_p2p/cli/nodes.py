"""`pulse join`, `serve` and `seed`: the nodes that follow a swarm."""

import logging
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path
from typing import Annotated

from pulse_p2p.cli.options import ExitWhenFinished, InviteText, Json, Rollouts
from pulse_p2p.cli.output import Events, start_logging
from pulse_p2p.cli.running import watch
from pulse_p2p.nodes.events import event
from pulse_p2p.nodes.groups import Option
from pulse_p2p.nodes.options import EngineOptions, GuestOptions, HttpOptions, JoinOptions, MetricsOptions
from pulse_p2p.nodes.ports import Ports

log = logging.getLogger(__name__)


def join(
    invite: InviteText,
    *,
    until: Annotated[int | None, Option("VERSION", "Exit on holding this version or later.", least=1)] = None,
    export: Annotated[
        Path | None, Option("DIR", "Write a model folder and exit: at --until, or once up to date.")
    ] = None,
    exit_when_finished: ExitWhenFinished = False,
    options: JoinOptions,
    http: MetricsOptions,
    json: Json = False,
) -> None:
    """Follow a swarm's weights, and pass them on."""
    from pulse_p2p.checkpoints.export import check_destination

    _begin(invite)
    if export:
        check_destination(export.expanduser())

    from pulse_p2p.nodes.follower import Follower

    events = Events(json)
    with ExitStack() as stack:
        ports = Ports(stack, http.metrics)
        follower = stack.enter_context(Follower(invite, **vars(options), on_event=events))
        events(event("ready", addresses=follower.addresses, **ports.open(follower.node)))
        # An interruption is how a plain `join` ends, but a failure of one that had a goal.
        with nullcontext() if until or export else suppress(KeyboardInterrupt):
            for activity in watch(follower.node, stack, until_finished=exit_when_finished):
                if follower.version >= until if until else export and activity.progress.state == "synced":
                    break
        if export:
            events(event("exported", version=follower.export(export), path=str(export)))


def serve(
    invite: InviteText,
    *,
    wanted: EngineOptions,
    http: HttpOptions,
    rollouts: Rollouts = True,
    exit_when_finished: ExitWhenFinished = False,
    options: JoinOptions,
    json: Json = False,
) -> None:
    """Run a volunteer inference node on a swarm's newest weights."""
    _begin(invite)

    from pulse_p2p.engines.catalog import Chosen
    from pulse_p2p.nodes.volunteer.serving import start_volunteer
    from pulse_p2p.rollouts.api.routes import make_app

    events, has_api = Events(json), http.api is not None
    rollouts = rollouts and not options.mirror_only
    if not (rollouts or has_api):
        log.warning(
            "This node takes no prompts from the trainer, and has no --api, so it will answer nothing."
        )
    chosen = Chosen(wanted.engine, wanted.device, wanted.batch_size, wanted.engine_python, wanted.engine_args)
    with ExitStack() as stack:
        ports = Ports(stack, http.metrics, http.api)
        follower, volunteer = start_volunteer(
            invite, vars(options), chosen, stack, events, has_api=has_api, rollouts=rollouts
        )
        opened = ports.open(follower.node, has_api and make_app(volunteer, http.api_key))
        with suppress(KeyboardInterrupt):
            events(event("ready", addresses=follower.addresses, **opened))
            for _ in watch(follower.node, stack, until_finished=exit_when_finished):
                if volunteer.error:
                    raise volunteer.error


def seed(
    invite: InviteText,
    *,
    exit_when_finished: ExitWhenFinished = False,
    options: GuestOptions,
    http: MetricsOptions,
    json: Json = False,
) -> None:
    """Run an entry point that forwards patches and blocks, and holds no weights."""
    _begin(invite)

    from pulse_p2p.nodes.seed import start_seed

    events = Events(json, unspoken=())
    with ExitStack() as stack:
        ports = Ports(stack, http.metrics)
        own = start_seed(invite, options, stack, on_event=events)
        with suppress(KeyboardInterrupt):
            where = {"addresses": own.addresses, "home": str(own.home.path)}
            events(event("ready", invite=own.invite, **where, **ports.open(own)))
            for _ in watch(own, stack, until_finished=exit_when_finished):
                pass


def _begin(invite: str) -> None:
    """A bad invite is refused before the slow imports."""
    from pulse_p2p.records.invite import Invite

    start_logging()
    Invite.parse(invite)
