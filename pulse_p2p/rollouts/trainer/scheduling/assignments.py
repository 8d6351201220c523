"""Turns bundles into a task for a volunteer, and checks what comes back against it."""

from pulse_p2p.errors import Malformed
from pulse_p2p.records.work import COUNTS_DRAWN, Sampling
from pulse_p2p.rollouts.protocol import OpenTask, PackedPart, Result, Task
from pulse_p2p.rollouts.trainer.scheduling.bundles import Assignment, Bundle, Slot, Versions, Worker
from pulse_p2p.rollouts.trainer.scheduling.drafts import Draft


def assign(
    number: int, worker: Worker, bundles: list[Bundle], report_seconds: float, now: float
) -> tuple[Assignment, Task | OpenTask]:
    """A row that has tokens goes out as a longer prompt."""
    first, rows, slots, wanted = bundles[0], [], [], {}
    is_fixed = first.alone or not worker.continuous
    for bundle in bundles:
        if not bundle.streamed and not all(_goes_on(worker, row.sampling) for row in bundle.rows):
            bundle.start_again()
        for place in (places := bundle.unfinished):
            tokens = bundle.drafts[place].tokens() if bundle.drafts else ()
            row = bundle.rows[place].after(tokens)
            rows.append(row.anew() if is_fixed else row)
            slots.append(Slot(bundle, place, len(tokens), now))
        wanted[bundle] = range(len(slots) - len(places), len(slots))
    task = Task.of(number, worker.version, any(bundle.streamed for bundle in bundles), rows)
    spans, pinned = first.spans and not is_fixed, bool(first.latest) and not first.spans
    is_queued = (
        bool(worker.assignments) if is_fixed or worker.fixed else worker.load + len(rows) > worker.places
    )
    read = sum(map(len, task.prompts)) // 4
    assignment = Assignment(
        worker, number, task.digest, worker.version, is_fixed, spans, slots, wanted, read, now, now, is_queued
    )
    assignment.noise, assignment.signs, assignment.context = worker.noise, worker.continuous, worker.context
    for bundle in bundles:
        bundle.assignment = assignment
    drawn = tuple(row.drawn for row in rows)
    return assignment, task if is_fixed else OpenTask(task, drawn, spans, pinned, report_seconds)


def check(assignment: Assignment, result: Result, versions: Versions) -> None:
    """Raises unless all of it is of the right shape. Nothing has changed by then."""
    version, slots = result.version, assignment.slots
    if result.digest != assignment.digest:
        raise Malformed("it signed a result for other prompts")
    is_changed = assignment.version not in (0, version) and not assignment.spans
    if is_changed or not assignment.min_version <= version <= versions.head:
        raise Malformed(f"it cannot have used version {version}")
    if len({part.row for part in result.parts}) < len(result.parts):
        raise Malformed("it sent a rollout that was not asked for")
    for part in result.parts:
        if part.row >= len(slots) or (slot := slots[part.row]).last:
            raise Malformed("it sent a rollout that was not asked for")
        if version < slot.version:
            raise Malformed(f"it cannot have gone back to version {version}")
        part.check(slot.bundle.rows[slot.place], slot.bundle.vocabulary, slot.count)


def record(assignment: Assignment, slot: Slot, part: PackedPart, version: int) -> None:
    """Adds the part to its bundle."""
    bundle = slot.bundle
    bundle.drafts = bundle.drafts or tuple(Draft() for _ in bundle.rows)
    draft, peer = bundle.drafts[slot.place], assignment.worker.id
    draft.add(part, peer, version, is_first=not slot.version, noise=assignment.noise, signs=assignment.signs)
    bundle.oldest, bundle.latest = min(bundle.oldest or version, version), max(bundle.latest, version)
    bundle.owed_by = None


def _goes_on(worker: Worker, sampling: Sampling) -> bool:
    """From another's tokens. A released volunteer would miss a stop string that lies across the handover."""
    is_counted = COUNTS_DRAWN in worker.abilities or not sampling.counts_tokens
    return is_counted and (worker.continuous or not sampling.stop)
