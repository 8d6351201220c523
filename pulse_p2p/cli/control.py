"""`pulse finish`, `pause` and `resume`. Each leaves word in a home folder, for the node that runs there."""

import logging
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING

from pulse_p2p.cli.looking import homes, trainers_home
from pulse_p2p.cli.options import Json, OptionalInvite
from pulse_p2p.cli.output import Events, answer, start_logging
from pulse_p2p.errors import InputError, WaitTimeout
from pulse_p2p.nodes.events import OnEvent, event, ignore
from pulse_p2p.nodes.options import AtHome, Dialling
from pulse_p2p.store.signals import FINISH, PAUSE, SERVING, WATCHING, WORKING, Signals

if TYPE_CHECKING:
    from pulse_p2p.nodes.trainer.publisher import Publisher
    from pulse_p2p.store.home import Home

log = logging.getLogger(__name__)

_POLL_SECONDS, _FREEING_SECONDS, _MEETING_SECONDS = 0.1, 30, 15


def finish(where: Dialling, json: Json = False) -> None:
    """Tell the volunteers that the run is over. The next `pulse publish` begins another."""
    start_logging()
    folder = trainers_home(where)
    signals = Signals(folder.path)
    if signals.is_held(WATCHING):
        signals.set(FINISH, True)
        while signals.is_held(WATCHING):
            if reason := signals.why_declined():
                raise InputError(reason)
            time.sleep(_POLL_SECONDS)
        if not signals.is_set(FINISH):
            answer(
                json, event("finished"), "The trainer has published its last checkpoint, and ended the run."
            )
            return

    folder.lock("A training script ends its run with publisher.finish().").unlock()
    _need_last_checkpoint(folder)
    with stopped_trainer(folder, where, events := Events(json)) as publisher:
        events(event("ready"))
        publisher.finish()
        signals.set(FINISH, False)
        await_peers(publisher, "Run this again when some are online.")


def stopped_trainer(home: "Home", where: Dialling, on_event: OnEvent = ignore) -> "Publisher":
    """Starts it as it last ran: with its name, addresses and mirror, and on one machine if it was there."""
    from pulse_p2p.nodes.trainer.publisher import Publisher

    listen, last = where.listen, home.last_start()
    if listen is None and (own := home.network().own) and all(at.is_loopback for at in own.endpoints):
        listen = str(own.endpoints[0])
    swarm = home.swarm()
    name = last.name
    if name is None and swarm and swarm.credentials:  # an older home has only the name that it began with
        name = swarm.credentials.verify(swarm.invite.swarm)[0].name
    return Publisher(
        home.path,
        listen,
        peers=where.peers,
        name=name,
        announce=last.announce,
        max_disk=last.quota,
        mirror=last.url or None,
        mirror_only=last.is_only,
        public_mirror=(swarm and swarm.invite.mirror) or None,
        rank=None,
        on_event=on_event,
    )


def await_peers(publisher: "Publisher", remedy: str) -> None:
    """It has only just started, and would leave unheard."""
    deadline = time.monotonic() + _MEETING_SECONDS
    while not (publisher.options.mirror_only or publisher.node.activity().neighbours):
        if time.monotonic() > deadline:
            log.warning("No peer is in reach, so none has heard. %s", remedy)
            return
        time.sleep(_POLL_SECONDS)


def _need_last_checkpoint(home: "Home") -> None:
    from pulse_p2p.checkpoints.watcher import written_since
    from pulse_p2p.store.this_run import read_run

    run = read_run(home, None)
    is_followed = run.is_folder and run.source and run.bookmark.published
    if is_followed and (later := written_since(Path(os.fsdecode(run.source)), run.bookmark)):
        raise InputError(
            f"{later} is newer than the last version. Run `pulse publish`, and finish while that is running."
        )


def pause(invite: OptionalInvite = None, *, where: AtHome, json: Json = False) -> None:
    """Make a volunteer free the GPU and hand back its work. It goes on following the weights."""
    signals, deadline = _volunteer(invite, where), time.monotonic() + _FREEING_SECONDS
    signals.set(PAUSE, True)
    while signals.is_held(WORKING):
        if time.monotonic() > deadline:
            raise WaitTimeout("The engine is still starting. It will free the GPU as soon as it has.")
        time.sleep(_POLL_SECONDS)
    now = (
        "The model is unloaded"
        if signals.is_held(SERVING)
        else "No node runs there now. It will start paused"
    )
    answer(json, event("paused"), f"Paused. {now}, until `pulse resume`.")


def resume(invite: OptionalInvite = None, *, where: AtHome, json: Json = False) -> None:
    """Let a paused volunteer work again."""
    was_paused = (signals := _volunteer(invite, where)).is_set(PAUSE)
    signals.set(PAUSE, False)
    words = "Resumed." if was_paused else "It was not paused."
    if not signals.is_held(SERVING):
        words += " Start it with `pulse serve`."
    elif was_paused:
        words += " The node will load its engine."
    answer(json, event("resumed"), words)


def _volunteer(invite: str | None, where: AtHome) -> Signals:
    """Without either, the one volunteer that has its home in the usual place."""
    found, is_named = [home.path for home in homes(invite, where)], where.home or invite
    served = [signals for signals in map(Signals, found) if signals.is_set(SERVING)]
    chosen = [signals for signals in served if signals.is_held(SERVING)] or served
    if not chosen and is_named:
        raise InputError(f"No `pulse serve` has run in {found[0]}. Name its home with --home.")
    if len(chosen) != 1:
        count = "Several volunteers have" if chosen else "No volunteer has"
        raise InputError(f"{count} a home in the usual place. Give the invite, or --home.")
    return chosen[0]
