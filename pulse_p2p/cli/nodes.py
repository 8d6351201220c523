"""`pulse publish`, `join`, `serve` and `seed`: the commands that run until they are stopped."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pulse_p2p.cli.options import (
    Config,
    HomeDir,
    InviteText,
    Json,
    Listen,
    MaxDownload,
    MaxUpload,
    Name,
    Peers,
    StartFrom,
    Verify,
    option,
)
from pulse_p2p.cli.output import Events, Meter, start_logging
from pulse_p2p.errors import EngineError, InputError, MissingCheckpoint
from pulse_p2p.roles.events import event
from pulse_p2p.text import plain

if TYPE_CHECKING:
    from pulse_p2p.protocol.progress import Progress
    from pulse_p2p.roles.follower import Follower

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_LINGER_SECONDS = 2.0
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def publish(
    path: Annotated[
        str,
        typer.Argument(
            metavar="PATH", envvar="PULSE_PATH", help="A checkpoint, or a folder that receives them."
        ),
    ],
    dtype: Annotated[
        str | None, option("--dtype", "bf16|fp16|fp32", "Cast floating-point tensors to this.")
    ] = None,
    files: Annotated[
        str | None,
        option("--files", "MODEL", "A folder or hub id with the config and tokenizer, if PATH has none."),
    ] = None,
    merge: Annotated[
        bool,
        option("--merge/--no-merge", None, "Wait for the swarm between versions, skipping to the newest."),
    ] = True,
    min_interval: Annotated[
        float, option("--min-interval", "SECONDS", "The least time between versions.")
    ] = 0,
    max_interval: Annotated[
        float | None,
        option("--max-interval", "SECONDS", "The longest to wait for the swarm. By default, 60."),
    ] = None,
    max_upload: MaxUpload = None,
    max_download: MaxDownload = None,
    home: HomeDir = None,
    listen: Listen = None,
    peer: Peers = None,
    name: Name = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Create or resume a swarm, print its invite, and publish checkpoints."""
    from pulse_p2p.weights.checkpoint import Checkpoint, locate
    from pulse_p2p.weights.watcher import is_checkpoint

    start_logging()
    if dtype is not None and dtype not in (*_DTYPES, *_DTYPES.values()):
        raise InputError(f"--dtype must be bf16, fp16 or fp32, not '{plain(dtype, 20)}'.")
    try:
        watched = locate(path)
    except MissingCheckpoint as error:
        raise MissingCheckpoint(
            f"{error} To watch a folder that is still to be filled, create it first."
        ) from None
    if is_checkpoint(watched):
        Checkpoint(watched).close()  # so that a bad one is an error before a swarm is made

    import torch

    from pulse_p2p.roles.folder_publisher import FolderPublisher
    from pulse_p2p.roles.publisher import Publisher

    events, cast = Events(json), dtype and getattr(torch, _DTYPES.get(dtype, dtype))
    publisher = Publisher(
        home,
        listen,
        cast or None,
        files=files,
        merge=merge,
        min_interval=min_interval,
        max_interval=max_interval,
        peers=peer or (),
        name=name,
        max_upload=max_upload,
        max_download=max_download,
        on_event=events,
    )
    try:
        with suppress(KeyboardInterrupt):
            events(event("ready", invite=publisher.invite, addresses=publisher.addresses))
            log.info("Watching %s for checkpoints.", watched)
            folder = FolderPublisher(publisher, watched)
            while True:
                folder.poll(time.monotonic())
                time.sleep(_POLL_SECONDS)
    finally:
        publisher.close(_LINGER_SECONDS)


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
    engine: Annotated[str, option("--engine", "transformers", "What generates text.")] = "transformers",
    api: Annotated[
        str | None, option("--api", "HOST:PORT", "Open an OpenAI-compatible API. A bare port means loopback.")
    ] = None,
    api_key: Annotated[
        str | None, option("--api-key", "KEY", "Demand this key. Required off loopback.")
    ] = None,
    device: Annotated[
        str | None, option("--device", "DEVICE", "By default, cuda if there is one, else cpu.")
    ] = None,
    start_from: StartFrom = None,
    verify: Verify = False,
    max_upload: MaxUpload = None,
    max_download: MaxDownload = None,
    home: HomeDir = None,
    listen: Listen = None,
    peer: Peers = None,
    name: Name = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Run a volunteer inference node on a swarm's newest weights."""
    from pulse_p2p.records.address import Endpoint
    from pulse_p2p.records.invite import Invite

    start_logging()
    Invite.parse(invite)  # before the slow imports
    if engine != "transformers":
        raise InputError(f"There is no engine '{plain(engine, 20)}'. Use --engine transformers.")
    endpoint = None if api is None else Endpoint.parse(api, default_host="127.0.0.1")
    if endpoint and not endpoint.is_loopback and not api_key:
        raise InputError(f"An API on {endpoint} is open to other machines. Add --api-key, or use 127.0.0.1.")

    from pulse_p2p.engines.hf import TransformersEngine, choose_device
    from pulse_p2p.engines.hf_loading import NO_CONFIG
    from pulse_p2p.engines.openai_api import make_app
    from pulse_p2p.net.http import HttpServer
    from pulse_p2p.records.peers import VOLUNTEER
    from pulse_p2p.roles.follower import Follower
    from pulse_p2p.roles.volunteer import Volunteer

    events, chosen = Events(json), choose_device(device)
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
                on_event=events,
                role=VOLUNTEER,
            )
        )
        volunteer = stack.enter_context(Volunteer(follower, TransformersEngine(chosen), events))
        if server:
            server.serve(make_app(volunteer, api_key))
        with suppress(KeyboardInterrupt), Meter() as meter:
            events(event("ready", addresses=follower.addresses, **({"api": server.url} if server else {})))
            log.info("Running %s on %s.", engine, chosen)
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
