"""`pulse publish`."""

import logging
import time
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Annotated

import typer

from pulse_p2p.cli.options import (
    Announce,
    Api,
    ApiKey,
    Config,
    HomeDir,
    Json,
    Listen,
    MaxDisk,
    MaxDownload,
    MaxUpload,
    Metrics,
    Name,
    Peers,
    Upnp,
    option,
)
from pulse_p2p.cli.output import Events, start_logging
from pulse_p2p.cli.running import watch
from pulse_p2p.errors import IncompleteCheckpoint, InputError, MissingCheckpoint
from pulse_p2p.nodes.events import event
from pulse_p2p.nodes.ports import api_endpoint
from pulse_p2p.store.signals import FINISH, WATCHING, Signals
from pulse_p2p.text import plain

if TYPE_CHECKING:
    from pulse_p2p.nodes.trainer.folder_publisher import FolderPublisher
    from pulse_p2p.nodes.trainer.publisher import Publisher

log = logging.getLogger(__name__)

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
        str | None,
        option("--dtype", "bf16|fp16|fp32|keep", "Cast floating-point tensors to this, for this run."),
    ] = None,
    quantize: Annotated[
        str | None, option("--quantize", "int8|none", "Publish matrices as 8-bit codes, which is lossy.")
    ] = None,
    about: Annotated[str | None, option("--about", "TEXT", "What the run is and whom to contact.")] = None,
    files: Annotated[
        str | None,
        option("--files", "MODEL", "A folder or hub id with the config and tokenizer, if PATH has none."),
    ] = None,
    base: Annotated[
        str | None, option("--base", "MODEL", "The model under a LoRA adapter, if not the one that it names.")
    ] = None,
    api: Api = None,
    api_key: ApiKey = None,
    api_timeout: Annotated[
        float,
        option(
            "--api-timeout",
            "SECONDS",
            "The longest that a request may go without a token. By default, 300.",
            min=0.1,
        ),
    ] = 300,
    max_staleness: Annotated[
        int | None,
        option(
            "--max-staleness", "VERSIONS", "How far behind a reply may be, unless the request says.", min=0
        ),
    ] = None,
    audit: Annotated[
        float | None,
        option("--audit", "SHARE", "Replay this share of the rollouts, like 0.1. It is remembered."),
    ] = None,
    audit_tolerance: Annotated[
        float | None,
        option("--audit-tolerance", "NATS", "The mean error in a log-probability to put up with."),
    ] = None,
    audit_device: Annotated[str | None, option("--audit-device", "DEVICE", "By default, cpu.")] = None,
    audit_dtype: Annotated[str | None, option("--audit-dtype", "fp32|bf16|fp16", "By default, fp32.")] = None,
    audit_margin: Annotated[
        float | None, option("--audit-margin", "NATS", "The score of replayed tokens at which one is banned.")
    ] = None,
    audit_calibrate: Annotated[
        int,
        option(
            "--audit-calibrate", "TOKENS", "Set the thresholds by so many of approved volunteers' tokens."
        ),
    ] = 0,
    require_replay: Annotated[
        bool | None,
        option(
            "--require-replay/--no-require-replay",
            None,
            "Refuse volunteers whose tokens cannot be replayed. It is remembered.",
        ),
    ] = None,
    approve: Annotated[
        bool | None,
        option("--approve/--no-approve", None, "Give prompts only to approved volunteers. It is remembered."),
    ] = None,
    merge: Annotated[
        bool,
        option("--merge/--no-merge", None, "Wait for the swarm between versions, skipping to the newest."),
    ] = True,
    min_interval: Annotated[
        float, option("--min-interval", "SECONDS", "The least time between versions.", min=0)
    ] = 0,
    max_interval: Annotated[
        float | None,
        option("--max-interval", "SECONDS", "The longest to wait for the swarm. By default, 60.", min=0),
    ] = None,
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
    """Create or resume a swarm, print its invite, and publish checkpoints."""
    from pulse_p2p.checkpoints.checkpoint import locate
    from pulse_p2p.checkpoints.watcher import is_checkpoint

    start_logging()
    if dtype is not None and dtype not in ("keep", *_DTYPES, *_DTYPES.values()):
        raise InputError(f"--dtype must be bf16, fp16, fp32 or keep, not '{plain(dtype, 20)}'.")
    if audit_dtype is not None and audit_dtype not in (*_DTYPES, *_DTYPES.values()):
        raise InputError(f"--audit-dtype must be fp32, bf16 or fp16, not '{plain(audit_dtype, 20)}'.")
    endpoint = api_endpoint(api, api_key)
    if not endpoint and (audit or max_staleness is not None):
        raise InputError("--audit and --max-staleness are about rollouts, which need --api. Add it.")
    try:
        watched = locate(path)
    except MissingCheckpoint as error:
        raise MissingCheckpoint(
            f"{error} To watch a folder that is still to be filled, create it first."
        ) from None

    import torch

    from pulse_p2p.checkpoints.model_files import files_from
    from pulse_p2p.checkpoints.trained import open_trained
    from pulse_p2p.checkpoints.vetting import Vetter
    from pulse_p2p.nodes.trainer.folder_publisher import FolderPublisher
    from pulse_p2p.nodes.trainer.publisher import Publisher

    if is_checkpoint(watched):
        # So that a bad one is an error before a swarm is made. What it lacks may still come.
        with open_trained(watched, base) as (source, own), suppress(IncompleteCheckpoint):
            given = files_from(files) if files else {}
            Vetter(given=given, generates=bool(endpoint), warns=False).approve(source.layout, own)

    events, cast = Events(json), dtype and getattr(torch, _DTYPES.get(dtype, dtype), dtype)
    with ExitStack() as watching, ExitStack() as stack:
        publisher = Publisher(
            home,
            listen,
            cast or None,
            files=files,
            quantize=quantize,
            about=about,
            source=watched,
            merge=merge,
            min_interval=min_interval,
            max_interval=max_interval,
            audit=audit,
            audit_tolerance=audit_tolerance,
            audit_device=audit_device,
            audit_dtype=audit_dtype and getattr(torch, _DTYPES.get(audit_dtype, audit_dtype)),
            audit_margin=audit_margin,
            audit_calibrate=audit_calibrate,
            require_replay=require_replay,
            approve=approve,
            api=api,
            api_key=api_key,
            api_timeout=api_timeout,
            max_staleness=max_staleness,
            metrics=metrics,
            rank=None,
            peers=peer or (),
            name=name,
            max_upload=max_upload,
            max_download=max_download,
            max_disk=max_disk,
            announce=announce or (),
            upnp=upnp,
            on_event=events,
        )
        stack.callback(publisher.close, _LINGER_SECONDS)
        (signals := Signals(publisher.sender.node.home.path)).set(FINISH, False)
        watching.enter_context(signals.holding(WATCHING))
        opened = {key: url for key, url in (("api", publisher.api), ("metrics", publisher.metrics)) if url}
        with suppress(KeyboardInterrupt):
            where = {"addresses": publisher.addresses, "home": str(publisher.sender.node.home.path)}
            events(event("ready", invite=publisher.invite, **where, **opened))
            log.info("Watching %s for checkpoints.", watched)
            folder = FolderPublisher(publisher.sender, watched, base, takes_text=bool(endpoint))
            for _ in watch(publisher.sender.node, stack):
                folder.poll(time.monotonic())
                if signals.is_set(FINISH) and _finished(folder, publisher, signals):
                    publisher.close()
                    break


def _finished(folder: "FolderPublisher", publisher: "Publisher", signals: Signals) -> bool:
    """If the run cannot end on its last checkpoint, `pulse finish` is told why, and the run goes on."""
    try:
        if not folder.drain(time.monotonic()):
            return False
        publisher.finish()
    except InputError as error:
        signals.decline(FINISH, str(error))
        return False
    signals.set(FINISH, False)
    return True
