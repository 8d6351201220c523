"""Copies a trainer's versions from its home to a mirror, at the mirror's pace.

Nothing waits in memory and nobody waits for this: what the mirror lacks is read from the home when its turn
comes. The head is written last, so no reader sees half a version. It is replaced only if it is still the one
that this trainer wrote, so the last trainer to start is the only one that can add to the mirror.
"""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from pulse_p2p import limits
from pulse_p2p.errors import Halted, HomeError, InputError, NewerFormat, PeerError, PulseError
from pulse_p2p.mirror import objects, retention
from pulse_p2p.mirror.bucket import Absent, Bucket, BucketError, Changed, Denied, Stamp
from pulse_p2p.mirror.heritage import sound_chains
from pulse_p2p.mirror.reader import Reader
from pulse_p2p.records.keys import Membership
from pulse_p2p.records.manifest import Announcement, Grant
from pulse_p2p.records.mirror import (
    HEAD,
    Blob,
    Chain,
    Foreign,
    Head,
    NotAHead,
    open_head,
    parse_name,
    seal_head,
)
from pulse_p2p.store.stored import Stored

log = logging.getLogger(__name__)

T = TypeVar("T")

_AT_ONCE, _DELETED_AT_ONCE = 4, 1000  # objects
_BATCH_SECONDS = 1.0  # between heads, while it catches up. R2 and GCS take one write a second to a name.
_LONGEST_WAIT, _QUIET_SECONDS, _SAY_AGAIN_SECONDS = 15.0, 1.5, 300.0


