"""Cuts a stored version into the objects that a mirror has of it, each with its name."""

from collections.abc import Iterator
from dataclasses import replace

from pulse_p2p import limits
from pulse_p2p.codec import planes
from pulse_p2p.records import wire
from pulse_p2p.records.mirror import Blob, Index, Part, chunks_in_part, object_name
from pulse_p2p.store.stored import StoredVersion

Objects = Iterator[tuple[str, bytes]]


def merged(known: tuple[Blob, ...], used: tuple[Blob, ...]) -> tuple[Blob, ...]:
    """Each with the latest version that needs it."""
    return tuple({(b.since, b.number): b for b in sorted((*known, *used), key=lambda b: b.until)}.values())


def blobs_of(
    folder: str, known: tuple[Blob, ...], stored: StoredVersion, *, with_table: bool
) -> tuple[tuple[Blob, ...], list[tuple[str, bytes]]]:
    """The blobs that this version needs, and the objects of those that are not `known`."""
    manifest, used, fresh = stored.manifest, [], []
    for number, ref in enumerate(manifest.refs):
        if with_table or ref != manifest.table:
            # One that the version before did not need may be on its way out.
            same = (blob for blob in known if blob.hash == ref.hash and blob.until >= manifest.version - 1)
            if (blob := next(same, None)) is None:
                blob = Blob(ref.hash, manifest.version, number, manifest.version)
                fresh.append((object_name(folder, blob.since, "blob", number), ref.hash))
            used.append(replace(blob, until=max(blob.until, manifest.version)))
    return tuple(used), fresh


def _records(folder: str, stored: StoredVersion, blobs: list[tuple[str, bytes]]) -> Objects:
    yield object_name(folder, stored.manifest.version, "manifest"), stored.announcement.raw
    for name, key in blobs:
        yield name, stored.blob(key)


def of_patch(folder: str, stored: StoredVersion, blobs: list[tuple[str, bytes]]) -> Objects:
    patch = stored.manifest.patch
    assert patch is not None
    for number, first in enumerate(range(0, patch.count, count := chunks_in_part(patch))):
        part = b"".join(map(stored.chunk, range(first, min(first + count, patch.count))))
        yield object_name(folder, stored.manifest.version, "patch", number), part
    yield from _records(folder, stored, blobs)


def of_snapshot(folder: str, stored: StoredVersion, blobs: list[tuple[str, bytes]]) -> Objects:
    version, blocks, counts = stored.manifest.version, stored.layout.blocks, list[int]()
    packed, held = [], 0
    for place, block in enumerate(blocks):
        packed.append(planes.pack(stored.checked(block)))
        held += len(packed[-1]) + 8
        if held >= limits.PART_BYTES or place == len(blocks) - 1:
            yield object_name(folder, version, "weights", len(counts)), wire.pack(Part(tuple(packed)))
            counts, packed, held = [*counts, len(packed)], [], 0
    yield object_name(folder, version, "index"), wire.pack(Index(tuple(counts)))
    yield from _records(folder, stored, blobs)
