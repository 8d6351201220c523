"""Decides which waiting bundles each volunteer gets next.

The oldest bundle goes to whoever would finish it first, together with the next few rollouts of its prompt.
Done again and again, that fills volunteers in proportion to their speed. A prompt's rollouts are only parted
so as not to leave volunteers idle.

Most rollouts end long before their limit, so a volunteer gets any that it can begin. One whose context would
hold the whole of it comes first, if it has a free place.
"""

import math

from pulse_p2p.rollouts.trainer.scheduling import pools
from pulse_p2p.rollouts.trainer.scheduling.bundles import Bundle, Versions, Worker
from pulse_p2p.rollouts.trainer.scheduling.lanes import Lane
from pulse_p2p.rollouts.trainer.scheduling.state import State

_TOGETHER = 16  # rollouts of one prompt that may go to a volunteer beyond its free places
_MOST_MOVED = 256  # at a time, to another lane, since they are too long for a volunteer that has come
_NEWCOMERS_SHARE = 1 / 4  # of all open rollouts, as long as a volunteer past its probation has a free place
_RESERVED_SECONDS = 1.0  # a share is kept this long for volunteers that are about to get a new version


class Dealer:
    def __init__(self, state: State) -> None:
        self._state, self._lanes, self._pools = state, state.lanes, state.pools
        self._newest, self._newest_since = 0, 0.0

    def serves(self, version: int, now: float) -> None:
        if version > self._newest:
            self._newest, self._newest_since = version, now

    def preferred(self, bundle: Bundle, now: float) -> Worker | None:
        """The volunteer that a new bundle prefers, unless it is full and another could start at once."""
        worker = self._state.workers.get(bundle.prefers or "")
        if not worker or bundle.alone or now < worker.rests_until:
            return None
        suiting = self._pools.suiting(bundle.terms, self._state.versions())
        if not any(worker.id in pool.members for pool in suiting):
            return None
        best = pools.best(suiting, frozenset())
        # A turn's place is refilled from the queue as soon as it ends, so the next turn may wait there.
        most = worker.places * (1 if best and not best.is_full else 2)
        return worker if worker.load + len(bundle.rows) <= most else None

    def deal(self, lane: Lane, versions: Versions, now: float) -> None:
        moved = 0
        while lane.count and not lane.head.is_stale(versions) and moved < _MOST_MOVED:
            if (least := self._pools.least_context(head := lane.head)) > head.context:
                self._lanes.remove(head)
                head.context = least
                self._lanes.add(head)
                moved += 1
                continue
            suiting = self._pools.suiting(lane.terms, versions)
            suiting, most = self._sparing_newcomers(suiting, head)
            if not (rank := _best(suiting, head)):
                return
            worker = self._state.workers[rank.id]
            is_urgent = worker.keeps_version_for(lane.terms)
            if rank.is_full and self._lanes.rows <= self._pools.ahead and not is_urgent:
                return  # another may have a place first
            if (rows := self._portion(worker, lane, suiting, now)) <= 0:
                return
            self._state.start(
                worker, self._take(lane, min(rows, most) if worker.standing.record.is_new else rows), now
            )
            if self._state.work <= 0:
                return

    def _sparing_newcomers(self, suiting: list[pools.Pool], bundle: Bundle) -> tuple[list[pools.Pool], int]:
        """The pools to choose from, and the most rows that a newcomer may get."""
        proven = [pool for pool in suiting if not pool.is_new]
        if len(proven) == len(suiting) or not (rank := pools.best(proven, bundle.avoid)) or rank.is_full:
            return suiting, _TOGETHER
        share = math.ceil(_NEWCOMERS_SHARE * (self._state.running + self._lanes.rows))
        most = share - self._pools.with_newcomers
        return suiting if most > 0 else proven, most

    def _portion(self, worker: Worker, lane: Lane, suiting: list[pools.Pool], now: float) -> int:
        speed, coming = 1 / self._pools.pace_of(worker), 0.0
        if now < self._newest_since + _RESERVED_SECONDS and not lane.terms.begun_on:
            behind = (pool for kind, pool in self._pools if kind[:2] == (self._newest - 1, False))
            coming = sum(pool.speed for pool in behind if all(pool is not each for each in suiting))
        if coming and worker.load >= lane.rows * speed / coming:
            return 0
        idle = 0.0 if worker.load else sum(pool.idle_speed for pool in suiting)
        return min(math.ceil(lane.rows * speed / max(idle, speed) - 1e-6), _TOGETHER)

    def _take(self, lane: Lane, rows: int) -> list[Bundle]:
        """The oldest bundle whatever its size, and those of its prompt after it that fit."""
        chosen: list[Bundle] = []
        while lane.count:
            rows -= len((bundle := lane.head).rows)
            if chosen and (
                rows < 0 or bundle.alone or bundle.drafts or not _is_same_prompt(bundle, chosen[-1])
            ):
                break
            self._lanes.remove(bundle)
            chosen.append(bundle)
        return chosen


def _best(suiting: list[pools.Pool], bundle: Bundle) -> pools.Rank | None:
    choices = bundle.avoid | bundle.crowded, bundle.avoid
    avoid = next((each for each in choices if pools.has_other(suiting, each)), frozenset[str]())
    reach = bundle.reach
    roomy = pools.best([pool for pool in suiting if pool.context >= reach], avoid)
    return roomy if roomy and not roomy.is_full else pools.best(suiting, avoid)


def _is_same_prompt(bundle: Bundle, other: Bundle) -> bool:
    prompt = other.rows[-1].prompt
    return all(row.prompt is prompt or row.prompt == prompt for row in bundle.rows)
