"""The time that DHT records expire by. It follows the swarm, or records would be invisible."""

import logging
import math
import time

log = logging.getLogger(__name__)

TOLERANCE_SECONDS = 5.0
_SAMPLES = 9

_offset = 0.0  # hivemind has one clock for the whole process, and so has the machine


def now() -> float:
    return time.time() + _offset


class Setter:
    """Hears only from peers that this node dialled. Otherwise two nodes could swap their times."""

    def __init__(self) -> None:
        self._offsets: dict[str, float] = {}

    def heard(self, peer: str, theirs: float, asked_at: float = math.inf) -> bool:
        """Whether the clock was moved. It goes to the median, so a minority of liars cannot move it.

        The peer may have read its clock at any moment since `asked_at`, which is by `time.time`.
        """
        global _offset
        if not math.isfinite(theirs):
            return False
        least = theirs - time.time()
        offset = min(max(_offset, least), max(theirs - asked_at, least))
        self._offsets.pop(peer, None)
        self._offsets = dict([*self._offsets.items(), (peer, offset)][-_SAMPLES:])
        ordered = sorted(self._offsets.values())
        middle = min(
            ordered[(len(ordered) - 1) // 2 : len(ordered) // 2 + 1], key=lambda each: abs(each - _offset)
        )
        if abs(middle - _offset) <= TOLERANCE_SECONDS:
            return False
        _offset = middle
        log.info(
            "This machine's clock is %.0f s %s the swarm's.",
            abs(middle),
            "behind" if middle > 0 else "ahead of",
        )
        return True
