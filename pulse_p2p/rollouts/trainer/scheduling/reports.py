"""Takes in what a volunteer says. Each function raises `Malformed` for what no honest one would say.

A volunteer may *hand back* a row that it cannot go on with. That is no way to be rid of a rollout: its tokens
and its seed stay. If those tokens are lost because of it, the row counts as withheld.
"""

from itertools import groupby

from pulse_p2p.errors import Malformed
from pulse_p2p.limits import MAX_CONTEXT, MAX_ROWS
from pulse_p2p.records import figures
from pulse_p2p.records.work import COUNTS_DRAWN, NOISE_NAMES, ROUTED_EXPERTS, SETTINGS, Part
from pulse_p2p.rollouts.protocol import Ended, HandedBack, PromptExperts, Ready, Results, Timing
from pulse_p2p.rollouts.trainer.scheduling import checks, pools
from pulse_p2p.rollouts.trainer.scheduling.bundles import Assignment, Bundle, Versions, Worker
from pulse_p2p.rollouts.trainer.scheduling.outputs import Answer, GaveUp, More
from pulse_p2p.rollouts.trainer.scheduling.state import State
from pulse_p2p.text import plain

_MOST_FAILURES = 3  # of one bundle, once every volunteer has failed it
_ABILITIES = frozenset({*SETTINGS, *NOISE_NAMES, COUNTS_DRAWN, ROUTED_EXPERTS})


def ready(state: State, worker: Worker, message: Ready) -> None:
    worker.version, worker.offered = message.version, min(message.places, MAX_ROWS)
    worker.draining, worker.abilities = message.draining, _ABILITIES.intersection(message.abilities)
    worker.is_resting = message.is_resting
    worker.context = min(max(message.context, 1), MAX_CONTEXT)
    worker.standing.record.runs(message.engine or worker.standing.record.engine)
    worker.served = message.version or worker.served
    if not message.version:  # it pauses, or loads all weights again, which others need not wait for
        for assignment, bundle in worker.latest_first():
            state.drop(assignment, bundle)


def results(state: State, worker: Worker, message: Results, now: float) -> None:
    versions, tokens, steps, seconds = state.versions(), 0, 0, 0.0
    signed = zip(message.tasks, message.parts, message.receipts, strict=True)
    timings = {(each.task, each.row): each for each in message.timings}
    for (task, _), group in groupby(signed, lambda each: (each[0], each[1].version)):
        if not (assignment := _assignment(worker, task)):
            continue
        longest = 0
        for _, part, receipt in group:
            _add(state, assignment, part, receipt, timings.get((task, part.row)), versions, now)
            tokens, longest = tokens + len(part.drawn), max(longest, len(part.drawn))
        if assignment.steps or not assignment.was_queued:
            steps, seconds = steps + longest, seconds + now - assignment.moved_at
        assignment.steps, assignment.moved_at = assignment.steps + longest, now
        worker.begun = max(worker.begun, task)
    if tokens:
        worker.drew(tokens, steps, seconds, now)
    if pace := worker.pace:  # weighed by tokens, of which a slow volunteer has few
        before = state.pools.pace or pace
        state.pools.pace = before + min(tokens / 1000, 0.1) * (pace - before)


def prompt_experts(worker: Worker, message: PromptExperts) -> None:
    if not (assignment := _assignment(worker, message.task)):
        return
    if message.row >= len(assignment.slots) or (slot := assignment.slots[message.row]).count or slot.last:
        raise Malformed("it sent experts that were not asked for")
    if slot.experts is None:
        slot.experts = assignment.experts = (assignment.experts or bytearray())[: message.repeated]
    slot.experts += message.experts
    mixture = (row := slot.bundle.rows[slot.place]).sampling.routed_experts
    if not mixture or len(slot.experts) > len(row.prompt) * mixture.position_bytes:
        raise Malformed("it sent experts that were not asked for")


def handed_back(state: State, worker: Worker, message: HandedBack, now: float) -> None:
    if not (assignment := _assignment(worker, message.task)):
        return
    bundles: dict[Bundle, None] = {}
    for row in message.rows:
        if row >= len(assignment.slots) or (slot := assignment.slots[row]).last:
            raise Malformed("it handed back a rollout that it did not have")
        state.end_row(assignment, slot)
        slot.is_handed_back = assignment.has_handed_back = True
        if (bundle := slot.bundle).assignment is not assignment:
            continue
        bundles[bundle] = None
        if len(bundle.rows[slot.place].prompt) + slot.count >= assignment.context:
            bundle.context = max(bundle.context, assignment.context + 1)
        elif not worker.keeps_version_for(bundle.terms):
            worker.hold_off(now)  # others with room come first, and its new `Ready` has time to arrive
    for bundle in reversed(bundles):
        take_back(state, assignment, bundle)


