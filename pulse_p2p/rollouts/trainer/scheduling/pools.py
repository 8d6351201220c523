"""The volunteers that serve a version, sorted so that the best one for more work is found at once."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from sortedcontainers import SortedList

from pulse_p2p.rollouts.trainer.scheduling.bundles import Bundle, Terms, Versions, Worker

_AHEAD_SHARE = 1 / 4  # of its places: what may wait at a volunteer, so that no round trip is lost
_FIRST_PACE = 0.05  # only until one has been measured


class Kind(NamedTuple):
    version: int
    draining: bool
    abilities: frozenset[str]
    context: int
    is_new: bool  # on probation

    def is_able(self, terms: Terms) -> bool:
        """Whatever its version."""
        return terms.abilities <= self.abilities and terms.context <= self.context

    def suits(self, terms: Terms, versions: Versions) -> bool:
        """One that drains takes nothing new that would hold its update up further."""
        is_welcome = not self.draining or bool(terms.begun_on) or (terms.spans and not terms.alone)
        return is_welcome and self.is_able(terms) and terms.accepts(self.version, versions)


class Rank(NamedTuple):
    is_full: bool  # what it takes now has to wait for a place
    seconds: float  # in proportion to how soon one more row would be done, and more after failures
    id: str


@dataclass
class Pool:
    context: int
    is_new: bool
    members: set[str] = field(default_factory=set)
    clogged: set[str] = field(default_factory=set)  # full of rows that were withdrawn, and may stay so
    ranks: SortedList = field(default_factory=SortedList)  # of those that take more
    places: int = 0
    free: int = 0
    speed: float = 0.0  # of those with a free place, in tokens a second for one row each
    idle_speed: float = 0.0  # the same, of those that have nothing to do


class Pools:
    def __init__(self) -> None:
        self.pace: float | None = None  # of the swarm's tokens lately, so fast volunteers count for more
        self.ahead = 0  # rows that could wait at volunteers in all
        self.with_newcomers = 0  # rows
        self._pools: dict[Kind, Pool] = {}
        self._contexts = SortedList()  # of each pool
        self._filed: dict[str, tuple[Kind, Rank | None, float, float, int, int, int]] = {}

    def __iter__(self) -> Iterator[tuple[Kind, Pool]]:
        return iter(self._pools.items())

    def __len__(self) -> int:
        return len(self._filed)

    def __contains__(self, peer: str) -> bool:
        return peer in self._filed

    def pace_of(self, worker: Worker) -> float:
        return worker.pace or self.pace or _FIRST_PACE

    def file(self, worker: Worker, now: float) -> None:
        """After anything about it has changed."""
        self._unfile(worker.id)
        if not (worker.version and worker.works and (places := worker.places)):
            return
        is_new = worker.standing.record.is_new
        kind = Kind(worker.version, worker.draining, worker.abilities, worker.context, is_new)
        pace, rank = self.pace_of(worker), None
        ahead = max(int(places * _AHEAD_SHARE), 1)
        if (has_room := worker.load < places + ahead) and now >= worker.rests_until:
            seconds = (worker.load + 1) * pace * (1 + worker.failures)
            rank = Rank(worker.load >= places, seconds, worker.id)
        speed = 1 / pace if rank and not rank.is_full else 0.0
        if kind not in self._pools:
            self._pools[kind] = Pool(kind.context, is_new)
            self._contexts.add(kind.context)
        pool, idle_speed = self._pools[kind], 0.0 if worker.load else speed
        self._filed[worker.id] = kind, rank, speed, idle_speed, ahead, worker.load, places
        pool.places, pool.free = pool.places + places, pool.free + max(places - worker.load, 0)
        self.with_newcomers += is_new * worker.load
        pool.idle_speed += idle_speed
        pool.members.add(worker.id)
        pool.speed, self.ahead = pool.speed + speed, self.ahead + ahead
        if rank:
            pool.ranks.add(rank)
        elif not (has_room or any(each.wanted for each in worker.assignments.values())):
            pool.clogged.add(worker.id)

    def suiting(self, terms: Terms, versions: Versions) -> list[Pool]:
        return [pool for kind, pool in self if kind.suits(terms, versions)]

    def least_context(self, bundle: Bundle) -> int:
        """Just enough to rule out those that it is too long for, so that all lengths share few lanes."""
        too_short = self._contexts.bisect_right(bundle.length)
        return max(bundle.context, self._contexts[too_short - 1] + 1 if too_short else 0)

    def _unfile(self, peer: str) -> None:
        if filed := self._filed.pop(peer, None):
            kind, rank, speed, idle_speed, ahead, load, places = filed
            self.with_newcomers -= kind.is_new * load
            pool = self._pools[kind]
            pool.members.remove(peer)
            pool.places, pool.free = pool.places - places, pool.free - max(places - load, 0)
            pool.clogged.discard(peer)
            pool.idle_speed = max(pool.idle_speed - idle_speed, 0.0)
            pool.speed, self.ahead = max(pool.speed - speed, 0.0), self.ahead - ahead
            if rank:
                pool.ranks.remove(rank)
            if not pool.members:
                del self._pools[kind]
                self._contexts.remove(kind.context)


def best(pools: list[Pool], avoid: frozenset[str]) -> Rank | None:
    heads = (next((rank for rank in pool.ranks if rank.id not in avoid), None) for pool in pools)
    return min(filter(None, heads), default=None)


def has_other(pools: list[Pool], avoid: frozenset[str]) -> bool:
    """Whether there is any volunteer but those that is worth waiting for, however busy."""
    return any(not pool.members <= avoid | pool.clogged for pool in pools)
