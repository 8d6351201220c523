"""Lists and rebuilds the versions in a mirror, for callers that are not asynchronous."""

import asyncio
import os
import tempfile
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np

from pulse_p2p.codec import planes
from pulse_p2p.codec.change import bits_dtype
from pulse_p2p.errors import Malformed, NetworkError, PeerError, Untrusted
from pulse_p2p.limits import MAX_MIRRORED_VERSIONS
from pulse_p2p.mirror.bucket import Absent, Bucket, BucketError, Denied
from pulse_p2p.mirror.reader import Reader, block_in, locate
from pulse_p2p.net.loop import Background
from pulse_p2p.records.blobs import Ref
from pulse_p2p.records.invite import Invite
from pulse_p2p.records.layout import Block, Layout
from pulse_p2p.records.manifest import Announcement, Manifest, Table
from pulse_p2p.records.mirror import Chain, Head, chunks_in_part
from pulse_p2p.store.stored import choose
from pulse_p2p.weights.rebuilt import Rebuilt

T = TypeVar("T")

_AT_ONCE, _TRIES = 8, 4
_PARTS_AHEAD, _KEPT_PARTS = 4, 16


class Mirrored(AbstractContextManager["Mirrored"]):
    def __init__(self, url: str, invite: Invite, scratch: Path | None = None) -> None:
        """`scratch` is a folder with room for the patches."""
        self._reader, self._swarm, self._scratch = (
            Reader(Bucket(url), invite.membership),
            invite.swarm,
            scratch,
        )
        self.where = f"the mirror {self._reader.bucket.url}"
        self._loop, self._turns = Background("pulse-mirror"), asyncio.Semaphore(_AT_ONCE)
        self._parts: dict[int, asyncio.Task[tuple[bytes, ...]]] = {}

    def __exit__(self, *_: object) -> None:
        async def cancel() -> None:
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()

        self._loop.submit(cancel()).result()
        self._loop.close()

    def newest(self) -> Manifest | None:
        async def read() -> Manifest | None:
            head = await self._head()
            return Announcement.verify(head.announcement, self._swarm).manifest if head.chains else None

        return self._run(read())

    def manifests(self) -> list[Manifest]:
        async def read() -> list[Manifest]:
            chains = (await self._head()).chains
            return [
                each.manifest for chain in chains for each in await self._announced(chain, chain.versions)
            ]

        return self._run(read())

    @contextmanager
    def rebuild(self, version: int | None) -> Iterator[Rebuilt]:
        with tempfile.TemporaryFile(dir=self._scratch) as file:
            yield self._run(self._rebuild(version, file))

    async def _rebuild(self, wanted: int | None, file: BinaryIO) -> Rebuilt:
        chains = (await self._head()).chains
        version = choose(wanted, [each for chain in chains for each in chain.versions], self.where)
        chain = next(each for each in chains if version in each.versions)
        first = max(each for each in chain.snapshots if each <= version)
        base, *later = [each.manifest for each in await self._announced(chain, range(first, version + 1))]
        layouts = {
            ref: Layout.from_blob(await self._blob(chain, ref)) for ref in {m.layout for m in (base, *later)}
        }
        table = Table.from_blob(await self._blob(chain, base.table), base, layouts[base.layout])
        ends = list(accumulate((each.patch.size if each.patch else 0 for each in later), initial=0))
        await asyncio.gather(
            *(self._download(chain, m, file, at) for m, at in zip(later, ends, strict=False))
        )
        patches = []
        for manifest, start, end in zip(later, ends, ends[1:], strict=False):
            if opening := manifest.patch and manifest.patch.opening:
                blob = table.followed_by(os.pread(file.fileno(), opening, start))
            else:
                blob = await self._blob(chain, manifest.table)
            table = Table.from_blob(_sound(blob, manifest.table), manifest, layouts[manifest.layout])
            patches.append(_segments(file, end, table, layouts[manifest.layout]))
        starts, index = (
            await self._insist(lambda: self._reader.part_starts(chain, first)),
            layouts[base.layout].index,
        )

        def snapshot(block: Block) -> np.ndarray:
            if block.key not in index:
                raise Malformed("a patch does not fit its snapshot")
            packed = self._run(self._block(chain, first, starts, index[block.key]))
            return planes.unpack(memoryview(packed), block.count, bits_dtype(block.tensor.width))

        own, self._parts = [base, *later][-1], {}
        files = await self._blob(chain, own.files) if own.files else b""
        return Rebuilt(own, layouts[own.layout], files, snapshot, patches, self.where)

    async def _head(self) -> Head:
        head = await self._insist(self._reader.head)
        if sum(len(chain.versions) for chain in head.chains) > MAX_MIRRORED_VERSIONS:
            raise Malformed(f"it names over {MAX_MIRRORED_VERSIONS:,} versions")
        return head

    async def _announced(self, chain: Chain, versions: range) -> list[Announcement]:
        async def read(version: int) -> Announcement:
            raw = await self._insist(lambda: self._reader.manifest(chain, version))
            if (announcement := Announcement.verify(raw, self._swarm)).version != version:
                raise Untrusted(f"the manifest of version {version} is that of another")
            return announcement

        return await asyncio.gather(*map(read, versions))

    async def _blob(self, chain: Chain, ref: Ref) -> bytes:
        return _sound(await self._insist(lambda: self._reader.blob(chain, ref.hash, ref.size)), ref)

    async def _download(self, chain: Chain, manifest: Manifest, file: BinaryIO, start: int) -> None:
        if (patch := manifest.patch) is None:
            raise Malformed(f"version {manifest.version} has no patch")

        async def part(number: int) -> None:
            data = await self._insist(lambda: self._reader.patch_part(chain, manifest.version, number))
            os.pwrite(file.fileno(), data[: min(step, patch.size - number * step)], start + number * step)

        step = chunks_in_part(patch) * patch.chunk_size
        await asyncio.gather(*map(part, range(-(-patch.size // step))))

    async def _block(self, chain: Chain, version: int, starts: list[int], place: int) -> bytes:
        """Blocks are mostly read in order, so the next few parts are fetched too."""

        async def fetch(number: int) -> tuple[bytes, ...]:
            return await self._insist(lambda: self._reader.weights_part(chain, version, number))

        number, inside = locate(starts, place)
        for each in range(number, min(number + _PARTS_AHEAD + 1, len(starts))):
            if each not in self._parts:
                self._parts[each] = asyncio.create_task(fetch(each))
                self._parts[each].add_done_callback(_hush)
            self._parts[each] = self._parts.pop(each)  # the latest to be used
        part, self._parts = self._parts[number], dict(list(self._parts.items())[-_KEPT_PARTS:])
        return block_in(await part, inside)

    async def _insist(self, attempt: Callable[[], Coroutine[Any, Any, T]]) -> T:
        async with self._turns:
            for tries in range(1, _TRIES):
                try:
                    return await attempt()
                except (Absent, Denied):
                    raise
                except BucketError:
                    await asyncio.sleep(tries / 4)
            return await attempt()

    def _run(self, routine: Coroutine[Any, Any, T]) -> T:
        try:
            return self._loop.submit(routine).result()
        except (BucketError, PeerError) as error:
            remedy = "" if ";" in str(error) else " Check it, and try again."
            raise NetworkError(
                f"The mirror {self._reader.bucket.url} cannot be read: {error}.{remedy}"
            ) from None


def _hush(task: asyncio.Task[Any]) -> None:
    """A part that was fetched ahead may fail with nobody waiting for it."""
    if not task.cancelled():
        task.exception()


def _sound(blob: bytes, ref: Ref) -> bytes:
    if Ref.of(blob) != ref:
        raise Untrusted("a layout, table or file fails its hash")
    return blob


def _segments(file: BinaryIO, end: int, table: Table, layout: Layout) -> Callable[[Block], bytes]:
    starts = np.cumsum([end - sum(table.segment_sizes), *table.segment_sizes])

    def read(block: Block) -> bytes:
        if (place := layout.index.get(block.key)) is None:
            return b""
        return os.pread(file.fileno(), int(starts[place + 1] - starts[place]), int(starts[place]))

    return read