def take_back(state: State, assignment: Assignment, bundle: Bundle) -> bool:
    """If rows of it were handed back. It moves as one, so its other rows run on until that is of use."""
    peer, slots = assignment.worker.id, assignment.slots_of(bundle)
    if not any(slot.is_handed_back for slot in slots):
        return False
    if not (bundle.alone or all(slot.last for slot in slots)):
        bundle.context = state.pools.least_context(bundle)
        rank = pools.best(state.pools.suiting(bundle.terms, state.versions()), bundle.avoid | {peer})
        if not rank or state.workers[rank.id].room < len(bundle.unfinished):
            return False
    if bundle.context > assignment.context:  # it has done all that it had promised
        state.requeue(bundle)
        return True
    if assignment.version and bundle.alone:  # which starts again
        bundle.withheld_by |= {peer}
    elif assignment.version and bundle.drafts:
        bundle.owed_by = peer
    state.drop(assignment, bundle)
    return True


def ended(state: State, worker: Worker, message: Ended, now: float) -> None:
    if not (assignment := _assignment(worker, message.task)):
        return
    state.forget(assignment)
    if message.refused:
        worker.hold_off(now)
    elif message.error or assignment.wanted:
        worker.fail(now)
    elif all(slot.last for slot in assignment.slots) and not assignment.has_handed_back:
        worker.failures = 0
    for bundle in reversed(list(assignment.wanted)):
        bundle.failed_on, bundle.avoid = (*bundle.failed_on, worker.id), bundle.avoid | {worker.id}
        if assignment.steps or not message.refused:  # an engine refuses a setting before it draws anything
            bundle.withheld_by |= {worker.id}
        by_all = sum(peer in state.pools for peer in set(bundle.failed_on)) == len(state.pools)
        if by_all and (message.refused or len(bundle.failed_on) >= _MOST_FAILURES):
            said = f"{plain(worker.standing.name)} said: {plain(message.error) or 'nothing'}"
            state.withdraw(bundle)
            state.out.append(
                GaveUp(bundle, f"Every volunteer failed on this request. {said}", message.refused)
            )
        else:
            state.requeue(bundle)


def _assignment(worker: Worker, task: int) -> Assignment | None:
    """None for one that was taken from it, since its answers may still be on their way."""
    if task > worker.forgotten and task not in worker.assignments:
        raise Malformed("it answered a task that it was not given")
    return worker.assignments.get(task)


def _add(
    state: State,
    assignment: Assignment,
    part: Part,
    receipt: bytes,
    timing: Timing | None,
    versions: Versions,
    now: float,
) -> None:
    slot, version = checks.slot_for(assignment, part, versions.head), part.version
    if (bundle := slot.bundle).assignment is assignment:
        # The rows of one bundle may reach an update in different messages.
        is_behind = assignment.spans and slot.version and version < bundle.latest
        if version == bundle.latest or is_behind or bundle.terms.accepts(version, versions):
            bundle.record(assignment, slot, part, receipt)
            if bundle.streamed:
                state.out.append(More(bundle, slot.place, assignment.worker.id, part))
        elif bundle.latest:
            state.drop(assignment, bundle)
        else:  # the version has turned stale meanwhile
            state.requeue(bundle, loss=figures.STALE)
    state.counts[assignment.worker.id, figures.RECEIVED] += len(part.drawn)
    if bundle.assignment is not assignment:
        state.counts[assignment.worker.id, slot.loss] += len(part.drawn)
    slot.count, slot.version, slot.moved_at = slot.count + len(part.drawn), version, now
    assignment.version = assignment.version or version
    if not part.last:
        return
    state.end_row(assignment, slot)
    if bundle.assignment is assignment and not bundle.unfinished:
        _finish(state, assignment.worker, bundle, timing, versions)
    elif bundle.assignment is assignment and assignment.has_handed_back:
        take_back(state, assignment, bundle)


def _finish(state: State, worker: Worker, bundle: Bundle, timing: Timing | None, versions: Versions) -> None:
    if bundle.is_stale(versions):
        state.requeue(bundle, again=True)
        return
    state.withdraw(bundle, timing=timing)
    state.out.append(Answer(bundle, worker.id))
    worker.standing.finish(len(bundle.rows))
    # Only now is it plain that the work could be done.
    for other in filter(None, map(state.workers.get, bundle.withheld_by - {worker.id})):
        state.blame(other, bundle)
