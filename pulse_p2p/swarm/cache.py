"""What a node holds besides its replica: manifests, blobs and recent patches. All of it is verified.

Recent patches are kept for two reasons. A neighbour that is a few versions behind needs them, and a joiner
rolls the blocks that it already has forward with them. They are dropped oldest first once they outgrow the
cache. A blob (a layout, a table or the model's files) stays for as long as a kept manifest names it.
"""

from collections.abc import Sequence

from pulse_p2p.codec import chunks
from pulse_p2p.limits import HISTORY, MAX_MANIFEST_BYTES, MAX_OLD_BLOB_BYTES, MIB, undo_bytes
from pulse_p2p.records.blobs import Ref
from pulse_p2p.records.ledger import Ledger
from pulse_p2p.records.manifest import Manifest, PatchInfo
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.swarm import bitset
from pulse_p2p.swarm.messages import Item, Kind

_VERSIONS_AHEAD = 8  # of a neighbour's own, that it is told of and offered
_UNDO_PATCHES = 8  # the values that a patch overwrites take about this many times its size
_LEAST_CACHE = 16 * MIB  # small models would otherwise keep only a patch or two


class Patch:
    def __init__(self, info: PatchInfo, table_bytes: int = 0) -> None:
        self.info = info
        self.opening = bitset.full(-(-table_bytes // info.chunk_size))  # the chunks that hold its table
        self.chunks: list[bytes | None] = [None] * info.count
        self.have = 0
        self.uploaded = 0  # bytes that neighbours have asked for
        self.skipped = 0  # chunks that a joiner has no use for

    @property
    def lacking(self) -> int:
        return bitset.full(self.info.count) & ~self.have

    @property
    def wanted(self) -> int:
        return self.lacking & ~self.skipped

    def add(self, index: int, chunk: bytes) -> None:
        self.chunks[index] = chunk
        self.have |= 1 << index


class VersionCache:
    def __init__(self, swarm: bytes, cache_bytes: int | None) -> None:
        self.ledger = Ledger(swarm)
        self.blobs: dict[bytes, bytes] = {}
        self.patches: dict[int, Patch] = {}
        self.memory = 1 << 62  # bytes that the node may use
        self.models = 1.0  # that it will hold in memory, with its engine's share
        self._cache_bytes = cache_bytes
        self._infos: dict[int, VersionInfo] = {}
        self._differing = (0, 0), 0

    def manifest(self, version: int) -> Manifest | None:
        announcement = self.ledger.get(version)
        return announcement.manifest if announcement else None

    def ahead_of(self, version: int) -> range:
        return range(version + 1, min(version + _VERSIONS_AHEAD, self.ledger.head) + 1)

    @property
    def cache_bytes(self) -> int:
        if self._cache_bytes is not None:
            return self._cache_bytes
        head = self.manifest(self.ledger.head)
        return _cache_bytes(head.model_bytes if head else 0, self.memory)

    def add(self, info: VersionInfo, patch_chunks: Sequence[bytes | None]) -> None:
        """A version that this node published or stored."""
        self.ledger.add(info.announcement)
        self.blobs |= info.blobs
        self._infos[info.version] = info
        # Another holder of the trainer's key may have taken the number first, which halts the ledger.
        if patch_chunks and self.ledger.holds(info.announcement) and (patch := self.patch(info.version)):
            for index, chunk in enumerate(patch_chunks):
                if chunk is not None:
                    patch.add(index, chunk)

    def patch(self, version: int) -> Patch | None:
        """The version's patch, started if need be; None if no manifest says that it has one."""
        if version not in self.patches and (manifest := self.manifest(version)) and manifest.patch:
            self.patches[version] = Patch(manifest.patch, manifest.table.size)
        return self.patches.get(version)

    def info(self, version: int) -> VersionInfo | None:
        if version not in self._infos and not self.lacking(version) and (found := self.ledger.get(version)):
            latest = next(reversed(self._infos.values()), None)
            self._infos[version] = VersionInfo.assemble(found, self.blobs, latest)
        return self._infos.get(version)

    def lacking(self, version: int, *, table: bool = True) -> dict[Item, int]:
        """What `info` still needs, each with the most bytes that it may have."""
        manifest = self.manifest(version)
        if manifest is None:
            return {Item(Kind.MANIFEST, each): MAX_MANIFEST_BYTES for each in self.ledger.path_to(version)}
        if manifest.table.hash not in self.blobs and (patch := self.patches.get(version)):
            blob = chunks.read(patch.chunks, patch.info.chunk_size, 0, manifest.table.size)
            if blob is not None and Ref.of(blob) == manifest.table:
                self.blobs[manifest.table.hash] = blob
        return {
            Item(Kind.BLOB, key=ref.hash): ref.size
            for ref in manifest.refs
            if ref.hash not in self.blobs and (table or ref != manifest.table)
        }

    def differing(self, old: VersionInfo, new: VersionInfo) -> int:
        """The bytes of `new`'s blocks that `old` does not have."""
        if self._differing[0] != (old.version, new.version):
            held = {(block.key, old.table.hash(place)) for place, block in enumerate(old.layout.blocks)}
            blocks = enumerate(new.layout.blocks)
            size = sum(
                block.nbytes for place, block in blocks if (block.key, new.table.hash(place)) not in held
            )
            self._differing = (old.version, new.version), size
        return self._differing[1]

    def segments(self, version: int) -> chunks.Segments | None:
        patch = self.patches.get(version)
        info = self.info(version) if patch else None
        return chunks.Segments(info, patch.chunks) if info and patch else None

    def read(self, item: Item) -> bytes | None:
        if item.kind == Kind.MANIFEST and (announcement := self.ledger.get(item.version)):
            return announcement.raw
        if item.kind == Kind.CHUNK and (patch := self.patches.get(item.version)):
            return patch.chunks[item.index] if item.index < len(patch.chunks) else None
        return self.blobs.get(item.key) if item.kind == Kind.BLOB else None

    def forget_void(self) -> None:
        ledger = self.ledger
        self._infos = {v: info for v, info in self._infos.items() if ledger.holds(info.announcement)}
        self.patches = {
            v: p for v, p in self.patches.items() if (m := self.manifest(v)) and m.patch == p.info
        }
        self._differing = (0, 0), 0

    def prune(self, current: int) -> None:
        """Forgets the oldest of what lies before the replica's version, until the rest fits the cache."""
        head, room = self.ledger.head, self.cache_bytes
        for version in sorted(self.patches, reverse=True):
            if version <= current:
                room -= self.patches[version].info.size
            if version != current and (room < 0 or version <= head - HISTORY):
                del self.patches[version]
        self.ledger.prune({current})
        # A block that is on its way to a joiner may be a few versions old, and needs its version's table.
        oldest = max(min(current, *self.patches, current - 1) - 1, head - HISTORY + 1)
        named: set[bytes] = set()
        kept, room = set(), MAX_OLD_BLOB_BYTES
        for version in sorted(
            {current, *range(oldest, head + 1)}, key=lambda v: (v < current, abs(v - current))
        ):
            manifest = self.manifest(version)
            refs = [ref for ref in (manifest.refs if manifest else ()) if ref.hash not in named]
            room -= sum(ref.size for ref in refs if ref.hash in self.blobs)
            if room >= 0 or version in (current, current + 1):
                named.update(ref.hash for ref in refs)
                kept.add(version)
        # A parsed layout is far larger than its blob, so only the current one is kept.
        layout = (own := self.manifest(current)) and own.layout
        self._infos = {
            version: info
            for version, info in self._infos.items()
            if version in kept and (info.manifest.layout == layout or version == current + 1)
        }
        self.blobs = {key: blob for key, blob in self.blobs.items() if key in named}


def memory_needed(manifest: Manifest, models: float, memory: int, cache_bytes: int | None = None) -> int:
    """For a node that holds this many models' worth, on a machine that has `memory`, above its idle size."""
    patch = manifest.patch.size if manifest.patch else 0
    cache = _cache_bytes(manifest.model_bytes, memory) if cache_bytes is None else cache_bytes
    undos = min(_UNDO_PATCHES * patch, undo_bytes(manifest.model_bytes))
    is_on_host = models >= 2  # the engine's own copy
    served = manifest.unpacked_bytes if is_on_host else manifest.engine_bytes
    weights = manifest.model_bytes + int((models - 1) * served) if models else 0  # a seed holds none
    return weights + patch + undos + cache


def _cache_bytes(model_bytes: int, memory: int) -> int:
    return max(min(model_bytes // 4, memory // 8), _LEAST_CACHE)