class Writer:
    """On the network thread. Any other may read its public attributes."""

    def __init__(
        self, bucket: Bucket, membership: Membership, stored: Stored, grant: Grant, newest: Callable[[], int]
    ) -> None:
        self.bucket, self._membership, self._stored, self._newest = bucket, membership, stored, newest
        self.error: PulseError | None = None  # why it has given up
        self.has_tried = False  # to claim the mirror
        self.failing_since: float | None = None
        self.stuck_at = 0  # the home's newest version, while no snapshot there leads to it
        self.on_heard: Callable[[Announcement], None] = lambda _: None  # of the head that it finds
        self.on_moved: Callable[[], None] = lambda: None
        self._head, self._stamp = Head(secrets.token_bytes(16), 0, grant.epoch), Stamp(None, None)
        self._grant = grant
        self._is_claimed = self._is_said_down = False
        self._said_at = -_SAY_AGAIN_SECONDS
        self._damaged: set[int] = set()  # snapshots in the home
        self._upkeep: asyncio.Task[None] | None = None
        self._full_at = 0.0  # the bytes sent by which there may be something to delete
        self._woken, self._upkeep_due, self._committing = asyncio.Event(), asyncio.Event(), asyncio.Lock()

    @property
    def last(self) -> int:
        return self._head.last

    def wake(self) -> None:
        """The home has a new version or a new snapshot."""
        self._woken.set()
        self._upkeep_due.set()

    async def run(self) -> None:
        """Returns only if the mirror is not this trainer's to write to, and `error` then says why."""
        try:
            await self._insist(self._start)
            self.has_tried = True
            self._start_upkeep()
            while True:
                self._woken.clear()
                with suppress(_Reset):
                    await self._catch_up()
                    await self._woken.wait()
        except (Halted, InputError) as error:
            self.error = error
        finally:
            self.has_tried = True
            await self._stop_upkeep()

    async def _start(self) -> None:
        """Once training is under way, a refusal is waited out like any other failure."""
        try:
            await self._claim()
        except Denied as error:
            if self.has_tried:
                raise
            raise InputError(f"The mirror {self.bucket.url} cannot be used: {error}.") from None

    async def _claim(self) -> None:
        own, (found, stamp) = self._head, await self._look()
        is_sound = not (found and found.chains)
        if found and found.chains:
            with suppress(PeerError):
                self.on_heard(newest := Announcement.verify(found.announcement, self._membership.swarm))
                is_sound = newest.version == found.last
        if found and found.epoch > own.epoch:
            raise Halted(f"The mirror {self.bucket.url} belongs to the trainer of epoch {found.epoch}.")
        if found:
            kept = found.chains if is_sound else ()
            if kept and found.epoch < own.epoch:
                reader = Reader(self.bucket, self._membership)
                kept = await sound_chains(reader, found, self._grant, self._stored)
            if kept != found.chains:
                log.warning("The mirror %s has versions that may be forged. Deleting those.", self.bucket.url)
            spare = tuple(each for each in _folders(found) if each not in {chain.folder for chain in kept})
            own = replace(found, writer=own.writer, epoch=own.epoch, chains=kept, spare=spare)
        await self._write(own, stamp)
        self._is_claimed = True

    async def _look(self) -> tuple[Head | None, Stamp | None]:
        """No head if it is missing or damaged."""
        url, stamp = self.bucket.url, None
        try:
            raw, stamp = await self.bucket.get(HEAD, limits.MAX_HEAD_BYTES) or (b"", None)
            return open_head(raw, self._membership), stamp
        except Absent:
            return None, None
        except PeerError as error:
            is_theirs = isinstance(error, Foreign | NewerFormat) or stamp is None
            if is_theirs or (isinstance(error, NotAHead) and not self._is_claimed):
                raise InputError(f"The mirror {url} cannot be used: {error}. Name another folder.") from None
            return None, stamp

    async def _write(self, head: Head, stamp: Stamp | None) -> None:
        head = replace(head, serial=head.serial + 1)
        self._stamp = await self.bucket.replace(HEAD, seal_head(head, self._membership), stamp)
        self._head = head
        self.on_moved()

    async def _commit(self, change: Callable[[Head], Head]) -> None:
        async def attempt() -> None:
            own, wanted = self._head, change(self._head)
            with suppress(Changed, Absent):
                return await self._write(wanted, self._stamp)
            found, stamp = await self._look()
            if (
                found
                and found.writer != own.writer
                and (found.epoch, found.serial) >= (own.epoch, own.serial)
            ):
                raise Halted(f"Another trainer has taken over the mirror {self.bucket.url}. Keep only one.")
            if found and found.serial >= own.serial:  # an answer was lost
                return await self._write(replace(wanted, serial=found.serial), stamp)
            spare = tuple(dict.fromkeys([*_folders(wanted), *(_folders(found) if found else ())]))
            await self._write(Head(own.writer, own.serial, own.epoch, spare=spare), stamp)
            log.warning(
                "The mirror %s was emptied, altered or rolled back. Filling it anew.", self.bucket.url
            )
            self.wake()
            raise _Reset

        async with self._committing:
            await self._insist(attempt)

    async def _catch_up(self) -> None:
        while True:
            if self._upkeep and self._upkeep.done():
                self._upkeep.result()
            if self.last >= (newest := self._newest()):
                return
            if not (await self._add_patches() or await self._begin_chain()):
                if not self.stuck_at:
                    log.warning("The mirror waits for the next snapshot, since the home lacks a version.")
                self.stuck_at = newest
                return
            self.stuck_at = 0

    async def _add_patches(self) -> bool:
        """As many as follow on from the mirror's last version, for a moment. Whether there was any."""
        if not self._head.chains:
            return False
        chain, added, blobs = self._head.chains[-1], None, tuple[Blob, ...]()
        tip = Announcement.verify(self._head.announcement, self._membership.swarm)
        deadline = time.monotonic() + _BATCH_SECONDS
        while tip.version < self._newest() and (added is None or time.monotonic() < deadline):
            try:
                with ExitStack() as stack:
                    stored = await asyncio.to_thread(stack.enter_context, self._stored.open(tip.version + 1))
                    if not (patch := stored.manifest.patch) or stored.manifest.parent != tip.id:
                        break
                    noted, fresh = objects.blobs_of(
                        chain.folder, chain.blobs + blobs, stored, with_table=not patch.opening
                    )
                    await self._upload(objects.of_patch(chain.folder, stored, fresh))
            except (HomeError, OSError):
                break
            tip = added = stored.announcement
            blobs = objects.merged(blobs, noted)
        if added is None:
            return False

        def extend(head: Head) -> Head:
            own = _current(head, chain)
            longer = replace(own, last=added.version, blobs=objects.merged(own.blobs, blobs))
            return _announcing(replace(head, chains=(*head.chains[:-1], longer)), added)

        await self._commit(extend)
        self._upkeep_due.set()
        return True

    async def _begin_chain(self) -> bool:
        """From the home's newest snapshot or, for an empty mirror, its oldest."""
        later = [v for v in await asyncio.to_thread(self._snapshots) if v > self.last]
        if not later:
            return False
        await self._stop_upkeep()
        folder, first = f"pulse-{secrets.token_hex(8)}", later[-1 if self.last else 0]
        await self._commit(lambda head: replace(head, spare=(*head.spare, folder)))
        if uploaded := await self._upload_snapshot(folder, (), first):
            announcement, chain = uploaded[0], Chain(folder, (first,), first, uploaded[1])

            def begin(head: Head) -> Head:
                head = retention.within_cap(head)
                spare = tuple(each for each in head.spare if each != folder)
                return _announcing(replace(head, chains=(*head.chains, chain), spare=spare), announcement)

            await self._commit(begin)
        self._start_upkeep()
        return True

    def _start_upkeep(self) -> None:
        """It adds snapshots and deletes old versions, while patches go on."""

        async def run() -> None:
            while True:
                self._upkeep_due.clear()
                with suppress(_Reset):
                    if self.bucket.sent >= self._full_at:
                        await self._tidy()
                    await self._renew()
                await self._upkeep_due.wait()

        self._upkeep, self._full_at = asyncio.create_task(run()), 0
        self._upkeep.add_done_callback(lambda _: self._woken.set())

    async def _stop_upkeep(self) -> None:
        if upkeep := self._upkeep:
            self._upkeep = None
            upkeep.cancel()
            await asyncio.gather(upkeep, return_exceptions=True)

    async def _renew(self) -> None:
        snapshots = await asyncio.to_thread(self._snapshots)
        if not self._head.chains:
            return
        chain = self._head.chains[-1]
        version = max((v for v in snapshots if chain.snapshots[-1] < v <= chain.last), default=0)
        if not version or not (uploaded := await self._upload_snapshot(chain.folder, chain.blobs, version)):
            return

        def add(head: Head) -> Head:
            own = _current(head := retention.within_cap(head), chain)
            own = replace(
                own, snapshots=(*own.snapshots, version), blobs=objects.merged(own.blobs, uploaded[1])
            )
            return replace(head, chains=(*head.chains[:-1], own))

        await self._commit(add)
        await self._tidy()

    def _snapshots(self) -> list[int]:
        return [version for version in self._stored.snapshots() if version not in self._damaged]

    async def _upload_snapshot(
        self, folder: str, blobs: tuple[Blob, ...], version: int
    ) -> tuple[Announcement, tuple[Blob, ...]] | None:
        try:
            with ExitStack() as stack:
                stored = await asyncio.to_thread(
                    stack.enter_context, self._stored.open(version, weights=True)
                )
                blobs, fresh = objects.blobs_of(folder, blobs, stored, with_table=True)
                await self._upload(objects.of_snapshot(folder, stored, fresh))
                return stored.announcement, blobs
        except FileNotFoundError:  # it has just been renewed
            pass
        except (HomeError, OSError) as error:
            log.warning("The snapshot of version %d is not mirrored: %s", version, error)
        self._damaged.add(version)
        return None

    async def _tidy(self) -> None:
        """Only in folders that the head names, and only objects that are named as a trainer names them."""
        sizes, sent, room = dict[str, int](), self.bucket.sent, math.inf
        for folder in (folders := _folders(self._head)):
            sizes |= await self._insist(partial(self.bucket.sizes, folder))
        sizes = {name: size for name, size in sizes.items() if parse_name(name)}
        if self._head.chains:
            model = Announcement.verify(self._head.announcement, self._membership.swarm).manifest.model_bytes
            if retention.within_limit(self._head, sizes, model) != self._head:
                await self._commit(lambda head: retention.within_limit(head, sizes, model))
            room = retention.room(self._head, sizes, model)
        spare = retention.unneeded(self._head, sizes)
        for start in range(0, len(spare), _DELETED_AT_ONCE):
            await self._insist(partial(self.bucket.delete, spare[start : start + _DELETED_AT_ONCE]))
        if emptied := set(self._head.spare) & set(folders):
            await self._commit(lambda head: replace(head, spare=tuple(set(head.spare) - emptied)))
        self._full_at = sent + room

    async def _upload(self, made: objects.Objects) -> None:
        def prepare() -> tuple[str, bytes] | None:
            found = next(made, None)
            return found and (found[0], self._membership.seal(found[1], found[0].encode()))

        running: set[asyncio.Task[None]] = set()
        try:
            while sealed := await asyncio.to_thread(prepare):
                running.add(asyncio.create_task(self._insist(partial(self.bucket.put, *sealed))))
                if len(running) >= _AT_ONCE:
                    done, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                    await asyncio.gather(*done)
            await asyncio.gather(*running)
        finally:
            for task in running:
                task.cancel()

    async def _insist(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Tries until it succeeds."""
        tries, began = 0, time.monotonic()
        while True:
            try:
                result = await attempt()
            except BucketError as error:
                now, tries, self.has_tried = time.monotonic(), tries + 1, True
                self.failing_since = self.failing_since or now
                is_lasting = now - began > _QUIET_SECONDS or not self._is_claimed
                if is_lasting and now - self._said_at > _SAY_AGAIN_SECONDS:
                    self._said_at, self._is_said_down = now, True
                    log.warning(
                        "The mirror %s cannot be written to: %s. Training goes on, and it will catch up.",
                        self.bucket.url,
                        error,
                    )
                await asyncio.sleep(min(2 ** min(tries, 16) / 8, _LONGEST_WAIT))
            else:
                self.failing_since = None
                if tries and self._is_said_down:
                    self._is_said_down = False
                    log.info("The mirror %s can be written to again.", self.bucket.url)
                return result


class _Reset(Exception):
    """The mirror has lost what was being added to."""


def _folders(head: Head) -> tuple[str, ...]:
    return *(chain.folder for chain in head.chains), *head.spare


def _current(head: Head, chain: Chain) -> Chain:
    if not head.chains or head.chains[-1].folder != chain.folder:
        raise _Reset
    return head.chains[-1]


def _announcing(head: Head, announcement: Announcement) -> Head:
    return replace(head, announcement=announcement.raw, at=int(time.time()))
