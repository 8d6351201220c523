"""Hands rollouts to volunteers, and sees that each is answered exactly once.

The unit is a *bundle*: rollouts that are answered together, such as the choices of one HTTP request. A bundle
either waits in a lane, or is with one volunteer as part of an *assignment*. The tokens that come back are
kept with the bundle. So when its volunteer leaves, fails or is late, it waits again and the next one goes on
from there. It starts again only if its tokens have turned stale, or no volunteer has a version to go on with.

A volunteer may *hand back* a row that it has no room for, at no cost. That is no way to be rid of a rollout:
its tokens and its seed stay. Only if those tokens are lost because of it does the row count as withheld.

The driver reports what happened through the methods below, then calls `poll` and carries out what it returns.
It also calls `poll` once `tick` has passed. No call looks at all bundles or all volunteers: `poll` stops when
it has done its share, and sets `tick` to 0.
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import islice

from pulse_p2p.errors import Malformed, PeerError
from pulse_p2p.limits import MAX_CONTEXT, MAX_KNOWN_PEERS, MAX_REPORT_SECONDS, MAX_ROWS
from pulse_p2p.records.work import COUNTS_DRAWN, NOISE_NAMES, SETTINGS
from pulse_p2p.rollouts.protocol import Ended, HandedBack, Ready, Result, Results, Withdraw
from pulse_p2p.rollouts.trainer.scheduling import assignments, pools
from pulse_p2p.rollouts.trainer.scheduling.bundles import Assignment, Bundle, Terms, Versions, Worker
from pulse_p2p.rollouts.trainer.scheduling.dealer import QUIET_SECONDS, Dealer
from pulse_p2p.rollouts.trainer.scheduling.lanes import Lane, Lanes
from pulse_p2p.rollouts.trainer.scheduling.lateness import is_late, is_passed_over
from pulse_p2p.rollouts.trainer.scheduling.outputs import (
    Answer,
    GaveUp,
    More,
    Output,
    SetAside,
    Tell,
    Withheld,
)
from pulse_p2p.text import plain

_MOST_FAILURES = 3  # of one bundle, once every volunteer has failed it
_FIRST_REST, _LONGEST_REST = 0.25, 30.0
_TICK = 0.1
_LOADING_SECONDS = 300.0  # that a long rollout waits for a volunteer that may have room once it has loaded
_REMEMBERED_BUNDLES = 50  # over which a volunteer's withholding is averaged
_ABILITIES = frozenset({*SETTINGS, *NOISE_NAMES, COUNTS_DRAWN})
_POLL_WORK, _TOKENS_A_ROW = 96, 256  # in rows that are dealt; so many tokens of a prompt cost as much as one
_PARTS_A_SECOND = 2000  # that volunteers send in all, unless each is already down to the longest interval


class Scheduler:
    def __init__(self, versions: Callable[[], Versions]) -> None:
        self.workers: dict[str, Worker] = {}
        self.tick = 1.0
        self._versions = versions
        self._lanes, self._pools = Lanes(), pools.Pools()
        self._dealer = Dealer(self.workers, self._lanes, self._pools)
        self._round: deque[Worker] = deque()  # the one that was checked longest ago first
        self._out: list[Output] = []
        self._tasks = self._running = 0
        self._work = 0.0  # that this poll may still do

    def add(self, bundles: Iterable[Bundle], now: float) -> None:
        self._dealer.added_at = now
        for bundle in bundles:
            bundle.since, bundle.context = now, self._pools.least_context(bundle)
            if bundle.prefers and (worker := self._dealer.preferred(bundle, self._versions(), now)):
                self._start(worker, [bundle], now)
            else:
                self._lanes.add(bundle)

    def remove(self, bundles: Iterable[Bundle]) -> None:
        for bundle in bundles:
            if bundle.lane:
                self._lanes.remove(bundle)
            elif bundle.assignment:
                self._withdraw(bundle)

    def connected(self, peer: str, name: str, now: float) -> None:
        self.disconnected(peer, now)
        known = self.workers.get(peer) or Worker(peer, name)
        self.workers[peer] = worker = replace(known, name=name, connected=True, version=0, assignments={})
        self._round.append(worker)
        if len(self.workers) > MAX_KNOWN_PEERS:
            forgotten = min(self.workers.values(), key=lambda w: (w.connected, bool(w.set_aside))).id
            self.disconnected(forgotten, now)
            del self.workers[forgotten]

    def disconnected(self, peer: str, now: float) -> None:
        if (worker := self.workers.get(peer)) and worker.connected:
            if worker.assignments:  # so that one that always leaves cannot keep taking the work
                self._rest(worker, now)
            worker.connected = False
            self._release(worker, now)
            self._out = [each for each in self._out if not (isinstance(each, Tell) and each.peer == peer)]

    def set_aside(self, peer: str, reason: str, now: float) -> None:
        """It gets no more work, and nothing more that it sends is used."""
        if (worker := self.workers.get(peer)) and not worker.set_aside:
            worker.set_aside = reason
            self._release(worker, now)
            self._out.append(SetAside(peer, worker.name, reason))

    def admit(self, peer: str, waits: str | None, now: float) -> None:
        """It is not set aside, or no longer. With `waits`, it gets no work all the same."""
        if (worker := self.workers.get(peer)) and (worker.set_aside or worker.waits != waits):
            worker.set_aside, worker.waits = None, waits
            self._release(worker, now) if waits else self._pools.file(worker, now)

    def received(self, peer: str, message: Ready | Result | Results | Ended | HandedBack, now: float) -> None:
        worker = self.workers[peer]
        try:
            if isinstance(message, Ready):
                self._ready(worker, message, now)
            elif isinstance(message, Ended):
                if message.task > worker.forgotten:
                    self._ended(_assignment(worker, message.task), message, now)
            elif isinstance(message, HandedBack):
                if message.task > worker.forgotten:
                    self._handed_back(_assignment(worker, message.task), message.rows, now)
            else:
                results = message.results if isinstance(message, Results) else (message,)
                if results := tuple(result for result in results if result.task > worker.forgotten):
                    self._results(worker, results, now)
        except PeerError as error:
            self.set_aside(peer, str(error), now)
        self._pools.file(worker, now)

    def poll(self, now: float) -> list[Output]:
        self._work, self._dealer.is_gathering = _POLL_WORK, False
        versions = self._versions()
        is_behind = self._sweep(versions, now)
        for lane in self._lanes:
            self._unblock(lane, versions)
            self._refuse_too_long(lane, versions, now)
            for worker, bundles in self._dealer.deal(lane, versions, now):
                self._start(worker, bundles, now)
                if self._work <= 0:
                    break
            if self._work <= 0:
                break
        is_busy = self._lanes.rows or self._running
        tick = QUIET_SECONDS if self._dealer.is_gathering else _TICK if is_busy else 1
        self.tick = 0 if is_behind or self._work <= 0 else tick
        out, self._out = self._out, []
        return out

    def obstacles(self) -> set[str]:
        """Of the bundles that have waited longest."""
        return {found for lane in islice(self._lanes, 8) if (found := self.obstacle(lane.head))}

    def obstacle(self, bundle: Bundle) -> str | None:
        """Why no volunteer can take a bundle, if none can."""
        versions, terms = self._versions(), bundle.terms
        needed = terms.begun_on or terms.needs(versions)
        if needed > versions.head:
            return f"version {needed} has not been published"
        able = [kind for kind, _ in self._pools if kind.is_able(terms)]
        if bundle.assignment or any(terms.accepts(kind.version, versions) for kind in able):
            return None
        if not able and (longest := self._longest_context(terms)):
            return f"no volunteer has room for a context of more than {longest:,} tokens"
        if len(self._pools) and not able:
            lacking = min((terms.abilities - kind.abilities for kind, _ in self._pools), key=len)
            return f"no volunteer can follow {' and '.join(sorted(lacking))}, with its engine and release"
        if trusted := sum(w.connected and not (w.set_aside or w.waits) for w in self.workers.values()):
            held = max((kind.version for kind, _ in self._pools), default=0)
            state = f"the newest that one serves is {held}" if held else "none has loaded the model yet"
            why = "; rollouts that are running can hold up an update" if self._running else ""
            return f"no volunteer has version {needed} ({trusted} connected, and {state}{why})"
        if waiting := [worker for worker in self.workers.values() if worker.connected and worker.waits]:
            return f"{plain(waiting[0].name)} gets no work, since {waiting[0].waits}"
        if aside := [worker for worker in self.workers.values() if worker.set_aside]:
            return f"the only volunteers have been set aside ({plain(aside[-1].name)}: {aside[-1].set_aside})"
        return "no volunteer is connected; each runs `pulse serve INVITE`"

    @property
    def _report_seconds(self) -> float:
        return min(max(self._running / _PARTS_A_SECOND, 0.5), MAX_REPORT_SECONDS)

    def _sweep(self, versions: Versions, now: float) -> bool:
        """Looks at each volunteer in turn, about as often as it reports. Returns whether it was cut short."""
        due, most = now - self._report_seconds / 2, self._work / 2
        while self._round and self._round[0].checked_at <= due and self._work > most:
            if (worker := self._round.popleft()).connected:
                worker.checked_at = now
                self._round.append(worker)
                self._check(worker, versions, now)
                self._pools.file(worker, now)
            self._work -= 1 + len(worker.assignments) / 4
        return self._work <= most

    def _check(self, worker: Worker, versions: Versions, now: float) -> None:
        helpers: dict[Terms, tuple[Worker | None, bool]] = {}
        moved, are_all_busy = 0, self._lanes.rows >= MAX_ROWS
        for assignment in worker.assignments.values():
            is_on_time = are_all_busy and not is_late(
                assignment, self._pools.pace, 0, self._report_seconds, now, is_idle=False
            )
            for bundle in list(assignment.wanted):
                if bundle.is_stale(versions):
                    self._requeue(bundle, again=True)
                    continue
                if assignment.has_handed_back and self._take_back(assignment, bundle, versions):
                    continue
                is_withheld = is_passed_over(assignment, bundle, self._report_seconds)
                if is_on_time and not is_withheld:  # which spares the search for another volunteer
                    continue
                bundle.context = self._pools.least_context(bundle)
                if (terms := bundle.terms) not in helpers:
                    helpers[terms] = self._helper(bundle, bundle.avoid | {worker.id}, versions)
                if terms.avoid and not helpers[terms][0]:  # one that was slow is better than one that hangs
                    helpers[terms] = self._helper(bundle, frozenset([worker.id]), versions)
                helper, again = helpers[terms]
                is_idle = bool(helper and pools.room(helper, ahead=False) > self._lanes.rows)
                pace = helper.pace if helper and helper.pace and is_idle else self._pools.pace
                if helper and (
                    is_withheld
                    or is_late(assignment, pace, bundle.moves, self._report_seconds, now, is_idle=is_idle)
                ):
                    bundle.withheld_by |= {worker.id} if is_withheld else set()
                    bundle.moves, bundle.avoid = bundle.moves + 1, (bundle.avoid - {helper.id}) | {worker.id}
                    self._requeue(bundle, again=again)
                    moved += 1
        if moved and now - worker.moved_at > 2 * self._report_seconds + 1:
            self._rest(worker, now)

    def _helper(
        self, bundle: Bundle, avoid: frozenset[str], versions: Versions
    ) -> tuple[Worker | None, bool]:
        """Another volunteer that could take it over, and whether it would have to start again."""
        terms = bundle.terms
        for again in (False,) if bundle.streamed or not terms.begun_on else (False, True):
            suiting = self._pools.suiting(terms._replace(begun_on=0) if again else terms, versions)
            if rank := pools.best(suiting, avoid):
                return self.workers[rank.id], again
            if other := next((peer for pool in suiting for peer in pool.members if peer not in avoid), None):
                return self.workers[other], again
        return None, False

    def _unblock(self, lane: Lane, versions: Versions) -> None:
        """Sees to bundles whose tokens nobody will go on from."""
        terms, is_stuck = lane.terms, False
        if terms.begun_on and not pools.has_other(
            suiting := self._pools.suiting(terms, versions), terms.avoid
        ):
            held = [kind.version for kind, _ in self._pools if kind.is_able(terms)]
            if lane.head.streamed:
                is_stuck = not suiting and min(held, default=0) > terms.begun_on
            else:
                fresh = self._pools.suiting(terms._replace(begun_on=0), versions)
                is_stuck = pools.has_other(fresh, terms.avoid if suiting else frozenset())
                is_stuck = is_stuck and (bool(suiting) or max(held) > terms.begun_on)
        is_streamed = lane.head.streamed
        while lane.count and self._work > 0:
            if not ((is_stuck and lane.head.streamed == is_streamed) or lane.head.is_stale(versions)):
                return
            self._lanes.remove(bundle := lane.head)
            self._work -= 0.25
            self._blame_for_loss(bundle, versions)
            if bundle.streamed:
                reason = f"Its volunteer was lost, and no other still serves version {terms.begun_on}."
                self._out.append(GaveUp(bundle, reason))
            else:
                bundle.start_again()
                self._lanes.add(bundle, first=True)

    def _longest_context(self, terms: Terms) -> int:
        return max((kind.context for kind, _ in self._pools if terms.abilities <= kind.abilities), default=0)

    def _refuse_too_long(self, lane: Lane, versions: Versions, now: float) -> None:
        needed = lane.terms.context
        if not (lane.count and needed and 0 < (longest := self._longest_context(lane.terms)) < needed):
            lane.too_long_since = None
            return
        lane.too_long_since = lane.too_long_since or now

        def may_have_room(worker: Worker) -> bool:
            """Once it has loaded. A context that it had with another model says nothing."""
            if not worker.connected or worker.set_aside or worker.waits:
                return False
            is_outdated = versions.model(worker.served) != versions.model(versions.head)
            return is_outdated or (not worker.version and worker.context >= needed)

        if now < lane.too_long_since + _LOADING_SECONDS and any(map(may_have_room, self.workers.values())):
            return
        while lane.count and self._work > 0:
            self._lanes.remove(bundle := lane.head)
            self._work -= 0.25
            reason = (
                f"No volunteer has room for a context of more than {longest:,} tokens, and a rollout needs"
                " more, with its prompt. Shorten the prompt, lower max_tokens, or add a volunteer with a"
                " larger card."
            )
            self._out.append(GaveUp(bundle, reason, refused=True))

    def _start(self, worker: Worker, bundles: list[Bundle], now: float) -> None:
        self._tasks += 1
        assignment, task = assignments.assign(self._tasks, worker, bundles, self._report_seconds, now)
        worker.moved_at = worker.moved_at if worker.assignments else now
        worker.assignments[assignment.id] = assignment
        worker.fixed += assignment.is_fixed
        self._carry(worker, len(assignment.slots))
        self._work -= 2 + len(assignment.slots) * (1 + assignment.prompt_tokens / _TOKENS_A_ROW / 8)
        self._pools.file(worker, now)
        self._out.append(Tell(worker.id, task))

    def _ready(self, worker: Worker, ready: Ready, now: float) -> None:
        worker.version, worker.batch_size = ready.version, min(ready.batch_size, MAX_ROWS)
        worker.continuous, worker.draining = ready.continuous, ready.draining
        worker.abilities = _ABILITIES.intersection(ready.abilities)
        worker.context = min(max(ready.context, 1), MAX_CONTEXT)
        worker.served = ready.version or worker.served
        self._dealer.serves(min(ready.version, self._versions().head), now)
        if not ready.version:  # it loads all weights again, which others need not wait for
            for bundle in [bundle for each in worker.assignments.values() for bundle in each.wanted]:
                self._requeue(bundle)

    def _results(self, worker: Worker, results: Iterable[Result], now: float) -> None:
        versions, tokens, steps, seconds = self._versions(), 0, 0, 0.0
        for result in results:
            assignment = _assignment(worker, result.task)
            assignments.check(assignment, result, versions)
            counts = [part.count for part in result.parts]
            if assignment.steps or not assignment.was_queued:
                steps, seconds = steps + max(counts), seconds + now - assignment.moved_at
            tokens, assignment.steps = tokens + sum(counts), assignment.steps + max(counts)
            assignment.version, assignment.moved_at = assignment.version or result.version, now
            worker.begun = max(worker.begun, assignment.id)
            self._result(assignment, result, versions)
        worker.drew(tokens, steps, seconds, now)
        if pace := worker.pace:  # weighed by tokens, of which a slow volunteer has few
            before = self._pools.pace or pace
            self._pools.pace = before + min(tokens / 1000, 0.1) * (pace - before)

    def _result(self, assignment: Assignment, result: Result, versions: Versions) -> None:
        worker, version = assignment.worker, result.version
        for part in result.parts:
            slot = assignment.slots[part.row]
            if (bundle := slot.bundle).assignment is assignment:
                # The rows of one bundle may reach an update in different messages.
                is_behind = assignment.spans and slot.version and version < bundle.latest
                if version == bundle.latest or is_behind or bundle.terms.accepts(version, versions):
                    assignments.record(assignment, slot, part, version)
                    if bundle.streamed:
                        self._out.append(More(bundle, slot.place, worker.id, version, part))
                else:
                    self._requeue(bundle)
            slot.count, slot.version, slot.last = slot.count + part.count, version, part.last
            slot.moved_at = assignment.moved_at
            if part.last:
                self._carry(worker, -1)
            if part.last and bundle.assignment is assignment and not bundle.unfinished:
                if bundle.is_stale(versions):
                    self._requeue(bundle, again=True)
                else:
                    worker.rollouts += len(bundle.rows)
                    self._withdraw(bundle)
                    self._out.append(Answer(bundle, worker.id))
                    self._blame(bundle, worker)
            elif part.last and bundle.assignment is assignment and assignment.has_handed_back:
                self._take_back(assignment, bundle, versions)

    def _handed_back(self, assignment: Assignment, rows: tuple[int, ...], now: float) -> None:
        worker, slots = assignment.worker, assignment.slots
        bundles: dict[Bundle, None] = {}
        if len(set(rows)) < len(rows) or any(row >= len(slots) or slots[row].last for row in rows):
            raise Malformed("it handed back a rollout that it did not have")
        for slot in (slots[row] for row in rows):
            slot.last = slot.is_handed_back = assignment.has_handed_back = True
            self._carry(worker, -1)
            if (bundle := slot.bundle).assignment is not assignment:
                continue
            bundles[bundle] = None
            if len(bundle.rows[slot.place].prompt) + slot.count >= assignment.context:
                bundle.context = max(bundle.context, assignment.context + 1)
            elif not worker.draining:  # others with room come first, and its new `Ready` has time to arrive
                worker.rests_until = max(worker.rests_until, now + _FIRST_REST)
        for bundle in reversed(bundles):
            self._take_back(assignment, bundle, self._versions())

    def _take_back(self, assignment: Assignment, bundle: Bundle, versions: Versions) -> bool:
        """If rows of it were handed back. It moves as one, so its other rows run on until that is of use."""
        slots = [assignment.slots[n] for n in assignment.wanted[bundle]]
        if not any(slot.is_handed_back for slot in slots):
            return False
        if not (assignment.is_fixed or all(slot.last for slot in slots)):
            bundle.context = self._pools.least_context(bundle)
            rank = pools.best(
                self._pools.suiting(bundle.terms, versions), bundle.avoid | {assignment.worker.id}
            )
            if not rank or pools.room(self.workers[rank.id], ahead=False) < len(bundle.unfinished):
                return False
        if bundle.context <= assignment.context:  # or it has done all that it had promised
            self._note_handing_back(assignment, bundle)
        self._requeue(bundle)
        return True

    def _note_handing_back(self, assignment: Assignment, bundle: Bundle) -> None:
        peer = assignment.worker.id
        bundle.crowded |= bundle.handed_back_by & {peer}
        bundle.handed_back_by |= {peer}
        if assignment.is_fixed:  # which starts again
            bundle.withheld_by |= {peer}
        elif bundle.drafts:
            bundle.owed_by = peer

    def _blame_for_loss(self, bundle: Bundle, versions: Versions) -> None:
        """Whoever handed its tokens back will not go on from them now, or kept on until they were stale."""
        if (worker := self.workers.get(bundle.owed_by or "")) and worker.connected and worker.version:
            has_let_go = not (bundle.spans or worker.id in bundle.avoid)
            if worker.id in bundle.crowded if bundle.is_stale(versions) else has_let_go:
                self._withheld(worker, bundle)

    def _blame(self, bundle: Bundle, finisher: Worker) -> None:
        """Only now is it plain that the work could be done."""
        finisher.withholding -= finisher.withholding / _REMEMBERED_BUNDLES
        for worker in filter(None, map(self.workers.get, bundle.withheld_by - {finisher.id})):
            self._withheld(worker, bundle)

    def _withheld(self, worker: Worker, bundle: Bundle) -> None:
        worker.withholding += (1 - worker.withholding) / _REMEMBERED_BUNDLES
        self._out.append(Withheld(worker.id, len(bundle.rows)))

    def _ended(self, assignment: Assignment, ended: Ended, now: float) -> None:
        worker, unfinished = assignment.worker, list(assignment.wanted)
        self._forget(assignment)
        if ended.refused or ended.returned:
            worker.rests_until = max(worker.rests_until, now + _FIRST_REST)
        elif ended.error or unfinished:
            worker.limit = max(len(assignment.slots) // 2, 1) if assignment.is_fixed else worker.limit
            self._rest(worker, now)
        elif all(slot.last for slot in assignment.slots) and not assignment.has_handed_back:
            worker.failures, worker.limit = 0, worker.limit + 1
        for bundle in reversed(unfinished):
            if not ended.returned:
                bundle.failed_on, bundle.avoid = (*bundle.failed_on, worker.id), bundle.avoid | {worker.id}
            # An engine refuses a setting before it has drawn anything, and work is handed back unstarted.
            if not ended.returned and (assignment.steps or not ended.refused):
                bundle.withheld_by |= {worker.id}
            elif ended.returned and assignment.steps:
                self._note_handing_back(assignment, bundle)
            by_all = sum(peer in self._pools for peer in set(bundle.failed_on)) == len(self._pools)
            if by_all and not ended.returned and (ended.refused or len(bundle.failed_on) >= _MOST_FAILURES):
                said = f"{plain(worker.name)} said: {plain(ended.error) or 'nothing'}"
                self._withdraw(bundle)
                self._out.append(
                    GaveUp(bundle, f"Every volunteer failed on this request. {said}", ended.refused)
                )
            else:
                self._requeue(bundle)

    def _rest(self, worker: Worker, now: float) -> None:
        """One fault may fail all its tasks at once, and counts once."""
        if now >= worker.rests_until:
            worker.rests_until = now + min(_FIRST_REST * 2 ** min(worker.failures, 10), _LONGEST_REST)
            worker.failures += 1

    def _release(self, worker: Worker, now: float) -> None:
        worker.forgotten = self._tasks
        for assignment in reversed(list(worker.assignments.values())):
            self._forget(assignment)
            for bundle in reversed(list(assignment.wanted)):
                self._requeue(bundle, again=bool(worker.set_aside) and not bundle.streamed)
        self._pools.file(worker, now)

    def _forget(self, assignment: Assignment) -> None:
        worker = assignment.worker
        del worker.assignments[assignment.id]
        worker.fixed -= assignment.is_fixed
        self._carry(worker, -sum(not slot.last for slot in assignment.slots))

    def _carry(self, worker: Worker, rows: int) -> None:
        worker.load, self._running = worker.load + rows, self._running + rows

    def _requeue(self, bundle: Bundle, *, again: bool = False) -> None:
        self._withdraw(bundle)
        if again or bundle.alone:
            bundle.start_again()
        bundle.context = self._pools.least_context(bundle)
        self._lanes.add(bundle, first=True)

    def _withdraw(self, bundle: Bundle) -> None:
        assignment, bundle.assignment = bundle.assignment, None
        assert assignment is not None
        rows = tuple(n for n in assignment.wanted.pop(bundle) if not assignment.slots[n].last)
        if rows and assignment.id in assignment.worker.assignments:
            self._out.append(Tell(assignment.worker.id, Withdraw(assignment.id, rows)))


def _assignment(worker: Worker, task: int) -> Assignment:
    if task not in worker.assignments:
        raise Malformed("it answered a task that it was not given")
    return worker.assignments[task]
