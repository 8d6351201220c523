"""What a node holds besides its replica: manifests, blobs and recent patches. All of it is verified.

Recent patches are kept for two reasons. A neighbour that is a few versions behind needs them, and a joiner
rolls the blocks that it already has forward with them. They are dropped oldest first once they outgrow the
cache. A blob (a layout, a table or the model's files) stays for as long as a kept manifest names it.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress

from pulse_p2p.codec import chunks
from pulse_p2p.errors import Malformed
from pulse_p2p.limits import HISTORY, MAX_MANIFEST_BYTES, MAX_OLD_BLOB_BYTES
from pulse_p2p.records import wire
from pulse_p2p.records.blobs import Ref
from pulse_p2p.records.budget import Budget
from pulse_p2p.records.ledger import Ledger
from pulse_p2p.records.manifest import Manifest, PatchInfo, Table
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.swarm import bitset
from pulse_p2p.swarm.messages import Item, Kind

_VERSIONS_AHEAD = 8  # of a neighbour's own, that it is told of and offered


class Patch:
    def __init__(self, info: PatchInfo) -> None:
        self.info = info
        self.opening = bitset.full(-(-info.opening // info.chunk_size))  # the chunks that hold it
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
        self.plan: Callable[[int], Budget] = Budget  # for a model of that size
        self._cache_bytes = cache_bytes
        self._infos: dict[int, VersionInfo] = {}
        self._differing = (0, 0), 0

    def manifest(self, version: int) -> Manifest | None:
        announcement = self.ledger.get(version)
        return announcement.manifest if announcement else None

    def ahead_of(self, version: int) -> range:
        return range(version + 1, min(version + _VERSIONS_AHEAD, self.ledger.head) + 1)

    @property
    def budget(self) -> Budget:
        head = self.manifest(self.ledger.head)
        return self.plan(head.model_bytes if head else 0)

    @property
    def cache_bytes(self) -> int:
        return self.budget.cache if self._cache_bytes is None else self._cache_bytes

    def patch_of(self, manifest: Manifest | None) -> PatchInfo | None:
        """Unless it is too large for this node to hold."""
        if manifest and manifest.patch and manifest.patch.size <= self.plan(manifest.model_bytes).patch:
            return manifest.patch
        return None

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
        """The version's patch, started if need be; None if it has none that this node takes."""
        if version not in self.patches and (info := self.patch_of(self.manifest(version))):
            self.patches[version] = Patch(info)
        return self.patches.get(version)

    def info(self, version: int) -> VersionInfo | None:
        if version not in self._infos and not self.lacking(version) and (found := self.ledger.get(version)):
            latest = next(reversed(self._infos.values()), None)
            self._infos[version] = VersionInfo.assemble(found, self.blobs, latest)
        return self._infos.get(version)

    def lacking(self, version: int, *, table: bool = True) -> dict[Item, int]:
        """What `info` still needs, each with the most bytes that it may have.

        Without `table`, that is left out if the patch's opening will give it.
        """
        manifest = self.manifest(version)
        if manifest is None:
            return {Item(Kind.MANIFEST, each): MAX_MANIFEST_BYTES for each in self.ledger.path_to(version)}
        if manifest.table.hash not in self.blobs:
            table |= not self._derive_table(manifest)
        return {
            Item(Kind.BLOB, key=ref.hash): ref.size
            for ref in manifest.refs
            if ref.hash not in self.blobs and (table or ref != manifest.table)
        }

    def _derive_table(self, manifest: Manifest) -> bool:
        """If the opening and the table before it are here. False if the patch has no opening to wait for."""
        if not (manifest.patch and manifest.patch.opening):
            return False
        patch, before = self.patches.get(manifest.version), self.manifest(manifest.version - 1)
        if (
            patch
            and before
            and not patch.opening & ~patch.have
            and (blob := self.blobs.get(before.table.hash))
        ):
            opening = chunks.read(patch.chunks, patch.info.chunk_size, 0, patch.info.opening)
            with suppress(Malformed):  # the table is then fetched once the patch is overdue
                if Ref.of(table := wire.unpack(Table, blob).followed_by(opening or b"")) == manifest.table:
                    self.blobs[manifest.table.hash] = table
        return True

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
