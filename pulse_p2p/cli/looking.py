"""`pulse invite` and `pulse status`. They only read, so they work beside a running node."""

from typing import TYPE_CHECKING

from pulse_p2p.cli.options import InviteText, Json
from pulse_p2p.cli.output import answer
from pulse_p2p.errors import HomeError, InputError
from pulse_p2p.nodes.options import AtHome, Dialling, Named

if TYPE_CHECKING:
    from pulse_p2p.records.address import Contact
    from pulse_p2p.records.invite import Invite
    from pulse_p2p.store.home import Home


def invite(where: Named, json: Json = False) -> None:
    """Print a home's invite, with its node and each --peer as entry points."""
    folder = where.folder()
    swarm, network = folder.swarm(), folder.network()
    if swarm is None:
        raise HomeError(f"{folder.path} holds no swarm. Give --home, or run `pulse publish` first.")
    last = swarm.invite.with_contacts(*network.entry_points)
    text = last.with_contacts(*where.contacts, *filter(None, [network.own])).encode()
    answer(json, {"invite": text}, text)


def status(invite: InviteText, where: Named, json: Json = False) -> None:
    """Print a swarm's peers and its last versions."""
    from rich.console import Console

    from pulse_p2p.cli.overview import overview
    from pulse_p2p.monitoring.observer import observe
    from pulse_p2p.net import clock
    from pulse_p2p.records.invite import Invite

    parsed, console = Invite.parse(invite), Console()
    state = observe(parsed, entry_points(parsed, where), where.endpoint).state(clock.now())
    if json:
        answer(json, state)
    else:
        console.print(overview(state, console.width))


def homes(invite: str | None, where: AtHome) -> list["Home"]:
    """The one that `--home` or the invite names, or else all in the usual place."""
    from pulse_p2p.records.invite import Invite
    from pulse_p2p.store.home import Home, default_home

    if where.home or invite:
        return [where.folder(None if where.home else Invite.parse(invite or ""))]
    return [*map(Home, sorted(default_home(None).parent.glob("*/")))]


def trainers_home(where: AtHome) -> "Home":
    folder = where.folder()
    if not ((swarm := folder.swarm()) and (folder.path / "trainer.key").exists()):
        why = ", since it has lost its key or handed its swarm over" if swarm and swarm.credentials else ""
        raise InputError(f"{folder.path} is not a trainer's home{why}. Name that with --home.")
    return folder


def entry_points(invite: "Invite", where: Dialling) -> list["Contact"]:
    """Beyond the invite's: those that the user gave, and those that a node in the home folder has met."""
    contacts, folder = where.contacts, where.folder(invite)
    if (swarm := folder.swarm()) and swarm.invite.swarm == invite.swarm:
        network = folder.network()
        contacts += [*([network.own] if network.own else []), *network.peers]
    return contacts
