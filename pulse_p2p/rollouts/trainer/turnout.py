"""How many of the volunteers that have called could not hold the model."""

import logging
from collections.abc import Callable

from pulse_p2p.limits import MAX_MEMBERS

log = logging.getLogger(__name__)


class Turnout:
    """Since the trainer started. It takes each volunteer's word."""

    def __init__(self) -> None:
        self.on_change: Callable[[dict[str, int]], None] = lambda _: None
        self._serving, self._away, self._admissible = set[str](), set[str](), set[str]()
        self._reported = set[str]()  # each only once, or one that keeps changing its word could fill the log

    def serves(self, peer: str) -> None:
        self._away.discard(peer)
        self._admissible.discard(peer)
        if len(self._serving) < MAX_MEMBERS:
            self._serving.add(peer)

    def turned_away(self, peer: str, *, fits_with_int8: bool) -> None:
        if peer in self._away or len(self._away) >= MAX_MEMBERS:
            return
        self._serving.discard(peer)
        self._away.add(peer)
        self._admissible.update([peer] * fits_with_int8)
        if peer in self._reported or len(self._reported) >= MAX_MEMBERS:
            return
        self._reported.add(peer)
        away, admissible = len(self._away), len(self._admissible)
        total = away + len(self._serving)
        self.on_change({"count": away, "volunteers": total, "fit_with_int8": admissible})
        if away.bit_count() == 1 or (fits_with_int8 and admissible == 1):  # ever more rarely
            remedy = f" A swarm with --quantize int8 would admit {admissible} of them." * bool(admissible)
            log.warning(
                "The model is too large for %d of %d volunteers (%.0f%%), who were turned away.%s",
                *(away, total, 100 * away / total, remedy),
            )
