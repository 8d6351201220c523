"""A follower's link to its mirror: it watches the head, and fetches what the core asks for."""

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from pulse_p2p.errors import Malformed, NeedsUpgrade, PeerError
from pulse_p2p.mirror.bucket import Absent, Bucket, BucketError
from pulse_p2p.mirror.reader import Reader, block_in, locate
from pulse_p2p.net.driver import Driver
from pulse_p2p.records.keys import Membership
from pulse_p2p.records.mirror import Chain, Head, chunks_in_part
from pulse_p2p.swarm.commands import Fetch
from pulse_p2p.swarm.core import Core
from pulse_p2p.swarm.messages import VERSION_BYTES, Item, Kind
from pulse_p2p.swarm.sync.mirror import Stock
from pulse_p2p.text import duration, plain

log = logging.getLogger(__name__)

T = TypeVar("T")

_POLL_SECONDS = 1.02  # so that no second has two requests
_IDLE_POLLS = 10  # a node whose neighbours watch for it looks once in so many
_FAILURES = 3  # in a row, before a mirror counts as down
_SAY_AGAIN_SECONDS = 300.0
_KEPT_PARTS = 2  # that have arrived; the rest of their blocks or chunks are likely to be asked for next


class Link:
    """On the network thread."""

    def __init__(self, url: str, membership: Membership, core: Core) -> None:
        assert core.mirror is not None
        self._reader = Reader(Bucket(url), membership)
        self._core, self._mirror, self._url = core, core.mirror, self._reader.bucket.url
        self._head: Head | None = None
        self._parts: OrderedDict[object, asyncio.Task[Any]] = OrderedDict()
        self._starts: tuple[tuple[str, int], asyncio.Task[list[int]]] | None = None
        self._tasks: set[asyncio.Task[Any]] = set()
        self._said: dict[str, float] = {}
        self._failures = self._counted = 0

    async def run(self, driver: Driver) -> None:
        self._wake, self._now, self._reader.bucket.throttle = driver.wake, driver.now, driver.download
        self._bug = asyncio.Future[None]()
        try:
            while True:
                began = self._now()
                await self._look()
                for polls in range(1, _IDLE_POLLS + 1):
                    await asyncio.wait([self._bug], timeout=began + polls * _POLL_SECONDS - self._now())
                    if self._bug.done():
                        self._bug.result()
                    if self._mirror.is_watching:
                        break
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    def fetch(self, command: Fetch) -> None:
        assert self._head is not None
        for item, limit in command.items:
            self._start(self._answer(self._head.chains[-1], item, limit))

    def _start(self, routine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self._tasks.add(task := asyncio.create_task(routine))
        task.add_done_callback(self._ended)
        return task

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if error and not (isinstance(error, BucketError | PeerError) or self._bug.done()):
            self._bug.set_exception(error)

    async def _look(self) -> None:
        if not self._tasks:
            self._parts.clear()
        began = self._now()
        try:
            self._take(await self._reader.head())
        except NeedsUpgrade as error:
            self._core.outdated(error)
        except (BucketError, PeerError) as error:
            self._failures += 1 + int((self._now() - began) / _POLL_SECONDS)
            if self._failures >= _FAILURES or self._head is None or isinstance(error, PeerError):
                self._core.stocked(None, self._now())
                is_early = isinstance(error, Absent) and self._head is None
                self._complain(
                    "has nothing yet. Check its address, if the trainer has started."
                    if is_early
                    else f"cannot be read: {error}. Still trying."
                )
        else:
            if self._failures >= _FAILURES:
                log.info("The mirror %s can be read again.", self._url)
            self._failures = 0
        self._count()

    def _take(self, head: Head) -> None:
        stock, before = None, self._head
        if head.chains:
            chain, newest = head.chains[-1], self._core.cache.ledger.verify(head.announcement)
            if newest.version != chain.last:
                raise Malformed("its head does not agree with its manifest")
            stock = Stock(newest, chain.snapshots, frozenset(blob.hash for blob in chain.blobs))
            if not (before and before.chains):
                age = duration(max(time.time() - head.at, 0))
                log.info("The mirror %s has version %d, written %s ago.", self._url, head.last, age)
        elif before is None:
            log.info("The mirror %s has no version yet.", self._url)
        if before and head.serial < before.serial:
            self._complain(f"has gone back from version {before.last} to {head.last}. The weights do not.")
        self._head = head
        self._core.stocked(stock, self._now())

    async def _answer(self, chain: Chain, item: Item, limit: int) -> None:
        data = None
        try:
            data = await self._read(chain, item, limit)
        except (BucketError, PeerError) as error:
            if not isinstance(error, BucketError) or self._mirror.failures(item) + 1 >= _FAILURES:
                self._complain(f"cannot be read: {error}. Still trying.")
        self._core.mirrored(item, data, self._now())
        self._count()

    async def _read(self, chain: Chain, item: Item, limit: int) -> bytes | None:
        reader, cache, version = self._reader, self._core.cache, item.version
        if item.kind == Kind.MANIFEST:
            return await reader.manifest(chain, version)
        if item.kind == Kind.BLOB:
            return await reader.blob(chain, item.key, limit)
        if item.kind == Kind.CHUNK:
            if (patch := cache.patches.get(version)) is None:  # a new epoch has taken it back
                return None
            number, place = divmod(item.index, chunks_in_part(patch.info))
            part = await self._shared(reader.patch_part, chain, version, number)
            return part[place * patch.info.chunk_size : (place + 1) * patch.info.chunk_size]
        number, place = locate(await self._part_starts(chain, version), item.index)
        blocks = await self._shared(reader.weights_part, chain, version, number)
        return version.to_bytes(VERSION_BYTES, "little") + block_in(blocks, place)

    def _part_starts(self, chain: Chain, version: int) -> asyncio.Task[list[int]]:
        key = chain.folder, version
        if self._starts is None or self._starts[0] != key or _has_failed(self._starts[1]):
            self._starts = key, self._start(self._reader.part_starts(chain, version))
        return self._starts[1]

    def _shared(
        self,
        read: Callable[[Chain, int, int], Coroutine[Any, Any, T]],
        chain: Chain,
        version: int,
        number: int,
    ) -> asyncio.Task[T]:
        """One request for a part, however many of its blocks or chunks are wanted."""
        key = read, chain.folder, version, number
        if key not in self._parts or _has_failed(self._parts[key]):
            self._parts[key] = self._start(read(chain, version, number))
            for old in [other for other, task in self._parts.items() if task.done()][:-_KEPT_PARTS]:
                del self._parts[old]
        return self._parts[key]

    def _count(self) -> None:
        received = self._reader.bucket.received
        self._core.traffic.stream_in += received - self._counted
        self._counted = received
        self._wake()

    def _complain(self, words: str) -> None:
        now, kind = self._now(), "".join(filter(str.isalpha, words))  # whatever the version or the part
        self._said = {said: at for said, at in self._said.items() if now - at < _SAY_AGAIN_SECONDS}
        if kind not in self._said:
            self._said[kind] = now
            log.warning("The mirror %s %s", self._url, plain(words))


def _has_failed(task: asyncio.Task[Any]) -> bool:
    return task.done() and task.exception() is not None
