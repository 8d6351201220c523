"""The weights on disk: one snapshot, and the patches since.

Patching a file in place would rewrite every page of it for each version. Here a version costs its patch, and
the snapshot is renewed rarely. A version's file is written last, so a crash leaves the one before intact.
Nothing read back is trusted: manifests are verified again, and chunks, blobs and blocks are hashed.
"""

import logging
import os
import re
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Protocol

from pulse_p2p.checkpoints import atomic
from pulse_p2p.checkpoints.export import SafetensorsWriter, safetensors_places
from pulse_p2p.checkpoints.source import Source
from pulse_p2p.codec import pool
from pulse_p2p.errors import HomeError, Malformed, NeedsUpgrade, NewerFormat, NoRoom, PeerError
from pulse_p2p.limits import KIB, MAX_MANIFEST_BYTES
from pulse_p2p.records import wire
from pulse_p2p.records.blobs import Ref
from pulse_p2p.records.budget import Budget
from pulse_p2p.records.layout import Block, Layout, TensorSpec
from pulse_p2p.records.manifest import Announcement
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.text import size
from pulse_p2p.weights.replica import Replica
from pulse_p2p.weights.shelf import CROWDED, Shelf

log = logging.getLogger(__name__)

FORMAT = 1
ORIGIN = "origin.safetensors"
_MOST_PATCHES = 250  # each is replayed at start-up; all of them fit the ledger's history
_OTHER_BYTES = 64 * KIB  # the home folder's keys and addresses
_ORIGIN_MODELS = 3.6  # the origin, the snapshot, its patches and the next snapshot
_VERSION_FILE = re.compile(r"(\d+)\.version")
_SNAPSHOT_FILE = re.compile(r"(\d+)\.safetensors")

Chunks = Sequence[bytes | None]


@dataclass(frozen=True)
class _Head:
    format: int
    raw: bytes  # the announcement


class Keeper(Protocol):
    """Keeps what an archive drops, in the room that the archive does not need."""

    used: int

    def take(self, paths: Iterable[Path]) -> None: ...
    def fit(self, room: int, model_bytes: int) -> None: ...


