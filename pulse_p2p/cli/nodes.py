"""`pulse join`, `serve` and `seed`: the nodes that follow a swarm."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pulse_p2p.cli.options import (
    Announce,
    Api,
    ApiKey,
    Config,
    HomeDir,
    InviteText,
    Json,
    Listen,
    MaxDisk,
    MaxDownload,
    MaxUpload,
    Name,
    Peers,
    StartFrom,
    Verify,
    api_endpoint,
    option,
)
from pulse_p2p.cli.output import Events, Meter, start_logging
from pulse_p2p.errors import EngineError
from pulse_p2p.limits import MAX_ROWS
from pulse_p2p.roles.events import event

if TYPE_CHECKING:
    from pulse_p2p.protocol.progress import Progress
    from pulse_p2p.roles.follower import Follower

_POLL_SECONDS = 0.2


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
    max_upload: MaxUpload = None,
    max_download: MaxDownload = None,
    max_disk: MaxDisk = None,
    announce: Announce = None,
    home: HomeDir = None,
    listen: Listen = None,
    peer: Peers = None,
    name: Name = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Follow a swarm's weights, and pass them on."""
    from pulse_p2p.records.invite import Invite
    from pulse_p2p.weights.export import check_destination

    start_logging()
    Invite.parse(invite)  # before the slow imports
    if export:
        check_destination(export.expanduser())

    from pulse_p2p.roles.follower import Follower

    events = Events(json)
    with Follower(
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
        on_event=events,
    ) as follower:
        events(event("ready", addresses=follower.addresses))
        # An interruption is how a plain `join` ends, but a failure of one that had a goal.
        with nullcontext() if until or export else suppress(KeyboardInterrupt), Meter() as meter:
            for progress in _watch(follower, meter):
                if follower.version >= until if until else export and progress.state == "synced":
                    break
        if export:
            events(event("exported", version=follower.export(export), path=str(export)))


def serve(
    invite: InviteText,
    engine: Annotated[
        str, option("--engine", "transformers|vllm|sglang", "What generates text. By default, transformers.")
    ] = "transformers",
    engine_python: Annotated[
        Path | None,
        option("--engine-python", "PATH", "The virtual environment or Python that has vLLM or SGLang."),
    ] = None,
    engine_args: Annotated[
        str | None,
        option("--engine-args", "TEXT", "Further arguments for it, like '--tensor-parallel-size 2'."),
    ] = None,
    api: Api = None,
    api_key: ApiKey = None,
    device: Annotated[
        str | None, option("--device", "DEVICE", "By default, cuda if there is one, else cpu.")
    ] = None,
    batch_size: Annotated[
        int | None,
        option(
            "--batch-size",
            "N",
            "Rollouts to take from the trainer at once. By default 32, or 128 with vLLM or SGLang.",
            min=1,
            max=MAX_ROWS,
        ),
    ] = None,
    start_from: StartFrom = None,
    verify: Verify = False,
    max_upload: MaxUpload = None,
    max_download: MaxDownload = None,
    max_disk: MaxDisk = None,
    announce: Announce = None,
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

    from pulse_p2p.engines.catalog import make_engine
    from pulse_p2p.engines.language import NO_CONFIG
    from pulse_p2p.engines.openai_api import make_app
    from pulse_p2p.net.http import HttpServer
    from pulse_p2p.records.peers import VOLUNTEER
    from pulse_p2p.roles.follower import Follower
    from pulse_p2p.roles.volunteer import Volunteer

    events, chosen = Events(json), make_engine(engine, device, batch_size, engine_python, engine_args)
    with ExitStack() as stack:
        server = endpoint and stack.enter_context(HttpServer(endpoint))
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
                on_event=events,
                role=VOLUNTEER,
            )
        )
        volunteer = stack.enter_context(Volunteer(follower, chosen, events))
        if server:
            server.serve(make_app(volunteer, api_key))
        with suppress(KeyboardInterrupt), Meter() as meter:
            events(event("ready", addresses=follower.addresses, **({"api": server.url} if server else {})))
            for _ in _watch(follower, meter):
                if volunteer.error:
                    raise volunteer.error
                if (
                    head := follower.head
                ) and head.files is None:  # before the download, rather than after it
                    raise EngineError(NO_CONFIG)


def seed(
    invite: InviteText,
    max_upload: MaxUpload = None,
    max_download: MaxDownload = None,
    announce: Announce = None,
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

    from pulse_p2p.roles.seed import Seed

    events = Events(json, unspoken=())
    with (
        Seed(
            invite,
            home,
            listen,
            peers=peer or (),
            name=name,
            max_upload=max_upload,
            max_download=max_download,
            announce=announce or (),
            on_event=events,
        ) as node,
        suppress(KeyboardInterrupt),
    ):
        events(event("ready", invite=node.invite, addresses=node.addresses))
        while True:
            node.check()
            time.sleep(_POLL_SECONDS)


def _watch(follower: "Follower", meter: Meter) -> Iterator["Progress"]:
    """Shows progress, and raises the error that stops the node."""
    while True:
        progress = follower.progress()
        meter.show(
            f"{progress.state.capitalize()}, version {progress.version}", progress.done, progress.total
        )
        yield progress
        time.sleep(_POLL_SECONDS)
