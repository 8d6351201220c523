"""The patch as a swarm carries it: what changes in the block table, then its segments, cut into chunks."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate

from pulse_p2p.limits import KIB, MAX_CHUNK_BYTES, MIN_CHUNK_BYTES, SLOW_RATE
from pulse_p2p.records.blobs import hash_of
from pulse_p2p.records.layout import Block
from pulse_p2p.records.manifest import PatchInfo
from pulse_p2p.records.version import VersionInfo

# A chunk takes a few times its own sending time for each hop, so many small ones spread sooner. But each
# costs four messages and a hash in the manifest.
_FEWEST, _MOST, _LARGE = 128, 1024, 192 * KIB
_SMALL = 16 * KIB


def cut(base: bytes, opening: bytes, segments: Sequence[bytes], rate: int) -> tuple[PatchInfo, list[bytes]]:
    """The patch that these make end to end, as the manifest names it and as chunks.

    `rate` is the bytes a second that the trainer's uplink has shown, or 0.
    """
    total = sum(map(len, parts := [opening, *segments]))
    size = max(min(-(-total // _FEWEST), _LARGE), -(-total // _MOST))
    is_slow = 0 < rate < SLOW_RATE < total  # smaller patches are out too soon to show the rate
    size = min(max(size, MIN_CHUNK_BYTES if is_slow else _SMALL), MAX_CHUNK_BYTES)
    chunks = list(split(parts, size))
    return PatchInfo(base, total, size, b"".join(map(hash_of, chunks)), len(opening)), chunks


def split(parts: Iterable[bytes], size: int) -> Iterator[bytes]:
    """Cuts the concatenation of `parts` without ever building it."""
    held = bytearray()
    for part in parts:
        held += part
        while len(held) >= size:
            yield bytes(held[:size])
            del held[:size]
    if held:
        yield bytes(held)


def read(chunks: Sequence[bytes | None], size: int, start: int, stop: int) -> bytes | None:
    """A range of the patch, or None if one of its chunks is absent."""
    parts = []
    for index in range(start // size, -(-stop // size)) if stop > start else ():
        if index >= len(chunks) or (chunk := chunks[index]) is None:
            return None
        parts.append(memoryview(chunk)[max(start - index * size, 0) : stop - index * size])
    return b"".join(parts)


class Segments:
    """Finds each block's segment among a version's chunks, of which some may be absent."""

    def __init__(self, info: VersionInfo, chunks: Sequence[bytes | None]) -> None:
        self.chunks = tuple(chunks)
        self.version, self._info = info.version, info

    @cached_property
    def _starts(self) -> list[int]:
        patch, sizes = self._info.manifest.patch, self._info.table.segment_sizes
        return list(accumulate(sizes, initial=patch.size - sum(sizes) if patch else 0))

    def touching(self, indices: Iterable[int]) -> list[Block]:
        """The blocks whose segments have a part in these chunks."""
        patch, places = self._info.manifest.patch, set[int]()
        for start in (index * patch.chunk_size for index in indices) if patch else ():
            assert patch is not None
            first = max(bisect_right(self._starts, start) - 1, 0)
            places.update(range(first, bisect_left(self._starts, start + patch.chunk_size)))
        blocks = self._info.layout.blocks
        return [blocks[place] for place in sorted(places) if place < len(blocks)]

    def get(self, block: Block) -> bytes | None:
        """Empty for a block that does not change."""
        patch, place = self._info.manifest.patch, self._info.layout.index.get(block.key)
        if patch is None or place is None:
            return None
        return read(self.chunks, patch.chunk_size, self._starts[place], self._starts[place + 1])
