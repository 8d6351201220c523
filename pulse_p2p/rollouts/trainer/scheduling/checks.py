"""Whether a part has the shape that was asked for. Stop strings and signatures wait for its row's end."""

from math import isfinite

import numpy as np

from pulse_p2p.errors import Malformed
from pulse_p2p.records.work import Part, Row
from pulse_p2p.rollouts.trainer.scheduling.bundles import Assignment, Slot

_UNKNOWN_TOKEN = "a result has a token that the model does not"
_BAD_NUMBER = "a result has a log-probability that is positive or not a number"


def slot_for(assignment: Assignment, part: Part, head: int) -> Slot:
    """Raises unless the part may come next in it. It is given the experts that came ahead of it."""
    version, slots = part.version, assignment.slots
    is_changed = assignment.version not in (0, version) and not assignment.spans
    if is_changed or not assignment.min_version <= version <= head:
        raise Malformed(f"it cannot have used version {version}")
    if part.row >= len(slots) or (slot := slots[part.row]).last:
        raise Malformed("it sent a rollout that was not asked for")
    if version < slot.version:
        raise Malformed(f"it cannot have gone back to version {version}")
    if slot.experts:
        part.experts, slot.experts = b"".join((slot.experts, part.experts)), None
    check(part, slot.bundle.rows[slot.place], slot.bundle.vocabulary, slot.count)
    return slot


def check(part: Part, row: Row, vocabulary: int, before: int) -> None:
    """`before` is how many tokens the row has already."""
    sampling, tokens, logprobs = row.sampling, part.tokens, part.logprobs
    if (part.prompt is None) != (sampling.prompt_logprobs is None or before > 0):
        raise Malformed("a result has the prompt's log-probabilities in the wrong place")
    if scores := part.prompt:
        if len(scores.own) != len(row.prompt) - 1:
            raise Malformed("a result does not have its log-probabilities for each token of the prompt")
        if not (scores.own["logprob"] <= 0).all():
            raise Malformed(_BAD_NUMBER)
        _check_others(scores.others, len(scores.own), sampling.prompt_logprobs or 0, vocabulary)
    if not (count := len(tokens)):
        raise Malformed("a result has no token")
    _check_others(part.others, count, sampling.top_logprobs, vocabulary)
    width = sampling.routed_experts.position_bytes if sampling.routed_experts else 0
    if len(part.experts) != width * (count if before else len(row.prompt) - 1 + count):
        raise Malformed("a result does not have its experts for each position")
    if max(tokens) >= vocabulary:
        raise Malformed(_UNKNOWN_TOKEN)
    if not isfinite(sum(logprobs)) or max(logprobs) > 0:
        raise Malformed(_BAD_NUMBER)
    if before + count > sampling.max_tokens or not set(sampling.end_tokens).isdisjoint(tokens[:-1]):
        raise Malformed("a result goes on past its end")
    if not set(sampling.early_ends).isdisjoint(tokens[: max(sampling.min_tokens - before, 0)]):
        raise Malformed("a result ends before min_tokens")
    has_ended = before + count == sampling.max_tokens or tokens[-1] in sampling.end_tokens
    if part.last != has_ended and (has_ended or not sampling.stop):
        raise Malformed("a result ends in the wrong place")


def _check_others(others: np.ndarray, places: int, each: int, vocabulary: int) -> None:
    if len(others) != places * min(each, vocabulary):
        raise Malformed("a result does not have its alternatives for each token")
    if len(others) and others["token"].max() >= vocabulary:
        raise Malformed(_UNKNOWN_TOKEN)
    if len(others) and not (others["logprob"] <= 0).all():
        raise Malformed(_BAD_NUMBER)
