"""A trainer's mirror, as its other threads see it."""

import asyncio
import logging
import time
from collections.abc import Callable

from pulse_p2p.errors import Halted, PulseError
from pulse_p2p.mirror.bucket import Bucket
from pulse_p2p.mirror.writer import Writer
from pulse_p2p.net.driver import Driver
from pulse_p2p.nodes.trainer.resume import Resumed
from pulse_p2p.records.manifest import Announcement
from pulse_p2p.swarm.commands import Fetch

log = logging.getLogger(__name__)

_CLAIM_SECONDS, _FAILING_SECONDS = 5.0, 10.0


class Mirroring:
    def __init__(self, own: Resumed, url: str, *, is_only: bool) -> None:
        self._own, self._bucket, self._is_only = own, Bucket(url, writes=True), is_only
        self._writer: Writer | None = None
        self._has_begun = self._is_flushed = False
        own.past.awaited = self._awaited

    @property
    def last(self) -> int:
        """The newest version that it has."""
        return self._writer.last if self._writer else 0

    @property
    def _newest(self) -> int:
        return last.version if (last := self._own.author.last) else 0

    async def run(self, driver: Driver) -> None:
        """On the network thread, where an error stops the node."""
        own, bucket = self._own, self._bucket
        bucket.throttle = driver.upload
        self._writer = writer = Writer(
            bucket, own.invite.membership, own.stored, own.author.grant, lambda: self._newest
        )
        counted = 0

        def heard(announcement: Announcement) -> None:
            driver.core.announced(announcement, driver.now())
            driver.wake()

        def moved() -> None:
            nonlocal counted
            driver.core.traffic.stream_out += bucket.sent - counted
            counted = bucket.sent
            own.past.wake()

        writer.on_heard, writer.on_moved = heard, moved
        await writer.run()
        own.past.wake()
        if self._has_begun and writer.error:
            if self._is_only or isinstance(writer.error, Halted):
                raise writer.error
            log.warning("%s The swarm goes on without it.", writer.error)
        await asyncio.Future()

    def fetch(self, command: Fetch) -> None:
        raise AssertionError("a trainer's core has no planner at work")

    def claim(self) -> None:
        """Raises if the mirror turns out, within a moment, not to be this trainer's to write to."""
        _wait(lambda: bool(self._writer and self._writer.has_tried), _CLAIM_SECONDS)
        self._has_begun = True
        if self._writer and self._writer.error:
            raise self._writer.error

    def wake(self) -> None:
        """On the network thread."""
        if self._writer:
            self._writer.wake()

    def flush(self, seconds: float, has_stopped: Callable[[], PulseError | None]) -> None:
        """Until it has the last version, keeps failing, or has taken nothing for `seconds`."""
        if (writer := self._writer) is None or self._is_flushed:
            return

        def is_over() -> bool:
            is_failing = (since := writer.failing_since) and time.monotonic() - since > _FAILING_SECONDS
            is_hopeless = writer.error or writer.stuck_at == self._newest or is_failing or has_stopped()
            return bool(writer.last >= self._newest or is_hopeless)

        sent, self._is_flushed = -1, True
        while sent != (sent := writer.bucket.sent) and not _wait(is_over, seconds):
            log.info("Still writing to the mirror.")
        if writer.last < self._newest and not writer.error:
            log.warning(
                "The mirror %s lacks version %d. It will catch up when this trainer next starts.",
                writer.bucket.url,
                self._newest,
            )

    def _awaited(self) -> int | None:
        if (writer := self._writer) is None:
            return 0
        return None if writer.error else writer.last + 1


def _wait(holds: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (result := holds()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return result
