"""Finds neighbours for nodes that cannot be dialled, through the neighbours that they already have.

Two nodes behind routers connect only if both dial at the same moment, so someone must tell each of the other.
A node that is short of neighbours sends a `Seek` with its card. The search takes a few random steps from
neighbour to neighbour, which keeps the mesh well mixed, and stops at the first node that has room. That
node's `Found` retraces the steps, and both ends then dial. No node has a special part in this, so the mesh
heals while its entry points are away.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from random import Random

from pulse_p2p.limits import MAX_MEETINGS, MAX_SEEK_BURST, MAX_SEEK_RATE, MAX_SEEK_STEPS
from pulse_p2p.swarm.commands import Command, Meet, Send
from pulse_p2p.swarm.mesh.meetings import MEETING_SECONDS, Meetings
from pulse_p2p.swarm.mesh.places import Places
from pulse_p2p.swarm.mesh.whereabouts import Route, Whereabouts
from pulse_p2p.swarm.messages import Card, Found, Seek

_MOST_SKIPPED = 6
_FIRST_WAIT, _LONGEST_WAIT = 1.0, 60.0


@dataclass(frozen=True)
class _Trail:
    """Where a search came from, or else the card that this node sent out, and where it went."""

    source: str | Card
    target: str
    until: float


class Introductions:
    """Does nothing until the driver sets `here`. Only neighbours with a route take these messages."""

    def __init__(self, places: Places, random: Random) -> None:
        self.here: Whereabouts | None = None
        self._places, self._random, self._meetings = places, random, Meetings()
        self._trails: dict[int, _Trail] = {}
        self._allowed_at: dict[str, float] = {}  # when each neighbour's allowance of searches is full again
        self._wait, self._seek_at = _FIRST_WAIT, 0.0

    @property
    def dial_target(self) -> int:
        """The neighbours to get by dialling. Who can punch leaves the open places to those who cannot."""
        wanted = self._places.wanted
        return -(-wanted // 2) if self.here and self.here.has_punched and not self.here.open_port else wanted

    def connected(self, peer: str, route: Route | None, now: float) -> None:
        self._meetings.met(peer, route.theirs.host if route else None)
        if self.here and route:
            self.here.linked(peer, route)
            self.hurry(now)

    def disconnected(self, peer: str, now: float) -> None:
        self._allowed_at.pop(peer, None)
        if self.here:
            self.here.unlinked(peer)
            self.hurry(now)

    def hurry(self, now: float) -> None:
        """Something has changed, so the next search may do better than the last."""
        self._wait, self._seek_at = _FIRST_WAIT, min(self._seek_at, now + _FIRST_WAIT)

    def poll(self, starving: bool, now: float) -> Iterator[Command]:
        self._meetings.expire(now)
        self._trails = {nonce: trail for nonce, trail in self._trails.items() if trail.until > now}
        if now < self._seek_at or not self.here or not self.here.routes or not (card := self.here.card()):
            return
        lacking = self._places.wanted * (2 if starving else 1) - self._places.lasting(now)
        if self.here.has_punched and self._places.begin_swap(now):
            lacking = max(lacking, len(self._meetings.pending) + 1)
        if (count := min(lacking, MAX_MEETINGS) - len(self._meetings.pending)) > 0:
            self._seek_at, self._wait = now + self._wait, min(2 * self._wait, _LONGEST_WAIT)
        for _ in range(count):
            seek = Seek(self._random.getrandbits(62), card, self._random.randint(1, _MOST_SKIPPED), 0)
            yield self._pass_on(seek, card, self._random.choice(list(self.here.routes)), now)

    def sought(self, sender: str, seek: Seek, now: float) -> Iterator[Command]:
        if not self.here or seek.steps > MAX_SEEK_STEPS or not self._is_allowed(sender, now):
            return
        onward = [peer for peer in self.here.routes if peer not in (sender, seek.card.local.id)]
        is_last = not onward or seek.steps == MAX_SEEK_STEPS
        own, is_due = self.here.card(), is_last or not seek.skip
        has_room = is_due and self._places.has_room(len(self._meetings.pending), is_last)
        if own and has_room and (meet := self._meet(own, seek.card, now)):
            yield from (Send(sender, Found(seek.nonce, own)), meet)
        elif not is_last:
            # The answer to a search that has come round in a circle takes the short way back.
            source = trail.source if (trail := self._trails.get(seek.nonce)) else sender
            seek = replace(seek, skip=max(seek.skip - 1, 0))
            yield self._pass_on(seek, source, self._random.choice(onward), now)

    def found(self, sender: str, found: Found, now: float) -> Iterator[Command]:
        trail = self._trails.get(found.nonce)
        if not self.here or not trail or trail.target != sender:
            return
        del self._trails[found.nonce]
        if isinstance(trail.source, Card):
            yield from filter(None, [self._meet(trail.source, found.card, now)])
        elif trail.source in self.here.routes:
            yield Send(trail.source, found)

    def _meet(self, own: Card, other: Card, now: float) -> Meet | None:
        is_new = other.local.id != own.local.id and other.local.id not in self._places
        return self._meetings.arrange(self.here, own, other, now) if self.here and is_new else None

    def _pass_on(self, seek: Seek, source: str | Card, target: str, now: float) -> Send:
        self._trails[seek.nonce] = _Trail(source, target, now + MEETING_SECONDS)
        return Send(target, replace(seek, steps=seek.steps + 1))

    def _is_allowed(self, sender: str, now: float) -> bool:
        full_at = max(self._allowed_at.get(sender, now), now) + 1 / MAX_SEEK_RATE
        if full_at - now > MAX_SEEK_BURST / MAX_SEEK_RATE:
            return False
        self._allowed_at[sender] = full_at
        return True
