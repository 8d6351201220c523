"""`pulse volunteers`."""

import time
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated

import typer

from pulse_p2p.cli.looking import trainers_home
from pulse_p2p.cli.options import Json
from pulse_p2p.cli.output import answer
from pulse_p2p.errors import InputError
from pulse_p2p.nodes.options import AtHome
from pulse_p2p.text import duration, plain

if TYPE_CHECKING:
    from pulse_p2p.store.roster import Member

_DONE = {"ban": "Banned", "unban": "Unbanned", "approve": "Approved"}


def volunteers(
    action: Annotated[
        str | None, typer.Argument(metavar="[ban|unban|approve]", help="Without one, it lists them.")
    ] = None,
    peer_id: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="A volunteer's id, or its last four letters or more.")
    ] = None,
    *,
    where: AtHome,
    json: Json = False,
) -> None:
    """List what each volunteer has done for a trainer, or ban or approve one. The trainer may be running."""
    from pulse_p2p.store import roster

    if action is not None and (action not in _DONE or peer_id is None):
        raise InputError("Give nothing, or one of `ban ID`, `unban ID` and `approve ID`.")
    folder = trainers_home(where)
    members = (stored := roster.Roster(folder.path)).members()
    if action and peer_id is not None:
        member = members.get(peer := roster.find(peer_id, members)) or roster.Member(peer)
        approved, banned = roster.verdict(action, member)
        stored.decide(peer, approved=approved, banned=banned)
        said = f"{_DONE[action]} {plain(member.name) or 'a volunteer that has not called yet'} ({peer})."
        answer(json, asdict(replace(member, approved=approved, banned=banned)), said)
    elif json:
        for member in members.values():
            answer(json, asdict(member))
    else:
        print(_table(list(members.values())) if members else "No volunteer has called this trainer yet.")


def _table(members: list["Member"]) -> str:
    headings = ["ID", "TOKENS", "ROLLOUTS", "AUDITS", "WITHHELD", "LAST CONTACT", "NAME"]
    rows = [headings, *map(_cells, members)]
    widths = [max(len(row[n]) for row in rows) for n in range(len(headings) - 1)]
    return "\n".join(
        "  ".join(
            [row[0].ljust(widths[0]), *(row[n].rjust(widths[n]) for n in range(1, len(widths))), row[-1]]
        )
        + standing
        for row, standing in zip(rows, ["", *map(_standing, members)], strict=True)
    )


def _cells(member: "Member") -> list[str]:
    counts = (f"{count:,}" for count in (member.tokens, member.rollouts, member.audits, member.withheld))
    seen = f"{duration(max(time.time() - member.last_contact, 0))} ago" if member.last_contact else "never"
    return [member.id, *counts, seen, plain(member.name)]


def _standing(member: "Member") -> str:
    """On a line of its own, where no name can imitate it."""
    return f"\n  banned: {plain(member.banned)}" if member.banned else "\n  approved" * member.approved
