"""Decides whom to ask for what: the oldest version first, the rarest first within it, the trainer last."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from random import Random

from pulse_p2p.limits import BLOCK_BYTES, MAX_BLOCK_BYTES_COMING, MAX_SEGMENT_BYTES
from pulse_p2p.protocol import bitset
from pulse_p2p.protocol.commands import Send
from pulse_p2p.protocol.library import Library
from pulse_p2p.protocol.messages import Item, Kind
from pulse_p2p.protocol.neighbour import Neighbour
from pulse_p2p.records.version import VersionInfo

_PACKING_BYTES = MAX_SEGMENT_BYTES - BLOCK_BYTES


@dataclass
class Wants:
    records: dict[Item, int] = field(default_factory=dict)  # manifests and blobs, with their size limits
    patches: list[int] = field(default_factory=list)
    overdue: int = 0  # a version whose chunks are asked of all who should have them, offered or not
    info: VersionInfo | None = None  # the version whose layout `blocks` counts in
    blocks: int = 0
    oldest_block: int = 0  # a block from before this version could not be rolled forward
    waiting_bytes: int = 0  # of blocks that have arrived and are not in the replica yet


class Picker:
    def __init__(self, library: Library, random: Random) -> None:
        self._library = library
        self._random = random

    def pick(self, wants: Wants, neighbours: list[Neighbour], now: float) -> Iterator[Send]:
        if not (wants.records or wants.patches or wants.blocks):
            return
        asked = [download for n in neighbours for download in n.downloads.open.values()]
        items = {download.item for download in asked}
        order = sorted(neighbours, key=lambda n: (n.is_trainer, len(n.downloads.open), self._random.random()))
        yield from self._records(wants, items, order, now)
        for version in wants.patches:
            if not any(n.downloads.has_room(Kind.CHUNK) for n in order):
                break
            yield from self._chunks(version, version == wants.overdue, items, order, now)
        if wants.info and wants.blocks:
            coming = sum(download.limit for download in asked if download.item.kind == Kind.BLOCK)
            room = MAX_BLOCK_BYTES_COMING - wants.waiting_bytes - coming
            yield from self._blocks(wants, wants.info, room, items, order, now)

    def _records(self, wants: Wants, asked: set[Item], order: list[Neighbour], now: float) -> Iterator[Send]:
        for item, limit in wants.records.items():
            if item not in asked:
                willing = [n for n in order if n.version and item not in n.downloads.refused(now)]
                if chosen := next((n for n in willing if n.downloads.has_room(Kind.BLOB)), None):
                    yield Send(chosen.id, chosen.downloads.ask(item, limit, now))

    def _chunks(
        self, version: int, overdue: bool, asked: set[Item], order: list[Neighbour], now: float
    ) -> Iterator[Send]:
        patch = self._library.patch(version)
        if patch is None:
            return
        wanted = patch.lacking & ~_chunks_among(asked, version)
        offers = [n.chunks.get(version, 0) for n in order]
        for neighbour, offer in zip(order, offers, strict=True):
            if overdue and neighbour.version >= version:
                offer = wanted
            offer &= ~_chunks_among(neighbour.downloads.refused(now), version)
            while wanted & offer and neighbour.downloads.has_room(Kind.CHUNK):
                index = bitset.rarest(wanted & offer, offers, self._random)
                wanted &= ~(1 << index)
                item = Item(Kind.CHUNK, version, index)
                yield Send(neighbour.id, neighbour.downloads.ask(item, patch.info.chunk(index).size, now))

    def _blocks(
        self, wants: Wants, info: VersionInfo, room: int, asked: set[Item], order: list[Neighbour], now: float
    ) -> Iterator[Send]:
        wanted = wants.blocks & ~_blocks_among(asked, info)
        offers = [self._blocks_offered(n, wants.oldest_block, info, now) for n in order]
        asking = True
        while asking:  # one each in turn, so that the room is shared
            asking = False
            for neighbour, offer in zip(order, offers, strict=True):
                if room > 0 and wanted & offer and neighbour.downloads.has_room(Kind.BLOCK):
                    place = bitset.rarest(wanted & offer, offers, self._random)
                    block, wanted, asking = info.layout.blocks[place], wanted & ~(1 << place), True
                    room -= block.nbytes
                    request = neighbour.downloads.ask(
                        Item(Kind.BLOCK, key=block.key), block.nbytes + _PACKING_BYTES, now
                    )
                    yield Send(neighbour.id, request)

    def _blocks_offered(self, neighbour: Neighbour, oldest: int, info: VersionInfo, now: float) -> int:
        if neighbour.version < oldest:
            return 0
        offer = bitset.full(len(info.layout.blocks)) & ~_blocks_among(neighbour.downloads.refused(now), info)
        if neighbour.whole:
            return offer
        theirs = self._library.manifest(neighbour.version)
        return offer & ~neighbour.missing if theirs and theirs.layout == info.manifest.layout else 0


def _chunks_among(items: Iterable[Item], version: int) -> int:
    return bitset.of(item.index for item in items if item.kind == Kind.CHUNK and item.version == version)


def _blocks_among(items: Iterable[Item], info: VersionInfo) -> int:
    index = info.layout.index
    return bitset.of(index[item.key] for item in items if item.kind == Kind.BLOCK and item.key in index)
