"""Where each bundle is, and the moves that take it from a lane to a volunteer and back."""

from collections.abc import Callable

from pulse_p2p.limits import MAX_REPORT_SECONDS, MAX_TASK_TOKENS
from pulse_p2p.records import figures
from pulse_p2p.records.work import COUNTS_DRAWN
from pulse_p2p.rollouts.protocol import Task, Timing, Withdraw
from pulse_p2p.rollouts.trainer.scheduling.bundles import Assignment, Bundle, Slot, Versions, Worker
from pulse_p2p.rollouts.trainer.scheduling.lanes import Lanes
from pulse_p2p.rollouts.trainer.scheduling.outputs import GaveUp, Output, Tell, Withheld
from pulse_p2p.rollouts.trainer.scheduling.pools import Pools

_TOKENS_A_ROW = 2048  # of a prompt, that take as long to deal as one more row
_PARTS_A_SECOND = 2000  # that volunteers send in all, unless each is already down to the longest interval
_PROGRESS_TOKENS = 32  # fewer between two drops, and the bundle would take too long to end that way


class State:
    def __init__(self, versions: Callable[[], Versions]) -> None:
        self.versions = versions
        self.workers: dict[str, Worker] = {}
        self.lanes, self.pools = Lanes(), Pools()
        self.out: list[Output] = []
        self.counts = figures.counts()  # until the driver takes them
        self.tasks = self.running = 0  # that have been sent; places that are taken
        self.work = 0.0  # that this poll may still do, in rows that are dealt

    @property
    def report_seconds(self) -> float:
        return min(max(self.running / _PARTS_A_SECOND, 0.5), MAX_REPORT_SECONDS)

    def start(self, worker: Worker, bundles: list[Bundle], now: float) -> None:
        """A row that has tokens goes out as a longer prompt."""
        first, rows, slots, wanted = bundles[0], [], [], {}
        for bundle in bundles:
            counts = bundle.drafts and any(row.sampling.counts_tokens for row in bundle.rows)
            if counts and COUNTS_DRAWN not in worker.abilities and not bundle.streamed:
                bundle.start_again(figures.MOVED, self.counts)
            if worker.id in bundle.avoid:  # so is every other, and a new round gives each its turn again
                bundle.avoid = frozenset()
            for place in (places := bundle.unfinished):
                tokens = bundle.drafts[place].part().tokens if bundle.drafts else ()
                rows.append(bundle.rows[place].after(tokens))
                slots.append(Slot(bundle, place, len(tokens), len(tokens), now))
            wanted[bundle] = range(len(slots) - len(places), len(slots))
        self.tasks += 1
        flags = {"alone": first.alone, "spans": first.spans and not first.alone}
        flags |= {
            "streamed": any(b.streamed for b in bundles),
            "pinned": bool(first.latest) and not first.spans,
        }
        task = Task.of(self.tasks, worker.version, rows, self.report_seconds, **flags)
        # Nothing runs beside a fixed batch, so it takes every place.
        load, read = max(len(rows), task.alone * worker.places), sum(map(len, task.prompts))
        assignment = Assignment(worker, task.id, worker.version, task.spans, slots, wanted, read, now, now)
        assignment.noise, assignment.context = worker.noise, worker.context
        assignment.was_queued = bool(worker.load) and worker.load + load > worker.places
        for bundle in bundles:
            bundle.assignment = assignment
        worker.moved_at = worker.moved_at if worker.assignments else now
        worker.assignments[assignment.id] = assignment
        self._carry(assignment, load)
        self.work -= 2 + len(rows) * (1 + read / _TOKENS_A_ROW)
        self.pools.file(worker, now)
        self.out.append(Tell(worker.id, task))

    def end_row(self, assignment: Assignment, slot: Slot) -> None:
        slot.last = True
        if not slot.bundle.alone:
            self._carry(assignment, -1)

    def forget(self, assignment: Assignment) -> None:
        del assignment.worker.assignments[assignment.id]
        self._carry(assignment, -assignment.load)

    def withdraw(self, bundle: Bundle, loss: str = figures.WITHDRAWN, timing: Timing | None = None) -> None:
        """`timing` is of its last row, if that has ended."""
        assignment, bundle.assignment = bundle.assignment, None
        assert assignment is not None
        slots, left = assignment.slots_of(bundle), self.lanes.now - assignment.sent_at
        for slot in slots:
            slot.loss = loss
        # The volunteer's word only divides a time that was measured here.
        for cause, said in (
            ((figures.GENERATING, timing.ran), (figures.PLACE, timing.waited)) if timing else ()
        ):
            bundle.seconds[cause] += (seconds := min(said / 1000, left))
            left -= seconds
        has_run = any(slot.version for slot in slots)
        bundle.seconds[figures.RETURN if timing else figures.GENERATING if has_run else figures.PLACE] += left
        rows = tuple(n for n in assignment.wanted.pop(bundle) if not assignment.slots[n].last)
        if rows and assignment.id in assignment.worker.assignments:
            self.out.append(Tell(assignment.worker.id, Withdraw(assignment.id, rows)))

    def requeue(self, bundle: Bundle, *, again: bool = False, loss: str | None = None) -> None:
        self.withdraw(bundle, loss := loss or self.loss_of(bundle))
        is_too_long = bundle.task_tokens > MAX_TASK_TOKENS
        if is_too_long and bundle.streamed:
            self.out.append(GaveUp(bundle, "Its volunteer was lost, and it is too long to move to another."))
            return
        if again or bundle.alone or is_too_long:
            bundle.start_again(loss, self.counts)
        bundle.context = self.pools.least_context(bundle)
        self.lanes.add(bundle, first=True)

    def drop(self, assignment: Assignment, bundle: Bundle) -> None:
        """Its volunteer has let go of it: by handing it back, pausing, leaving or moving to another version.

        Honest volunteers do all of these, so once is free. After twice, it gets the bundle only if no other
        could go on with it. After that, unless it makes headway, others come first even if they have to start
        again. So it can starve no bundle.
        """
        peer, slots = assignment.worker.id, assignment.slots_of(bundle)
        kept = 0 if bundle.alone else sum(slot.count - slot.start for slot in slots)
        bundle.drops[peer] = drops = bundle.drops.get(peer, 0) + 1
        if drops > 1:
            bundle.crowded |= {peer}
        if drops > 2 and kept < _PROGRESS_TOKENS:
            bundle.avoid |= {peer}
            bundle.withheld_by |= set() if kept else {peer}
        self.requeue(bundle)

    def loss_of(self, bundle: Bundle) -> str:
        """Why it would lose its tokens, if it started again now."""
        if bundle.assignment and bundle.assignment.worker.standing.banned:
            return figures.BANNED
        return figures.STALE if bundle.is_stale(self.versions()) else figures.MOVED

    def blame(self, worker: Worker, bundle: Bundle) -> None:
        worker.standing.withhold()
        self.out.append(Withheld(worker.id, len(bundle.rows)))

    def _carry(self, assignment: Assignment, rows: int) -> None:
        assignment.load += rows
        assignment.worker.load += rows
        self.running += rows
