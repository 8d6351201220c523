"""`pulse leave`."""

from contextlib import ExitStack
from typing import TYPE_CHECKING

from pulse_p2p.cli.looking import homes
from pulse_p2p.cli.options import Json, OptionalInvite
from pulse_p2p.cli.output import answer
from pulse_p2p.errors import InputError
from pulse_p2p.nodes.events import event
from pulse_p2p.nodes.options import AtHome
from pulse_p2p.text import plain

if TYPE_CHECKING:
    from pulse_p2p.store.home import Home


def leave(invite: OptionalInvite = None, *, where: AtHome, json: Json = False) -> None:
    """Delete a volunteer's home folders: the one named, or all in the usual place. A trainer's is kept."""
    from pulse_p2p.store import folder

    def say(kind: str, found: "Home", words: str) -> None:
        answer(json, event(kind, home=str(found.path)), plain(words, 2000))

    chosen = []
    for found in homes(invite, where):
        if not (reason := _why_kept(found)):
            chosen.append(found)
        elif where.home or invite:
            raise InputError(f"{found.path} {reason}, so nothing was deleted. Name a volunteer's --home.")
        else:
            say("kept", found, f"Keeping {found.path}, which {reason}.")
    with ExitStack() as stack:
        for found in chosen:  # all of them first, so that a running node stops this before any is gone
            stack.enter_context(found.lock("Stop it, and run this again. Nothing was deleted."))
        for found in chosen:
            say("deleting", found, f"Deleting {found.path}")
            if left := folder.remove(found.path):
                say("kept", found, f"Keeping what else it holds: {', '.join(left)}")
    if not chosen and not json:
        print("No volunteer has a home in the usual place. Name any other with --home.")


def _why_kept(home: "Home") -> str | None:
    from pulse_p2p.store.folder import MONITORS

    if any((home.path / name).exists() for name in ("owner.key", "trainer.key")):
        return "holds a trainer's or an owner's key"
    is_home = home.path.is_dir() and (home.is_established() or any(home.path.glob(MONITORS)))
    return None if is_home else "is not a home folder"
