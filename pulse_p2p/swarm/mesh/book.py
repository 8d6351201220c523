"""The peers that a node could dial, and when to try each again."""

from collections.abc import Iterable
from dataclasses import dataclass
from random import Random

from pulse_p2p.limits import MAX_KNOWN_PEERS
from pulse_p2p.records.address import Contact, merge

_FIRST_WAIT, _LONGEST_WAIT = 1.0, 30.0
_BAN_SECONDS = 600.0
_REMEMBERED = 64


@dataclass
class Entry:
    contact: Contact
    is_entry_point: bool = False
    is_trainer: bool = False
    is_closed: bool = False  # it says that it cannot be dialled, which may not hold on its own network
    met_at: float = 0.0
    wait: float = _FIRST_WAIT
    not_before: float = 0.0


class AddressBook:
    def __init__(
        self, entry_points: Iterable[Contact], random: Random, keeps_entry_points: bool = False
    ) -> None:
        """A trainer always dials its entry points, since volunteers call it through them."""
        self.entries = {contact.id: Entry(contact, is_entry_point=True) for contact in merge(*entry_points)}
        self._kept = set(self.entries) if keeps_entry_points else set()
        self._banned: dict[str, float] = {}
        self._random = random

    def learn(self, contact: Contact, *, is_trainer: bool = False, is_closed: bool = False) -> Entry:
        entry = self.entries.setdefault(contact.id, Entry(contact))
        # What the user gave is kept: behind a port forward, a peer does not know its own address.
        entry.contact = merge(entry.contact, contact)[0] if entry.is_entry_point else contact
        entry.is_trainer |= is_trainer
        entry.is_closed = is_closed and not entry.is_entry_point
        if len(self.entries) > MAX_KNOWN_PEERS:
            others = (e for e in self.entries.values() if not e.is_entry_point and e is not entry)
            del self.entries[min(others, key=lambda e: (e.met_at, -e.wait)).contact.id]
        return entry

    def met(self, contact: Contact, is_trainer: bool, is_closed: bool, now: float) -> None:
        entry = self.learn(contact, is_trainer=is_trainer, is_closed=is_closed)
        entry.met_at, entry.wait = now, _FIRST_WAIT

    def rest(self, peer: str, now: float) -> None:
        """Puts off the next try, for twice as long each time, and at random so that a crowd spreads out."""
        if entry := self.entries.get(peer):
            entry.not_before = now + entry.wait * self._random.uniform(0.5, 1)
            entry.wait = min(2 * entry.wait, _LONGEST_WAIT)

    def ban(self, peer: str, now: float) -> None:
        self._banned[peer] = now + _BAN_SECONDS
        if len(self._banned) > MAX_KNOWN_PEERS:
            del self._banned[next(iter(self._banned))]

    def is_banned(self, peer: str, now: float) -> bool:
        return self._banned.get(peer, now) > now

    def to_dial(self, wanted: int, taken: set[str], own_id: str, starving: bool, now: float) -> list[Entry]:
        """Enough to have `wanted` with those that are connected or being dialled, or twice that if starving.

        Those that answered last time come first, and otherwise it is at random.
        """
        room = max(wanted * (2 if starving else 1) - len(taken), 0)
        ready = [
            entry
            for peer, entry in (self.entries.items() if room or self._kept - taken else ())
            if entry.contact.endpoints and entry.not_before <= now and not self.is_banned(peer, now)
            if peer not in taken and peer != own_id
        ]
        ready.sort(
            key=lambda e: (
                e.is_closed,
                not (starving and e.is_trainer),
                e.wait,
                not e.is_entry_point,
                self._random.random(),
            )
        )
        return ready[:room] + [entry for entry in ready[room:] if entry.contact.id in self._kept]

    def worth_remembering(self) -> tuple[Contact, ...]:
        dialable = (entry for entry in self.entries.values() if entry.contact.endpoints)
        best = sorted(dialable, key=lambda entry: (entry.is_closed, -entry.met_at))
        return tuple(entry.contact for entry in best[:_REMEMBERED])
