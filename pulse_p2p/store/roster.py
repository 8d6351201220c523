"""The trainer's record of its volunteers, over the life of the swarm.

Only the trainer writes the counts. `pulse volunteers` writes verdicts too.
"""

from collections.abc import Collection, Iterable
from dataclasses import astuple

from pulse_p2p.errors import InputError, Malformed
from pulse_p2p.records.account import Member
from pulse_p2p.records.address import public_key_of
from pulse_p2p.store.database import Database
from pulse_p2p.text import plain

BY_HAND = "the trainer's operator has banned it"

_SHORTEST_ID = 4


class Roster(Database):
    def members(self) -> dict[str, Member]:
        with self._open() as database:
            rows = database.execute("SELECT * FROM volunteers ORDER BY tokens DESC, id").fetchall()
        return {row[0]: Member(*row[:7], approved=bool(row[7]), banned=row[8]) for row in rows}  # type: ignore[misc]

    def verdicts(self) -> dict[str, tuple[bool, str | None]]:
        """Of those that are approved or banned."""
        with self._open() as database:
            rows = database.execute(
                "SELECT id, approved, banned FROM volunteers WHERE approved OR banned NOT NULL"
            )
            return {peer: (bool(approved), banned) for peer, approved, banned in rows}

    def decide(self, peer: str, *, approved: bool, banned: str | None) -> None:
        with self._open() as database:
            database.execute("INSERT OR IGNORE INTO volunteers (id) VALUES (?)", [peer])
            database.execute(
                "UPDATE volunteers SET approved = ?, banned = ? WHERE id = ?", [approved, banned, peer]
            )

    def save_counts(self, members: Iterable[Member], dropped: Iterable[str] = ()) -> None:
        columns = "name, tokens, rollouts, audits, withheld, last_contact"
        with self._open() as database:
            database.executemany("DELETE FROM volunteers WHERE id = ?", ([peer] for peer in dropped))
            database.executemany(
                f"INSERT INTO volunteers (id, {columns}) VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7)"
                f" ON CONFLICT (id) DO UPDATE SET ({columns}) = (?2, ?3, ?4, ?5, ?6, ?7)",
                (astuple(member)[:7] for member in members),
            )


def find(text: str, known: Collection[str]) -> str:
    """A whole peer id, from itself or from its end, which is the short form that `pulse status` shows."""
    short = str(text).strip().removeprefix("#").removeprefix("…")
    try:
        public_key_of(short)
    except Malformed:
        matches = [peer for peer in known if len(short) >= _SHORTEST_ID and peer.endswith(short)]
    else:
        return short
    if len(matches) != 1:
        problem = (
            f"{len(matches)} volunteers have an id that ends" if matches else "No volunteer's id is, or ends,"
        )
        raise InputError(f"{problem} '{plain(text, 80)}'. `pulse volunteers` lists the whole ids.")
    return matches[0]


def verdict(action: str, member: Member) -> tuple[bool, str | None]:
    """Whether it is approved, and why it is banned, after `ban`, `unban` or `approve`."""
    if action == "approve" and member.banned:
        raise InputError(f"{member.id} is banned, since {plain(member.banned)}. Unban it first.")
    if action == "ban":
        return False, member.banned or BY_HAND
    return action == "approve" or member.approved, None
