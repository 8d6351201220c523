"""When work is taken from a volunteer that is slow, that hangs, or that trickles. The figures are guesses."""

from pulse_p2p.limits import MAX_ROWS
from pulse_p2p.rollouts.trainer.scheduling import pools, reports
from pulse_p2p.rollouts.trainer.scheduling.bundles import Assignment, Bundle, Terms, Versions, Worker
from pulse_p2p.rollouts.trainer.scheduling.state import State

_STALL_SECONDS = 30.0  # without a token; a long prompt on a slow machine can take nearly this
# It is late once it has taken this many times what another would have needed, and a margin.
_IF_IDLE, _IF_BUSY, _MARGIN_SECONDS = 4.0, 20.0, 1.0
_UNMEASURED_SECONDS = 10.0
_PROMPT_SHARE = 1 / 32  # of a step, for each token that is read


def check(state: State, worker: Worker, versions: Versions, now: float) -> None:
    """Takes back each of its bundles that is stale, or that another volunteer would do better with."""
    helpers: dict[Terms, tuple[Worker | None, bool]] = {}
    moved, are_all_busy, seconds = 0, state.lanes.rows >= MAX_ROWS, state.report_seconds
    for assignment in worker.assignments.values():
        is_on_time = are_all_busy and not _is_late(
            assignment, state.pools.pace, 0, seconds, now, is_idle=False
        )
        for bundle in list(assignment.wanted):
            if bundle.is_stale(versions):
                state.requeue(bundle, again=True)
                continue
            if assignment.has_handed_back and reports.take_back(state, assignment, bundle):
                continue
            is_withheld = _is_passed_over(assignment, bundle, seconds)
            if is_on_time and not is_withheld:  # which spares the search for another volunteer
                continue
            bundle.context = state.pools.least_context(bundle)
            if (terms := bundle.terms) not in helpers:
                helpers[terms] = _helper(state, bundle, bundle.avoid | {worker.id}, versions)
            if terms.avoid and not helpers[terms][0]:  # one that was slow is better than one that hangs
                helpers[terms] = _helper(state, bundle, frozenset([worker.id]), versions)
            helper, again = helpers[terms]
            is_idle = bool(helper and helper.room > state.lanes.rows)
            pace = helper.pace if helper and helper.pace and is_idle else state.pools.pace
            if helper and (
                is_withheld or _is_late(assignment, pace, bundle.moves, seconds, now, is_idle=is_idle)
            ):
                bundle.withheld_by |= {worker.id} if is_withheld else set()
                bundle.moves, bundle.avoid = bundle.moves + 1, (bundle.avoid - {helper.id}) | {worker.id}
                state.requeue(bundle, again=again)
                moved += 1
    if moved and now - worker.moved_at > 2 * seconds + 1:
        worker.fail(now)


def _helper(
    state: State, bundle: Bundle, avoid: frozenset[str], versions: Versions
) -> tuple[Worker | None, bool]:
    """Another volunteer that could take it over, and whether it would have to start again."""
    terms = bundle.terms
    for again in (False,) if bundle.streamed or not terms.begun_on else (False, True):
        suiting = state.pools.suiting(terms._replace(begun_on=0) if again else terms, versions)
        if rank := pools.best(suiting, avoid):
            return state.workers[rank.id], again
        if other := next((peer for pool in suiting for peer in pool.members if peer not in avoid), None):
            return state.workers[other], again
    return None, False


def _is_passed_over(assignment: Assignment, bundle: Bundle, report_seconds: float) -> bool:
    """Whether its volunteer has long sent tokens for other rows, and none for one of these.

    It could otherwise keep back a rollout that it does not like, and never be late.
    """
    worker, slots = assignment.worker, assignment.slots_of(bundle)
    since = worker.moved_at - 2.0 ** min(bundle.moves, 10) * 2 * _STALL_SECONDS - report_seconds
    is_overtaken = assignment.id < worker.begun
    return any(not slot.last and slot.moved_at < since and (slot.version or is_overtaken) for slot in slots)


def _is_late(
    assignment: Assignment,
    pace: float | None,
    moves: int,
    report_seconds: float,
    now: float,
    *,
    is_idle: bool,
) -> bool:
    """`pace` is the other volunteer's, which `is_idle` if it could start at once.

    Each move doubles the patience, so that work which takes long everywhere does end somewhere.
    """
    patience, margin = 2.0 ** min(moves, 10), _MARGIN_SECONDS + report_seconds
    silence = now - assignment.worker.moved_at
    if silence > patience * _STALL_SECONDS + report_seconds:
        return True
    steps = assignment.steps + 1 + _PROMPT_SHARE * assignment.prompt_tokens
    allowed = (_IF_IDLE if is_idle else _IF_BUSY) * pace * steps + margin if pace else _UNMEASURED_SECONDS
    if is_idle:
        return now - assignment.sent_at > patience * allowed
    # It may have waited for a place, which it would elsewhere too. So only the volunteer's own pace counts.
    if assignment.steps:
        return bool(pace and (assignment.worker.pace or 0) > patience * _IF_BUSY * pace)
    return min(silence, now - assignment.sent_at) > patience * max(allowed, _UNMEASURED_SECONDS)
