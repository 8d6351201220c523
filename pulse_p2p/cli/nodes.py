"""`pulse join`, `serve` and `seed`: the nodes that follow a swarm."""

from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path
from typing import Annotated

from pulse_p2p.cli.options import (
    Announce,
    Api,
    ApiKey,
    BatchSize,
    Config,
    Device,
    EngineArgs,
    EngineName,
    EnginePython,
    ExitWhenFinished,
    HomeDir,
    InviteText,
    Json,
    Listen,
    MaxDisk,
    MaxDownload,
    MaxUpload,
    Metrics,
    Name,
    Peers,
    StartFrom,
    Upnp,
    Verify,
    option,
)
from pulse_p2p.cli.output import Events, start_logging
from pulse_p2p.cli.running import watch
from pulse_p2p.nodes.events import event
from pulse_p2p.nodes.ports import Ports, api_endpoint


def join(
    invite: InviteText,
    start_from: StartFrom = None,
    until: Annotated[
        int | None, option("--until", "VERSION", "Exit on holding this version or later.", min=1)
    ] = None,
    export: Annotated[
        Path | None,
        option("--export", "DIR", "Write a model folder and exit: at --until, or once up to date."),
    ] = None,
    verify: Verify = False,
    exit_when_finished: ExitWhenFinished = False,
    max_upload: MaxUpload = None,
    max_download: MaxDownload = None,
    max_disk: MaxDisk = None,
    announce: Announce = None,
    upnp: Upnp = False,
    metrics: Metrics = None,
    home: HomeDir = None,
    listen: Listen = None,
    peer: Peers = None,
    name: Name = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Follow a swarm's weights, and pass them on."""
    from pulse_p2p.checkpoints.export import check_destination
    from pulse_p2p.records.invite import Invite

    start_logging()
    Invite.parse(invite)  # before the slow imports
    if export:
        check_destination(export.expanduser())

    from pulse_p2p.nodes.follower import Follower

    events = Events(json)
    with ExitStack() as stack:
        ports = Ports(stack, metrics)
        follower = stack.enter_context(
            Follower(
                invite,
                home,
                listen,
                peers=peer or (),
                name=name,
                start_from=start_from,
                verify=verify,
                max_upload=max_upload,
                max_download=max_download,
                max_disk=max_disk,
                announce=announce or (),
                upnp=upnp,
                on_event=events,
            )
        )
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
    engine: EngineName = "transformers",
    engine_python: EnginePython = None,
    engine_args: EngineArgs = None,
    api: Api = None,
    api_key: ApiKey = None,
    device: Device = None,
    batch_size: BatchSize = None,
    start_from: StartFrom = None,
    verify: Verify = False,
    exit_when_finished: ExitWhenFinished = False,
    max_upload: MaxUpload = None,
    max_download: MaxDownload = None,
    max_disk: MaxDisk = None,
    announce: Announce = None,
    upnp: Upnp = False,
    metrics: Metrics = None,
    home: HomeDir = None,
    listen: Listen = None,
    peer: Peers = None,
    name: Name = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Run a volunteer inference node on a swarm's newest weights."""
    from pulse_p2p.records.invite import Invite

    start_logging()
    Invite.parse(invite)  # before the slow imports
    endpoint = api_endpoint(api, api_key)

    from pulse_p2p.engines.catalog import engine_models, make_engine
    from pulse_p2p.nodes.follower import Follower
    from pulse_p2p.nodes.volunteer.node import Volunteer
    from pulse_p2p.records.peers import VOLUNTEER
    from pulse_p2p.rollouts.api.routes import make_app

    events = Events(json)
    chosen = make_engine(engine, device, batch_size, engine_python, engine_args)
    with ExitStack() as stack:
        ports = Ports(stack, metrics, endpoint)
        follower = stack.enter_context(
            Follower(
                invite,
                home,
                listen,
                peers=peer or (),
                name=name,
                start_from=start_from,
                verify=verify,
                max_upload=max_upload,
                max_download=max_download,
                max_disk=max_disk,
                announce=announce or (),
                upnp=upnp,
                on_event=events,
                role=VOLUNTEER,
                engine_models=engine_models(chosen.device_name),
                admit=chosen.admit,
            )
        )
        volunteer = stack.enter_context(Volunteer(follower, chosen, events, has_api=bool(endpoint)))
        opened = ports.open(follower.node, endpoint and make_app(volunteer, api_key))
        with suppress(KeyboardInterrupt):
            events(event("ready", addresses=follower.addresses, **opened))
            for _ in watch(follower.node, stack, until_finished=exit_when_finished):
                if volunteer.error:
                    raise volunteer.error


def seed(
    invite: InviteText,
    exit_when_finished: ExitWhenFinished = False,
    max_upload: MaxUpload = None,
    max_download: MaxDownload = None,
    announce: Announce = None,
    upnp: Upnp = False,
    metrics: Metrics = None,
    home: HomeDir = None,
    listen: Listen = None,
    peer: Peers = None,
    name: Name = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Run an entry point that forwards patches and blocks, and holds no weights."""
    from pulse_p2p.records.invite import Invite

    start_logging()
    Invite.parse(invite)  # before the slow imports

    from pulse_p2p.nodes.seed import Seed

    events = Events(json, unspoken=())
    with ExitStack() as stack:
        ports = Ports(stack, metrics)
        own = stack.enter_context(
            Seed(
                invite,
                home,
                listen,
                peers=peer or (),
                name=name,
                max_upload=max_upload,
                max_download=max_download,
                announce=announce or (),
                upnp=upnp,
                on_event=events,
            )
        )
        with suppress(KeyboardInterrupt):
            where = {"addresses": own.addresses, "home": str(own.node.home.path)}
            events(event("ready", invite=own.invite, **where, **ports.open(own.node)))
            for _ in watch(own.node, stack, until_finished=exit_when_finished):
                pass