class Archive:
    def __init__(
        self, folder: Path, swarm: bytes, *, keeps_origin: bool = False, quota: int | None = None
    ) -> None:
        self.origin = folder / ORIGIN  # the snapshot of version 1, which shortcuts start from
        self.aside = 0  # bytes of the quota that others may use
        self.shelf = Shelf(folder)  # of a replica on disk, which reads from the snapshot
        self.past: Keeper | None = None
        self.on_renewed: Callable[[], None] = lambda: None  # on the thread that has written the snapshot
        self._keeps_origin = keeps_origin
        self._folder, self._quota = folder, quota
        self._swarm = swarm
        self._stored: set[Ref] = set()  # blobs that this run has written, and so knows to be sound
        self.is_renewal_due = False
        self._later: set[Ref] | None = None  # during a renewal, the blobs of its version and those after it
        self._lock = threading.Lock()
        folder.mkdir(exist_ok=True)
        for leftover in folder.glob(f"{atomic.TEMPORARY}*"):
            leftover.unlink()

    @property
    def newest(self) -> int:
        """The highest version that has a file, readable or not."""
        return max(self._numbered(_VERSION_FILE), default=0)

    def snapshot(self) -> tuple[int, Path] | None:
        snapshots = self._numbered(_SNAPSHOT_FILE)
        version = max(snapshots.keys() & self._numbered(_VERSION_FILE).keys(), default=0)
        return (version, snapshots[version]) if version else None

    def load_snapshot(self, info: VersionInfo, replica: Replica) -> None:
        """The signed layout says where each block lies, so damage to the file's header costs nothing."""
        replica.reshape(info.layout)
        offsets = self._lean(info)
        if replica.budget.is_on_disk:
            for block in info.layout.blocks:
                self.shelf.adopt(block)
                replica.versions[block.key] = info.version
            return
        with (self._folder / f"{info.version}.safetensors").open("rb") as file:

            def load(block: Block) -> None:
                with replica.writing(block, info.version) as bits:
                    os.preadv(file.fileno(), [bits.data], offsets[block.key])

            pool.run(load, info.layout.blocks, None)

    def _lean(self, info: VersionInfo) -> dict[bytes, int]:
        """Has the shelf read from this version's snapshot. Returns where each block lies in it."""
        offsets = block_offsets(info.layout)
        self.shelf.lean_on(self._folder / f"{info.version}.safetensors", offsets)
        return offsets

    def versions(self) -> Iterator[tuple[VersionInfo, Chunks]]:
        """Each readable version in order, with the chunks that pass their hashes."""
        info = None
        for _, path in sorted(self._numbered(_VERSION_FILE).items()):
            try:
                info, chunks = self._read(path, info)
            except (NewerFormat, NeedsUpgrade) as error:
                raise HomeError(f"{path} cannot be read: {error.__context__ or error}.") from None
            except (PeerError, OSError) as error:
                log.warning("Ignoring %s, which is damaged: %s", path, error)
            else:
                yield info, chunks

    def save(self, info: VersionInfo, chunks: Chunks, weights: Source, *, by_patch: bool) -> None:
        """Stores a whole version. `by_patch` says that its patch leads to it from the last one saved."""
        if by_patch and self.save_patch(info, chunks):
            if self.is_renewal_due:
                self.renew(info, weights)
            return
        self.fit_past(info, self.least_room(info) + self._record_bytes(info, chunks))
        chunks = self._make_room(info, chunks)
        with atomic.replacing(snapshot := self._folder / f"{info.version}.safetensors") as file:
            SafetensorsWriter({file: _stored_specs(info)}).write_all(weights)
        has_room = self._quota is None or self._quota >= _ORIGIN_MODELS * self.least_room(info)
        if self._keeps_origin and info.version == 1 and has_room:
            atomic.duplicate(snapshot, self.origin)
        self.save_records(info, chunks)
        self.prune(info)
        self.fit_past(info)
        self._lean(info)

    def save_patch(self, info: VersionInfo, chunks: Chunks) -> bool:
        """Unless there is no room for it, and for a snapshot that is then due. It may run beside `renew`."""
        with self._lock:
            is_due = self._later is None and self._snapshot_is_due(info)
            needed = self._record_bytes(info, chunks) + is_due * self.least_room(info)
            if self.snapshot() is None or needed > self._room():
                return False
            self.fit_past(info, needed)
            # A crash may have left one of other weights under this number.
            (self._folder / f"{info.version}.safetensors").unlink(missing_ok=True)
            self.save_records(info, chunks)
            self.is_renewal_due = is_due
            if is_due or self._later is not None:
                self._later = {*(self._later or ()), *info.manifest.refs}
            return True

    def renew(self, info: VersionInfo, weights: Source) -> None:
        """Writes the snapshot that `save_patch` has found due, on one thread, and drops all before it."""
        try:
            with ExitStack() as stack:
                for old in self._numbered(_SNAPSHOT_FILE).values():  # so its space is freed outside the lock
                    stack.enter_context(old.open("rb"))
                with atomic.replacing(self._folder / f"{info.version}.safetensors") as file:
                    SafetensorsWriter({file: _stored_specs(info)}).write_all(weights, threads=1)
                    os.fsync(file.fileno())
                    stack.enter_context(self._lock)
                self._remove(lambda version: version < info.version, self._later or ())
                self.fit_past(info)
            self._lean(info)
        finally:
            self._later = None
        self.on_renewed()

    def fit_past(self, info: VersionInfo, needed: int = 0) -> None:
        """Before `needed` more bytes are written."""
        if self.past:
            self.past.fit(self._room() - needed, info.layout.nbytes)

    def used(self) -> int:
        return (
            _OTHER_BYTES
            + self.aside
            + self.shelf.disk_bytes
            + sum({(s := path.stat()).st_ino: s.st_size for path in self._folder.iterdir()}.values())
        )

    def outdated_bytes(self, info: VersionInfo) -> int:
        """Of the configs, tokenizers and layouts that only earlier versions have."""
        outdated = set(self._folder.glob("*.blob")) - set(map(self._blob, info.manifest.refs))
        return sum(path.stat().st_size for path in outdated)

    def least_room(self, info: VersionInfo) -> int:
        """With less for patches than an eighth of the model, the snapshot would be rewritten too often."""
        return _OTHER_BYTES + _snapshot_bytes(info) * 9 // 8 + sum(ref.size for ref in info.manifest.refs)

    def spare(self, info: VersionInfo) -> int:
        """What others may write beside it, and leave room for the next snapshot."""
        with self._lock:
            return self._room() - self._past_bytes - 2 * self.least_room(info)

    @property
    def _past_bytes(self) -> int:
        return self.past.used if self.past else 0

    def _room(self) -> int:
        """With what the past would give up."""
        free = shutil.disk_usage(self._folder).free - _OTHER_BYTES + self._past_bytes
        return free if self._quota is None else min(free, self._quota - self.used())

    def _record_bytes(self, info: VersionInfo, chunks: Chunks) -> int:
        manifest = info.manifest
        blobs = sum(ref.size for ref in manifest.refs if ref not in self._stored or ref == manifest.table)
        return (
            16
            + len(info.announcement.raw)
            + blobs
            + (manifest.patch.size if chunks and manifest.patch else 0)
        )

    def _make_room(self, info: VersionInfo, chunks: Chunks) -> Chunks:
        """If the old snapshot has to go first, a crash loses the weights, but not the version's number."""
        if self._room() >= _snapshot_bytes(info) + self._record_bytes(info, chunks):
            return chunks
        newest = self._folder / f"{self.newest}.version"
        read = self._numbered(_SNAPSHOT_FILE).values() if self.shelf.is_used else ()
        spare = [path for path in self._folder.iterdir() if path not in (newest, self.origin, *read)]
        most = self._room() + sum(s.st_size for path in spare if (s := path.stat()).st_nlink == 1)
        if most + _OTHER_BYTES + (newest.stat().st_size if self.newest else 0) < self.least_room(info):
            remedy = "Free some" if self._quota is None else "Free some, or raise --max-disk"
            raise NoRoom(
                f"The weights need {size(self.least_room(info))} of disk in {self._folder},"
                f" and there is room for {size(max(most, 0))}. {remedy}."
            )
        self.shelf.lean_on(None, {})
        for path in spare:
            path.unlink()
        if self.newest:
            os.truncate(newest, 0)
        self._stored = set()
        return ()  # the snapshot has no need of its patch

    def save_records(self, info: VersionInfo, chunks: Chunks) -> None:
        """All of a version but its weights."""
        manifest = info.manifest
        for ref in manifest.refs:
            if ref != manifest.table and ref not in self._stored:
                atomic.write(self._blob(ref), info.blobs[ref.hash])
        with atomic.replacing(self._folder / f"{info.version}.version") as file:
            write_announcement(file, info.announcement)
            file.write(info.blobs[manifest.table.hash])
            for chunk in chunks:
                if chunk:
                    file.write(chunk)
                elif manifest.patch:  # a hole, which fails its hash when it is read
                    file.seek(manifest.patch.chunk_size, os.SEEK_CUR)
        self._stored = set(manifest.refs)

    def _read(self, path: Path, other: VersionInfo | None) -> tuple[VersionInfo, Chunks]:
        with path.open("rb") as file:
            announcement = read_announcement(file, self._swarm)
            manifest, blobs = announcement.manifest, dict(other.blobs) if other else {}
            for ref in manifest.refs:
                if ref == manifest.table or ref.hash not in blobs:
                    blobs[ref.hash] = (
                        file.read(ref.size) if ref == manifest.table else self._blob(ref).read_bytes()
                    )
                    if Ref.of(blobs[ref.hash]) != ref:
                        raise Malformed("its layout, table or files fail their hash")
            chunks: list[bytes | None] = []
            if manifest.patch:
                for ref in map(manifest.patch.chunk, range(manifest.patch.count)):
                    chunk = file.read(ref.size)
                    chunks.append(chunk if Ref.of(chunk) == ref else None)
        return VersionInfo.assemble(announcement, blobs, other), chunks

    def _snapshot_is_due(self, info: VersionInfo) -> bool:
        snapshot = self.snapshot()
        if snapshot is None or self.shelf.is_crowded:
            return True
        since = [path for version, path in self._numbered(_VERSION_FILE).items() if version > snapshot[0]]
        coming = info.manifest.patch.size if info.manifest.patch else 0
        stored = coming + sum(path.stat().st_size for path in since) + self.outdated_bytes(info)
        return len(since) >= _MOST_PATCHES or stored > info.layout.nbytes // 2

    def prune(self, info: VersionInfo | None) -> None:
        """Removes every other version, once the weights are stored at this one."""
        if info is None:
            self._stored = set()
            self.shelf.lean_on(None, {})
        self._remove(
            lambda version: info is None or version != info.version, info.manifest.refs if info else ()
        )

    def _remove(self, is_spare: Callable[[int], bool], named: Iterable[Ref]) -> None:
        numbered = [*self._numbered(_VERSION_FILE).items(), *self._numbered(_SNAPSHOT_FILE).items()]
        spare = [path for version, path in numbered if is_spare(version)]
        spare += set(self._folder.glob("*.blob")) - set(map(self._blob, named))
        if self.past:
            self.past.take(spare)
        for path in spare:
            path.unlink(missing_ok=True)

    def drop_from(self, first: int) -> None:
        for version, path in sorted(self._numbered(_VERSION_FILE).items(), reverse=True):
            if version >= first:
                path.unlink()

    def _blob(self, ref: Ref) -> Path:
        return self._folder / f"{ref.hash.hex()}.blob"

    def _numbered(self, pattern: re.Pattern[str]) -> dict[int, Path]:
        return {
            int(match[1]): path for path in self._folder.iterdir() if (match := pattern.fullmatch(path.name))
        }


