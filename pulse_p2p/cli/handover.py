"""`pulse handover`."""

import shlex
from pathlib import Path
from typing import Annotated

from pulse_p2p.cli.options import Json
from pulse_p2p.cli.output import answer, start_logging
from pulse_p2p.nodes.groups import Option
from pulse_p2p.nodes.options import Named
from pulse_p2p.text import plain


def handover(
    to: Annotated[
        Path | None, Option("DIR", "Make a home for another trainer. By default this home gets a new key.")
    ] = None,
    owner_key: Annotated[
        Path | None, Option("FILE", "The swarm's owner.key, if it is not in the home folder.")
    ] = None,
    invite: Annotated[str | None, Option("INVITE", "The swarm, if its home folder is lost.")] = None,
    *,
    where: Named,
    json: Json = False,
) -> None:
    """Replace a swarm's trainer key, or hand the swarm to another trainer. Invites stay valid."""
    from pulse_p2p.nodes.trainer.handover import hand_over
    from pulse_p2p.records.invite import Invite

    start_logging()
    folder, to = where.folder(), to and to.expanduser()
    parsed = None if invite is None else Invite.parse(invite)
    grant = hand_over(
        folder, parsed, owner_key and owner_key.expanduser(), to, where.contacts, where.endpoint
    )
    path, last = str(to or folder.path), folder.last_start()
    words = ["--home", path, *["--mirror", last.url] * bool(last.url), *["--mirror-only"] * last.is_only]
    if (swarm := folder.swarm()) and swarm.invite.mirror:
        words += ["--public-mirror", swarm.invite.mirror]
    said = (
        f"Granted epoch {grant.epoch}. It takes effect with version {grant.first_version}.\n"
        f"To publish that, run: pulse publish PATH {plain(shlex.join(words), 2000)}"
    )
    answer(json, {"epoch": grant.epoch, "next_version": grant.first_version, "home": path}, said)
