"""The signed record of a version, and the chain of keys behind it.

The swarm's id is the hash of a genesis record, which names the owner's key. The owner signs a grant, which
names the trainer's key. The trainer signs manifests. An announcement carries all three, so it can be checked
with nothing but the id.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Annotated

from pulse_p2p import limits
from pulse_p2p.errors import Malformed, NeedsUpgrade, NewerFormat, Untrusted
from pulse_p2p.records import blobs, wire
from pulse_p2p.records.blobs import Ref
from pulse_p2p.records.keys import Signed, SigningKey
from pulse_p2p.records.layout import Layout
from pulse_p2p.records.run import Run, model_words
from pulse_p2p.records.wire import Hash, Length
from pulse_p2p.text import plain

FORMAT = 1
MANIFEST_FORMAT = 3  # the first has no protocol, and the patches of the first two have no opening
_HASH_BYTES = 32


@dataclass(frozen=True)
class Genesis:
    format: int
    owner: Hash
    name: Annotated[str, Length(limits.MAX_NAME)]
    nonce: Annotated[bytes, Length(32)]


@dataclass(frozen=True)
class Grant:
    format: int
    swarm: Hash
    epoch: int
    trainer: Hash
    first_version: int = 1  # above every number that the owner knew of
    last_version: int = 0  # of the epochs before; their later manifests are void
    last_id: Hash | None = None

    def __post_init__(self) -> None:
        if self.epoch < 1 or self.last_version >= self.first_version:
            raise Malformed("the grant's epoch or versions are out of order")


@dataclass(frozen=True)
class PatchInfo:
    base: Hash  # the digest of the weights that it applies to
    size: int
    chunk_size: int
    chunk_hashes: Annotated[bytes, Length(_HASH_BYTES * limits.MAX_CHUNKS, _HASH_BYTES)]
    opening: int = 0  # the size of the `Opening` that it begins with, if it has one

    def __post_init__(self) -> None:
        if not limits.MIN_CHUNK_BYTES <= self.chunk_size <= limits.MAX_CHUNK_BYTES:
            raise Malformed("the manifest's chunk size is out of range")
        if len(self.chunk_hashes) != _HASH_BYTES * self.count:
            raise Malformed("the manifest does not have one hash for each chunk")

    @property
    def count(self) -> int:
        return -(-self.size // self.chunk_size)

    def chunk(self, index: int) -> Ref:
        size = min(self.chunk_size, self.size - index * self.chunk_size)
        return Ref(self.chunk_hashes[_HASH_BYTES * index : _HASH_BYTES * (index + 1)], size)


@dataclass(frozen=True)
class Manifest:
    format: int
    swarm: Hash
    epoch: int
    version: int
    step: int | None  # the trainer's own count
    line: int  # goes up when the step goes back
    parent: Hash | None  # the id of the announcement before
    digest: Hash
    model_bytes: int
    changed: int  # elements that differ from the patch's base
    layout: Ref
    table: Ref
    files: Ref | None
    patch: PatchInfo | None
    origin: Ref | None = None  # the block hashes of version 1
    served_bytes: int | None = None  # on the 8-bit grid, the size in an engine
    run: Run = Run()  # noqa: RUF009 - it is frozen
    protocol: int = 1  # that the trainer spoke

    def __post_init__(self) -> None:
        if self.version < 1:
            raise Malformed("versions count from 1")
        if (
            self.layout.size > limits.MAX_LAYOUT_BYTES
            or self.table.size > limits.MAX_TABLE_BYTES
            or (self.origin is not None and self.origin.size > limits.MAX_TABLE_BYTES)
            or (self.files is not None and self.files.size > limits.MAX_FILES_BYTES)
        ):
            raise Malformed("the manifest names a layout, table or files that are too large")
        # A segment is at most 64 bytes larger than its block, and the table has 32 for each.
        if self.patch and self.patch.size > self.model_bytes + 3 * self.table.size:
            raise Malformed("the manifest's patch is larger than its weights")

    @property
    def refs(self) -> list[Ref]:
        return [ref for ref in (self.layout, self.table, self.files, self.origin) if ref]

    @property
    def engine_bytes(self) -> int:
        return self.served_bytes or self.model_bytes

    @property
    def unpacked_bytes(self) -> int:
        """In the transformers engine, which holds a quantised checkpoint as floats."""
        return max(self.run.unpacked_bytes, self.engine_bytes)

    @property
    def is_finished(self) -> bool:
        return self.run.is_finished

    @property
    def model_words(self) -> str:
        words = model_words(self.run.family, self.run.weights, self.model_bytes)
        return f"{words}, rounded to 8 bits" if self.served_bytes else words

    @property
    def about(self) -> str:
        return plain(self.run.about, limits.MAX_ABOUT)

    def has_reached(self, step: int) -> bool:
        return self.step is not None and self.step >= step


@dataclass(frozen=True)
class Opening:
    """What a table has for the blocks that have changed. The table before it gives the rest."""

    gaps: tuple[int, ...]  # how many blocks before each have not
    segment_sizes: tuple[int, ...]
    hashes: bytes


@dataclass(frozen=True)
class Table:
    """A version's BLAKE3 hash of each block and, if it has a patch, the size of each segment.

    The segments end the patch. That of a block which has not changed is empty.
    """

    format: int
    hashes: bytes
    segment_sizes: tuple[int, ...]

    @classmethod
    def from_blob(cls, blob: bytes, manifest: Manifest, layout: Layout) -> "Table":
        table = wire.unpack(cls, blob, format=FORMAT)
        blocks, sizes = len(layout.blocks), table.segment_sizes
        if len(table.hashes) != _HASH_BYTES * blocks or layout.digest(table.hashes) != manifest.digest:
            raise Malformed("the block table does not match the manifest's digest")
        if manifest.patch and (
            len(sizes) != blocks
            or manifest.patch.opening + sum(sizes) > manifest.patch.size
            or max(sizes, default=0) > limits.MAX_SEGMENT_BYTES
        ):
            raise Malformed("the block table does not match the manifest's patch")
        return table

    def hash(self, place: int) -> bytes:
        return self.hashes[_HASH_BYTES * place : _HASH_BYTES * (place + 1)]

    def opening(self) -> bytes:
        places = [place for place, size in enumerate(self.segment_sizes) if size]
        gaps = tuple(place - before - 1 for before, place in pairwise([-1, *places]))
        sizes = tuple(filter(None, self.segment_sizes))
        return wire.pack(Opening(gaps, sizes, b"".join(map(self.hash, places))))

    def followed_by(self, raw: bytes) -> bytes:
        """The blob of the table that has this opening. The caller checks its hash."""
        opening, hashes = wire.unpack(Opening, raw), bytearray(self.hashes)
        sizes, place = [0] * (len(hashes) // _HASH_BYTES), -1
        if not len(opening.gaps) == len(opening.segment_sizes) <= len(sizes) - sum(opening.gaps):
            raise Malformed("a patch's opening does not fit the table before it")
        for number, (gap, size) in enumerate(zip(opening.gaps, opening.segment_sizes, strict=True)):
            sizes[place := place + gap + 1] = size
            own = opening.hashes[_HASH_BYTES * number : _HASH_BYTES * (number + 1)]
            hashes[_HASH_BYTES * place : _HASH_BYTES * (place + 1)] = own
        return wire.pack(Table(FORMAT, bytes(hashes), tuple(sizes)))


@dataclass(frozen=True)
class Credentials:
    """Shows which key may sign a swarm's manifests."""

    genesis: Annotated[bytes, Length(limits.KIB)]
    grant: Signed

    @classmethod
    def found(cls, owner: SigningKey, trainer: SigningKey, name: str, nonce: bytes) -> "Credentials":
        genesis = wire.pack(Genesis(FORMAT, owner.public, name, nonce))
        grant = Grant(FORMAT, blobs.hash_of(genesis), 1, trainer.public)
        return cls(genesis, owner.sign("grant", wire.pack(grant)))

    def granting(self, owner: SigningKey, grant: Grant) -> "Credentials":
        return Credentials(self.genesis, owner.sign("grant", wire.pack(grant)))

    @property
    def swarm(self) -> bytes:
        return blobs.hash_of(self.genesis)

    def verify(self, swarm: bytes) -> tuple[Genesis, Grant]:
        if self.swarm != swarm:
            raise Untrusted("the manifest belongs to another swarm")
        genesis = wire.unpack(Genesis, self.genesis, format=FORMAT)
        grant = wire.unpack(Grant, self.grant.open(genesis.owner, "grant"), format=FORMAT)
        if grant.swarm != swarm:
            raise Untrusted("the grant belongs to another swarm")
        return genesis, grant

    def announce(self, trainer: SigningKey, manifest: Manifest) -> "Announcement":
        signed = trainer.sign("manifest", wire.pack(manifest))
        return Announcement.verify(wire.pack(_Envelope(FORMAT, self, signed)), self.swarm)


