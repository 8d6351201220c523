"""Shares out a node's places for neighbours.

Every newcomer starts at an entry point, and a peer that cannot punch holes depends on open nodes for good. So
a node keeps the last third of its places free: past that mark it tells some neighbours that it is `Crowded`,
and those that can find other neighbours leave. A node that is full all the same still takes a few guests,
for long enough to introduce them.

Peers that join at about the same time fill each other's places, and a patch would enter such a group by few
links. So whenever its age has doubled, a node looks for one more neighbour, and then leaves its oldest.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from random import Random

from pulse_p2p.limits import GUEST_SECONDS, MAX_GUESTS
from pulse_p2p.swarm.commands import Send
from pulse_p2p.swarm.messages import Crowded
from pulse_p2p.swarm.tuning import Tuning

_NOTICE_SECONDS = 15.0  # for which a `Crowded` holds
_FIRST_SWAP_SECONDS = 4.0


@dataclass
class _Place:
    is_trainer: bool
    can_move: bool  # it takes part in introductions
    guest_until: float | None
    asked_at: float = -math.inf  # to leave
    crowded_until: float = 0.0  # as it has said of itself


class Places:
    def __init__(self, tuning: Tuning, random: Random, *, is_trainer: bool) -> None:
        self.wanted, self._most = tuning.neighbours, tuning.most_neighbours
        self._mark = max(self._most - self._most // 3, min(self.wanted, self._most))
        self._random, self._is_trainer = random, is_trainer
        self._taken: dict[str, _Place] = {}
        self._swap_at, self._swap_wait = math.inf, _FIRST_SWAP_SECONDS
        self._swap_count, self._swap_until = 0, 0.0  # the neighbours that it had when the swap began

    def __contains__(self, peer: str) -> bool:
        return peer in self._taken

    def admits(self, is_trainer: bool, can_move: bool) -> bool:
        """A trainer that cannot be dialled has to get in."""
        guests = sum(place.guest_until is not None for place in self._taken.values())
        if is_trainer:
            return len(self._taken) - guests < self._most + 2
        return len(self._taken) - guests < self._most or (can_move and guests < MAX_GUESTS)

    def has_room(self, pending: int, is_last_resort: bool) -> bool:
        """For a peer that is searching. Most searches go on to a node with fewer neighbours."""
        limit = self._mark if is_last_resort else min(self.wanted * 3 // 2, self._mark)
        return len(self._taken) + pending < limit

    def lasting(self, now: float) -> int:
        """The neighbours that have not asked this node to leave."""
        return sum(place.crowded_until <= now for place in self._taken.values())

    def begin_swap(self, now: float) -> bool:
        """Whether it is time to look for a neighbour that this node does not need."""
        if now < self._swap_at or len(self._taken) < self.wanted:
            return False
        self._swap_at, self._swap_wait = now + self._swap_wait, 2 * self._swap_wait
        self._swap_count, self._swap_until = len(self._taken), now + _NOTICE_SECONDS
        return True

    def end_swap(self, spare: Iterable[str], now: float) -> list[str]:
        """The first of the `spare` neighbours, once another has come."""
        if now < self._swap_until and len(self._taken) > self._swap_count:
            for peer in spare:
                self._swap_until = 0.0
                return [peer]
        return []

    def take(self, peer: str, is_trainer: bool, can_move: bool, now: float) -> None:
        if self._swap_at == math.inf:
            self._swap_at = now + self._swap_wait
        is_guest = can_move and not self.admits(is_trainer, can_move=False)
        self._taken[peer] = _Place(is_trainer, can_move, now + GUEST_SECONDS if is_guest else None)

    def free(self, peer: str) -> None:
        self._taken.pop(peer, None)
        guest = next((place for place in self._taken.values() if place.guest_until is not None), None)
        if guest and self.admits(False, can_move=False):
            guest.guest_until = None

    def crowded(self, peer: str, now: float) -> None:
        """A trainer stays, since volunteers may call it through that node."""
        if not self._is_trainer:
            self._taken[peer].crowded_until = now + _NOTICE_SECONDS

    def to_leave(self, enough: int, now: float) -> list[str]:
        """Guests whose time is up, and crowded neighbours once this node has `enough` others."""
        has_enough = self.lasting(now) >= enough
        return [
            peer
            for peer, place in self._taken.items()
            if (has_enough and place.crowded_until > now) or (place.guest_until or math.inf) < now
        ]

    def give_notice(self, now: float) -> Iterator[Send]:
        """In random order. If the newest always left, a swarm's first peers would link only to each other."""
        movable = [(peer, p) for peer, p in self._taken.items() if p.can_move and not p.is_trainer]
        unasked = [(peer, place) for peer, place in movable if place.asked_at < now - _NOTICE_SECONDS]
        excess = len(self._taken) - self._mark - (len(movable) - len(unasked))
        if excess <= 0:
            return
        self._random.shuffle(unasked)
        for peer, place in sorted(unasked, key=lambda entry: entry[1].asked_at)[:excess]:
            place.asked_at = now
            yield Send(peer, Crowded())
