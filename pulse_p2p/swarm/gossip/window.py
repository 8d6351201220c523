"""How many bytes may be unacknowledged, judged by how long they queue on the way.

The daemon's buffers take whatever they are given, so a write that returns says nothing about the link. A
window grows while its bytes arrive promptly and shrinks once they queue, which fills the link and still lets
control messages through. Delays are measured one way, as in LEDBAT (RFC 6817): an acknowledgement waits in
the other side's uplink, and that says nothing about ours.
"""

from pulse_p2p.limits import KIB, MIB

QUEUE_SECONDS = 0.05  # what a node lets build up in its own uplink
LEAST_PIECE = 8 * KIB  # each piece costs an acknowledgement of about 190 bytes, with TCP's share
# At least three pieces, since on a slow link an acknowledgement waits behind two of the other side's.
_LEAST, _FIRST, _MOST = 3 * LEAST_PIECE, 4 * LEAST_PIECE, 8 * MIB
_AFTER_A_PAUSE, _LONG_TRIP_SECONDS = 128 * KIB, 0.05
_DRIFT = 2e-4  # two clocks that nobody corrects drift apart by less


class Window:
    def __init__(self) -> None:
        self.size = float(_FIRST)

    def restart(self, round_trip: float) -> None:
        """After a pause, in which the link may have got slower. Over short trips, it soon grows again."""
        self.size = min(self.size, max(_AFTER_A_PAUSE * min(round_trip / _LONG_TRIP_SECONDS, 1), _LEAST))

    def adjust(self, size: int, in_flight: float, round_trip: float, delay: float, target: float) -> None:
        """For an acknowledged piece, which brought the bytes in flight to `in_flight` when it left."""
        rate = in_flight / max(round_trip, 1e-3)
        least = max(size + 1, _LEAST)  # with one piece at a time, the link would idle after each
        fitting = min(max(rate * (round_trip - delay + target), least), 2 * in_flight, _MOST)
        if delay <= target:
            self.size = max(self.size, fitting)
        elif fitting < self.size:
            self.size = max(self.size - (self.size - fitting) * min(size / in_flight, 1), _LEAST)


class Floor:
    """The least of a series of delays. It creeps up, so that it follows a drifting clock or a new route."""

    def __init__(self) -> None:
        self.value = float("inf")
        self._at = 0.0

    def excess(self, delay: float, now: float) -> float:
        self.value, self._at = min(delay, self.value + _DRIFT * (now - self._at)), now
        return delay - self.value
