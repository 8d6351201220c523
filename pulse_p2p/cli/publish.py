"""`pulse publish`."""

import logging
import time
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Annotated

import typer

from pulse_p2p.cli.options import Json
from pulse_p2p.cli.output import Events, start_logging
from pulse_p2p.cli.running import watch
from pulse_p2p.errors import IncompleteCheckpoint, InputError, MissingCheckpoint
from pulse_p2p.nodes.events import event
from pulse_p2p.nodes.groups import Option
from pulse_p2p.nodes.trainer.options import PublishOptions
from pulse_p2p.store.signals import FINISH, WATCHING, Signals

if TYPE_CHECKING:
    from pulse_p2p.nodes.trainer.folder_publisher import FolderPublisher
    from pulse_p2p.nodes.trainer.publisher import Publisher

log = logging.getLogger(__name__)

_LINGER_SECONDS = 2.0


def publish(
    path: Annotated[
        str,
        typer.Argument(
            metavar="PATH", envvar="PULSE_PATH", help="A checkpoint, or a folder that receives them."
        ),
    ],
    base: Annotated[
        str | None, Option("MODEL", "The model under a LoRA adapter, if not the one that it names.")
    ] = None,
    *,
    options: PublishOptions,
    json: Json = False,
) -> None:
    """Create or resume a swarm, print its invite, and publish checkpoints."""
    from pulse_p2p.checkpoints.checkpoint import locate
    from pulse_p2p.checkpoints.watcher import is_checkpoint

    start_logging()
    has_api = options.api is not None
    if not has_api and (options.audit or options.max_staleness is not None):
        raise InputError("--audit and --max-staleness are about rollouts, which need --api. Add it.")
    try:
        watched = locate(path)
    except MissingCheckpoint as error:
        raise MissingCheckpoint(
            f"{error} To watch a folder that is still to be filled, create it first."
        ) from None

    from pulse_p2p.checkpoints.model_files import files_from
    from pulse_p2p.checkpoints.trained import open_trained
    from pulse_p2p.checkpoints.vetting import Vetter
    from pulse_p2p.nodes.trainer.publisher import Publisher

    if is_checkpoint(watched):
        # So that a bad one is an error before a swarm is made. What it lacks may still come.
        with open_trained(watched, base) as (source, own), suppress(IncompleteCheckpoint):
            given = files_from(options.files) if options.files else {}
            Vetter(given=given, generates=has_api, warns=False).approve(source.layout, own)

    events = Events(json)
    with ExitStack() as watching, ExitStack() as stack:
        publisher = Publisher(**vars(options), source=watched, rank=None, on_event=events)
        stack.callback(publisher.close, _LINGER_SECONDS)
        (signals := Signals(publisher.node.home.path)).set(FINISH, False)
        watching.enter_context(signals.holding(WATCHING))
        opened = {key: url for key, url in (("api", publisher.api), ("metrics", publisher.metrics)) if url}
        folder = publisher.watch(watched, base)
        with suppress(KeyboardInterrupt):
            where = {"addresses": publisher.addresses, "home": str(publisher.node.home.path)}
            events(event("ready", invite=publisher.invite, **where, **opened))
            log.info("Watching %s for checkpoints.", watched)
            for _ in watch(publisher.node, stack):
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
