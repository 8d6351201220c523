"""When work is taken from a volunteer that is slow, that hangs, or that trickles. The figures are guesses."""

from pulse_p2p.rollouts.trainer.scheduling.bundles import Assignment, Bundle

STALL_SECONDS = 30.0  # without a token; a long prompt on a slow machine can take nearly this
# It is late once it has taken this many times what another would have needed, and a margin.
_IF_IDLE, _IF_BUSY, _MARGIN_SECONDS = 4.0, 20.0, 1.0
_UNMEASURED_SECONDS = 10.0
_PROMPT_SHARE = 1 / 32  # of a step, for each token that is read


def is_passed_over(assignment: Assignment, bundle: Bundle, report_seconds: float) -> bool:
    """Whether its volunteer has long sent tokens for other rows, and none for one of these.

    It could otherwise keep back a rollout that it does not like, and never be late.
    """
    worker, slots = assignment.worker, (assignment.slots[n] for n in assignment.wanted[bundle])
    since = worker.moved_at - 2.0 ** min(bundle.moves, 10) * 2 * STALL_SECONDS - report_seconds
    is_overtaken = assignment.id < worker.begun
    return any(not slot.last and slot.moved_at < since and (slot.version or is_overtaken) for slot in slots)


def is_late(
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
    if silence > patience * STALL_SECONDS + report_seconds:
        return True
    steps = assignment.steps + 1 + _PROMPT_SHARE * assignment.prompt_tokens
    allowed = (_IF_IDLE if is_idle else _IF_BUSY) * pace * steps + margin if pace else _UNMEASURED_SECONDS
    if is_idle:
        return now - assignment.sent_at > patience * allowed
    # It may have waited for a place, which it would elsewhere too. So only the volunteer's own pace counts.
    if assignment.steps:
        return bool(pace and (assignment.worker.pace or 0) > patience * _IF_BUSY * pace)
    return min(silence, now - assignment.sent_at) > patience * max(allowed, _UNMEASURED_SECONDS)
