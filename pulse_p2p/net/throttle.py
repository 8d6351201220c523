"""Limits on bytes and on messages. To the protocol they look like a slower link, which it adapts to."""

import asyncio

from pulse_p2p.limits import MAX_MESSAGE_BURST, MAX_MESSAGE_RATE

# TCP, Noise and yamux are charged too, so that the limit holds at the network interface.
_OVERHEAD, _PACKET_BYTES = 1.05, 100
_CATCH_UP_SECONDS = 0.05  # timers fire late, and that time would otherwise be lost


class Throttle:
    """`--max-upload` or `--max-download`."""

    def __init__(self, rate: float | None) -> None:
        self.rate, self.total = rate, 0.0  # of all that has passed, with its overhead
        self._free_at = 0.0

    def count(self, size: int) -> float:
        self.total += (charged := _OVERHEAD * size + _PACKET_BYTES)
        return charged

    def backlog(self) -> float:
        """Seconds until all that has been taken has passed."""
        return self._free_at - asyncio.get_running_loop().time()

    def charge(self, size: int) -> None:
        """For bytes that pass at once. Those that are taken next wait the longer."""
        charged = self.count(size)
        if self.rate:
            start = max(self._free_at, asyncio.get_running_loop().time() - _CATCH_UP_SECONDS)
            self._free_at = start + charged / self.rate

    async def take(self, size: int) -> None:
        """Waits as long as these bytes would take, after those that were taken before."""
        self.charge(size)
        if self.rate and (seconds := self.backlog()) > 0:
            await asyncio.sleep(seconds)


class Pacer:
    """Reads one peer's messages no faster than the limit, so that a flood waits in its sender's buffers."""

    _TURN = 64  # reading what is buffered never yields by itself

    def __init__(self) -> None:
        self._count, self._free_at = 0, 0.0

    async def take(self) -> None:
        self._count += 1
        if self._count % self._TURN == 0:
            now = asyncio.get_running_loop().time()
            self._free_at = (
                max(self._free_at, now - MAX_MESSAGE_BURST / MAX_MESSAGE_RATE) + self._TURN / MAX_MESSAGE_RATE
            )
            await asyncio.sleep(max(self._free_at - now, 0))
