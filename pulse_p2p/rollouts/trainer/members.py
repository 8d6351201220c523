"""The standing of every volunteer of a running trainer. Its clerk keeps the home's roster up to date."""

import threading
import time
from collections.abc import Callable

from pulse_p2p.errors import HomeError
from pulse_p2p.limits import MAX_MEMBERS, MAX_REASON
from pulse_p2p.records.account import UNAPPROVED, UNREPLAYABLE, Member
from pulse_p2p.rollouts.trainer.audit.record import Record
from pulse_p2p.rollouts.trainer.standing import Standing
from pulse_p2p.store import roster
from pulse_p2p.store.roster import Roster
from pulse_p2p.text import plain


class Members:
    """For any thread. Only `decide` and `keep` wait for the disk."""

    def __init__(self, stored: Roster, *, needs_approval: bool, needs_replay: bool, is_audited: bool) -> None:
        self._is_audited = is_audited
        self.on_change: Callable[[str], None] = lambda _: None  # of one's standing
        self.on_ban: Callable[[Member], None] = lambda _: None  # called by `keep`
        self.hurry: Callable[[], None] = lambda: None  # has `keep` called soon
        self._roster, self._needs_approval, self._needs_replay = stored, needs_approval, needs_replay
        self._members = {peer: Standing(**vars(member)) for peer, member in stored.members().items()}
        self._stored = stored.verdicts()
        self.connected: set[str] = set()  # kept by the dispatcher
        self._counted: set[str] = set()  # since the last save
        self._dropped: set[str] = set()
        self._caught: set[str] = set()  # whose bans are not on disk yet
        self._unannounced: list[str] = []
        self._lock, self._saving = threading.Lock(), threading.Lock()

    def get(self, peer: str) -> Standing:
        with self._lock:
            return self._entered(peer)

    def standings(self) -> list[Standing]:
        with self._lock:
            return list(self._members.values())

    def all(self) -> list[Member]:
        return sorted(map(Standing.stored, self.standings()), key=lambda member: (-member.tokens, member.id))

    def is_banned(self, peer: str) -> bool:
        return bool((member := self._members.get(peer)) and member.banned)

    def why_waiting(self, peer: str, *, replays: bool) -> str | None:
        """In words for the volunteer and for the trainer's user alike."""
        remedy = f"the trainer's operator can run `pulse volunteers approve {peer}`"
        self.get(peer).replays = replays
        if (why := self._why_waiting(self.get(peer))) == UNAPPROVED:
            return f"the trainer takes only approved volunteers; {remedy}"
        if why:
            remedy = "" if self._needs_replay else f", or {remedy}"
            return f"the trainer takes only tokens that it can replay; change the engine{remedy}"
        return None

    def waits(self, peer: str) -> str:
        """In a word, for monitors."""
        return self._why_waiting(member) if (member := self._members.get(peer)) and not member.banned else ""

    def count(self, peer: str, name: str | None = None, **more: int) -> None:
        """With `name`, it has just been heard from."""
        with self._lock:
            member = self._entered(peer)
            if name is not None:
                member.name, member.last_contact = name, time.time()
            for field, count in more.items():
                setattr(member, field, getattr(member, field) + count)
            self._counted.add(peer)

    def ban(self, peer: str, reason: str) -> None:
        """It holds at once, and is stored a moment later."""
        with self._lock:
            if (member := self._entered(peer)).banned:
                return
            member.approved, member.banned = False, plain(reason, MAX_REASON)
            self._caught.add(peer)
            self._unannounced.append(peer)
        self.on_change(peer)
        self.hurry()

    def decide(self, action: str, text: str) -> str:
        """As `pulse volunteers ACTION ID`. Returns the whole id."""
        self._save()
        with self._saving:
            peer = roster.find(text, list(self._members))
            approved, banned = roster.verdict(action, self.get(peer))
            self._roster.decide(peer, approved=approved, banned=banned)
        self._save()
        self.hurry()
        return peer

    def keep(self) -> None:
        """Stores what has changed, takes on what commands have stored, and announces bans."""
        try:
            self._save()
        finally:
            while self._unannounced:
                standing = self.get(self._unannounced.pop(0))
                standing.record = Record(standing.record.engine)  # if it is let in again, then as a newcomer
                self.on_ban(standing)

    def _why_waiting(self, member: Standing) -> str:
        if self._needs_approval and not member.approved:
            return UNAPPROVED
        must_replay = self._needs_replay or (self._is_audited and not member.approved)
        return UNREPLAYABLE if must_replay and not member.replays else ""

    def _entered(self, peer: str) -> Standing:
        if peer not in self._members and len(self._members) >= MAX_MEMBERS:
            for member in sorted(self._members.values(), key=_worth)[: MAX_MEMBERS // 10]:
                self._dropped.add(self._members.pop(member.id).id)
        self._dropped.discard(peer)
        return self._members.get(peer) or self._members.setdefault(peer, Standing(peer))

    def _save(self) -> None:
        with self._saving:
            with self._lock:
                counted, dropped, caught = set(self._counted), set(self._dropped), set(self._caught)
                members = [self._members[peer].stored() for peer in counted if peer in self._members]
                self._counted.clear()
            try:
                for peer in caught:
                    self._roster.decide(peer, approved=False, banned=self.get(peer).banned)
                    self._stored[peer] = False, self.get(peer).banned
                if members or dropped:
                    self._roster.save_counts(members, dropped)
            except HomeError:
                with self._lock:
                    self._counted |= counted
                raise
            with self._lock:
                self._caught -= caught
                self._dropped -= dropped
            self._follow(self._roster.verdicts())

    def _follow(self, verdicts: dict[str, tuple[bool, str | None]]) -> None:
        """Takes on what `pulse volunteers` has changed."""
        for peer in {peer for peer, _ in verdicts.items() ^ self._stored.items()}:
            with self._lock:
                if peer in self._caught:
                    continue
                member = self._entered(peer)
                approved, banned = verdicts.get(peer, (False, None))
                if banned and not member.banned:
                    self._unannounced.append(peer)
                member.approved, member.banned = approved, banned
            self.on_change(peer)
        self._stored = verdicts


def _worth(member: Member) -> tuple[object, ...]:
    """Identities cost nothing, so a flood of them must not push out anyone who matters."""
    is_chosen = member.approved or member.banned == roster.BY_HAND
    return is_chosen, member.tokens > 0, bool(member.banned), member.tokens, member.last_contact or 0