def written_for(patch: int, budget: Budget) -> int:
    """The most that versions with such patches write on average, with their share of the snapshots."""
    held = min(budget.model // 2, CROWDED * budget.shelf) if budget.is_on_disk else budget.model // 2
    return patch + int(budget.model * min(max(1 / _MOST_PATCHES, patch / max(held, 1)), 1))


def write_announcement(file: BinaryIO, announcement: Announcement) -> None:
    head = wire.pack(_Head(FORMAT, announcement.raw))
    file.write(len(head).to_bytes(4, "little") + head)


def read_announcement(file: BinaryIO, swarm: bytes) -> Announcement:
    length = min(int.from_bytes(file.read(4), "little"), 2 * MAX_MANIFEST_BYTES)
    return Announcement.verify(wire.unpack(_Head, file.read(length), format=FORMAT).raw, swarm)


def block_offsets(layout: Layout) -> dict[bytes, int]:
    """Where each block lies in a snapshot, by its key."""
    _, places = safetensors_places({spec.name: spec for spec in layout.tensors})
    return {b.key: places[b.tensor.name][0] + b.start * b.tensor.width for b in layout.blocks}


def _stored_specs(info: VersionInfo) -> dict[str, TensorSpec]:
    return {spec.name: spec for spec in info.layout.tensors}


def _snapshot_bytes(info: VersionInfo) -> int:
    """At most; a tensor's entry in the header is under 200 bytes and its name."""
    return info.layout.nbytes + sum(200 + 6 * len(spec.name) for spec in info.layout.tensors) + 64
