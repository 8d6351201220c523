"""Hands rollouts to volunteers, and sees that each is answered exactly once.

The unit is a *bundle*: rollouts that are answered together, such as the choices of one HTTP request. A bundle
either waits in a lane, or is with one volunteer as part of an *assignment*. The tokens that come back are
kept with the bundle. So when its volunteer leaves, fails or is late, it waits again and the next one goes on
from there. It starts again only if its tokens have turned stale, or no volunteer has a version to go on with.

The driver reports what happened through the methods below, then calls `poll` and carries out what it returns.
It also calls `poll` once `tick` has passed. No call looks at all bundles or all volunteers: `poll` stops when
it has done its share, and sets `tick` to 0.
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import islice

from pulse_p2p.limits import MAX_KNOWN_PEERS
from pulse_p2p.records import figures
from pulse_p2p.rollouts.protocol import Ended, FromVolunteer, HandedBack, PromptExperts, Ready, Results
from pulse_p2p.rollouts.trainer.scheduling import lateness, obstacles, reports, waits
from pulse_p2p.rollouts.trainer.scheduling.bundles import Bundle, Versions, Worker
from pulse_p2p.rollouts.trainer.scheduling.dealer import Dealer
from pulse_p2p.rollouts.trainer.scheduling.outputs import GaveUp, Output, Tell
from pulse_p2p.rollouts.trainer.scheduling.state import State
from pulse_p2p.rollouts.trainer.standing import Standing

_TICK = 0.1
_POLL_WORK = 96  # in rows that are dealt


class Scheduler:
    def __init__(self, versions: Callable[[], Versions]) -> None:
        self.state = state = State(versions)
        self.workers, self.tick, self._dealer = state.workers, 1.0, Dealer(state)
        self._round: deque[Worker] = deque()  # the one that was checked longest ago first

    def add(self, bundles: Iterable[Bundle], now: float) -> None:
        self._pass_time(now)
        for bundle in bundles:
            # One that is drawn again keeps its place.
            bundle.since, bundle.context = bundle.since or now, self.state.pools.least_context(bundle)
            for doubted in filter(None, map(self.workers.get, bundle.doubted)):
                doubted.doubt(now)
                self.state.pools.file(doubted, now)
            if bundle.refusal and 0 < sum(map(self.state.pools.__contains__, bundle.doubted)) == len(
                self.state.pools
            ):
                self.state.out.append(GaveUp(bundle, bundle.refusal))
            elif bundle.prefers and (worker := self._dealer.preferred(bundle, now)):
                self.state.start(worker, [bundle], now)
            else:
                self.state.lanes.add(bundle, first=bundle.since < now)

    def remove(self, bundles: Iterable[Bundle]) -> None:
        for bundle in bundles:
            if bundle.lane:
                self.state.lanes.remove(bundle)
            elif bundle.assignment:
                self.state.withdraw(bundle)
            bundle.throw_away(figures.WITHDRAWN, self.state.counts)

    def connected(self, standing: Standing, now: float) -> None:
        self.disconnected(peer := standing.id, now)
        known = self.workers.get(peer) or Worker(peer, standing)
        self.workers[peer] = worker = replace(
            known, standing=standing, connected=True, version=0, assignments={}
        )
        self._round.append(worker)
        if len(self.workers) > MAX_KNOWN_PEERS:
            forgotten = min(self.workers.values(), key=lambda w: (w.connected, bool(w.standing.banned))).id
            self.disconnected(forgotten, now)
            del self.workers[forgotten]

    def disconnected(self, peer: str, now: float) -> None:
        if (worker := self.workers.get(peer)) and worker.connected:
            if worker.assignments:  # so that one that always leaves cannot keep taking the work
                worker.fail(now)
            worker.connected = False
            self._release(worker, now)
            self.state.out = [
                out for out in self.state.out if not (isinstance(out, Tell) and out.peer == peer)
            ]

    def review(self, standing: Standing, now: float) -> None:
        """After it may have changed. Nothing more is used from a volunteer that is banned or has to wait."""
        (worker := self.workers[standing.id]).standing = standing
        if standing.works:
            self.state.pools.file(worker, now)
        else:
            self._release(worker, now)

    def received(self, peer: str, message: FromVolunteer, now: float) -> None:
        """Raises `PeerError` if the volunteer is to be banned for it."""
        state, worker = self.state, self.workers[peer]
        self._pass_time(now)
        match message:
            case Results():
                reports.results(state, worker, message, now)
            case PromptExperts():
                reports.prompt_experts(worker, message)
            case Ended():
                reports.ended(state, worker, message, now)
            case HandedBack():
                reports.handed_back(state, worker, message, now)
            case Ready():
                reports.ready(state, worker, message)
                self._dealer.serves(min(message.version, state.versions().head), now)
        state.pools.file(worker, now)

    def poll(self, now: float) -> list[Output]:
        state = self.state
        self._pass_time(now)
        state.work, versions = _POLL_WORK, state.versions()
        is_behind = self._sweep(versions, now)
        for lane in state.lanes:
            obstacles.unblock(state, lane, versions)
            obstacles.refuse_too_long(state, lane, versions, now)
            self._dealer.deal(lane, versions, now)
            if lane.count:
                lane.clock(now)  # up to here, under the causes that it had
                lane.causes = waits.causes(state, lane.terms, versions)
            if state.work <= 0:
                break
        self.tick = 0 if is_behind or state.work <= 0 else _TICK if state.lanes.rows or state.running else 1
        out, state.out = state.out, []
        return out

    def take_counts(self) -> figures.Counts:
        counts, self.state.counts = self.state.counts, figures.counts()
        return counts

    def obstacles(self) -> set[str]:
        """Of the bundles that have waited longest."""
        return {found for lane in islice(self.state.lanes, 8) if (found := self.obstacle(lane.head))}

    def obstacle(self, bundle: Bundle) -> str | None:
        """Why no volunteer can take a bundle, if none can."""
        return obstacles.describe(self.state, bundle)

    def _pass_time(self, now: float) -> None:
        state, lanes = self.state, self.state.lanes
        seconds, lanes.now = now - lanes.now, now
        if seconds and (lanes.rows or state.running):
            state.counts[figures.NOBODY, figures.ASKED] += seconds
            state.counts[figures.NOBODY, figures.QUEUED] += seconds * lanes.rows

    def _sweep(self, versions: Versions, now: float) -> bool:
        """Looks at each volunteer in turn, about as often as it reports. Returns whether it was cut short."""
        state = self.state
        due, most = now - state.report_seconds / 2, state.work / 2
        while self._round and self._round[0].checked_at <= due and state.work > most:
            if (worker := self._round.popleft()).connected:
                worker.checked_at = now
                self._round.append(worker)
                lateness.check(state, worker, versions, now)
                state.pools.file(worker, now)
            state.work -= 1 + len(worker.assignments) / 4
        return state.work <= most

    def _release(self, worker: Worker, now: float) -> None:
        self._pass_time(now)
        state, held = self.state, worker.latest_first()
        worker.forgotten = state.tasks
        for assignment in list(worker.assignments.values()):
            state.forget(assignment)
        for assignment, bundle in held:
            if worker.standing.works:
                state.drop(assignment, bundle)
            else:
                state.requeue(bundle, again=bool(worker.standing.banned) and not bundle.streamed)
        state.pools.file(worker, now)