@dataclass(frozen=True)
class _Envelope:
    format: int
    credentials: Credentials
    manifest: Signed


@dataclass(frozen=True)
class Announcement:
    """A manifest whose signatures hold. `verify` is the only way to get one."""

    raw: bytes
    swarm_name: str
    manifest: Manifest
    credentials: Credentials
    grant: Grant

    @classmethod
    def verify(cls, raw: bytes, swarm: bytes) -> "Announcement":
        if len(raw) > limits.MAX_MANIFEST_BYTES:
            raise Malformed("the manifest is too large")
        # The envelope is not signed, so its format counts only after those of the records inside it.
        try:
            envelope = wire.unpack(_Envelope, raw)
        except Malformed:
            wire.unpack(_Envelope, raw, format=FORMAT)
            raise
        epoch = math.inf
        try:
            genesis, grant = envelope.credentials.verify(swarm)
            epoch = grant.epoch
            body = envelope.manifest.open(grant.trainer, "manifest")
            manifest = wire.unpack(Manifest, body, format=MANIFEST_FORMAT, oldest=FORMAT)
            if manifest.protocol > wire.PROTOCOL:
                raise NewerFormat(wire.other_protocol(manifest.protocol))
        except NewerFormat as cause:
            words = f"The trainer runs a later release: {cause}, and start again. Nothing is lost."
            error = NeedsUpgrade(words)
            error.epoch = epoch
            raise error from None
        wire.check_format("an announcement", envelope.format, FORMAT)
        if manifest.swarm != swarm or manifest.epoch != grant.epoch or manifest.version < grant.first_version:
            raise Untrusted("the manifest is not covered by its grant")
        return cls(raw, genesis.name, manifest, envelope.credentials, grant)

    @cached_property
    def id(self) -> bytes:
        """Hashes the signed bytes alone: anyone can re-encode the envelope around them."""
        return blobs.hash_of(wire.unpack(_Envelope, self.raw).manifest.body)

    @property
    def version(self) -> int:
        return self.manifest.version

    @property
    def order(self) -> tuple[int, int]:
        return self.manifest.epoch, self.manifest.version
