"""Reads and unseals a mirror's objects. Whoever uses them checks their hashes."""

from bisect import bisect_right
from itertools import accumulate

from pulse_p2p import limits
from pulse_p2p.errors import Malformed
from pulse_p2p.mirror.bucket import Bucket, Stamp
from pulse_p2p.records import wire
from pulse_p2p.records.keys import Membership
from pulse_p2p.records.mirror import HEAD, Chain, Head, Index, Part, open_head, unseal


class Reader:
    """Its calls raise a `BucketError` or a `PeerError`."""

    def __init__(self, bucket: Bucket, membership: Membership) -> None:
        self.bucket, self._membership = bucket, membership
        self._last: tuple[Head, Stamp] | None = None

    async def head(self) -> Head:
        if found := await self.bucket.get(HEAD, limits.MAX_HEAD_BYTES, self._last[1] if self._last else None):
            self._last = open_head(found[0], self._membership), found[1]
        if self._last is None:
            raise Malformed(f"it does not send {HEAD}")
        return self._last[0]

    async def manifest(self, chain: Chain, version: int) -> bytes:
        return await self._get(chain.name(version, "manifest"), limits.MAX_MANIFEST_BYTES)

    async def blob(self, chain: Chain, key: bytes, limit: int) -> bytes:
        if (blob := next((each for each in chain.blobs if each.hash == key), None)) is None:
            raise Malformed("it lacks a layout, a table or the model's files")
        return await self._get(chain.name(blob.since, "blob", blob.number), limit)

    async def patch_part(self, chain: Chain, version: int, number: int) -> bytes:
        return await self._get(chain.name(version, "patch", number), limits.PART_BYTES)

    async def part_starts(self, chain: Chain, version: int) -> list[int]:
        """The place of the first block in each part of a snapshot."""
        index = wire.unpack(Index, await self._get(chain.name(version, "index"), limits.MAX_TABLE_BYTES))
        return list(accumulate(index.counts[:-1], initial=0))

    async def weights_part(self, chain: Chain, version: int, number: int) -> tuple[bytes, ...]:
        raw = await self._get(chain.name(version, "weights", number), limits.MAX_PART_BYTES)
        return wire.unpack(Part, raw).blocks

    async def _get(self, name: str, limit: int) -> bytes:
        found = await self.bucket.get(name, limit + limits.KIB)
        return unseal(found[0] if found else b"", name, self._membership)


def locate(starts: list[int], place: int) -> tuple[int, int]:
    """The part that has a block, and the block's place in it."""
    number = bisect_right(starts, place) - 1
    return number, place - starts[number]


def block_in(part: tuple[bytes, ...], place: int) -> bytes:
    if place >= len(part):
        raise Malformed("a snapshot lacks some of its blocks")
    return part[place]
