"""Turns captured weights into the next version: encoded, hashed, signed and stored.

The order matters. A version is on disk before the replica moves to it and before anyone hears of it, so a
trainer that is killed at any point never signs one number twice. Two manifests for one number would halt the
swarm. The patch is always against the trainer's own replica, which is the last version that it signed.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

from pulse_p2p.checkpoints.cast import main_dtype
from pulse_p2p.checkpoints.quantised import quantiser_of, unpacked_bytes
from pulse_p2p.checkpoints.source import Source
from pulse_p2p.checkpoints.tensors import TensorSource
from pulse_p2p.codec import chunks, pool, segment
from pulse_p2p.limits import MAX_CHUNK_BYTES, MAX_CHUNKS
from pulse_p2p.records import manifest as records
from pulse_p2p.records import wire
from pulse_p2p.records.blobs import Ref, hash_of
from pulse_p2p.records.files import pack_files
from pulse_p2p.records.keys import SigningKey
from pulse_p2p.records.layout import Block, Layout
from pulse_p2p.records.manifest import Announcement, Credentials, Manifest, Table
from pulse_p2p.records.origin import pack_origin
from pulse_p2p.records.run import Run, family_of, shape_of
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.store.archive import Archive
from pulse_p2p.store.saver import Saver
from pulse_p2p.weights.capture import Capture
from pulse_p2p.weights.gpu_copy import GpuCopy
from pulse_p2p.weights.grid import GridSource, on_grid
from pulse_p2p.weights.ranks import capturing
from pulse_p2p.weights.ranks.source import ShardedSource
from pulse_p2p.weights.replica import Replica, block_hash

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Written:
    info: VersionInfo
    chunks: list[bytes]


class Author:
    """The one writer of a trainer's replica. `capture` and `write` take turns."""

    def __init__(
        self, credentials: Credentials, key: SigningKey, archive: Archive | None, gpu_copy: bool | None = None
    ) -> None:
        self.replica = Replica()
        self.last: VersionInfo | None = None
        self.is_on_grid = False  # whether the next version is to be
        self.about = ""
        self.rate = 0  # bytes a second that the uplink has shown
        self._saver = Saver(self.replica)
        self._gpu_copy = GpuCopy(gpu_copy)
        self._credentials, self._key, self._archive = credentials, key, archive
        self.grant = credentials.verify(credentials.swarm)[1]
        # A number whose file is damaged may still have been announced.
        self.used = archive.newest if archive else 0
        self._files: tuple[Mapping[str, bytes], bytes] | None = None

    def capture(self, source: Source) -> Capture:
        version = self.last.version if self.last else -1
        given = source
        if self.is_on_grid and (layout := self._grid_for(source.layout)).is_on_grid:
            source = GridSource(given, layout, self.replica, remembers=True)
        if isinstance(given, TensorSource):
            return self._gpu_copy.capture(given, self.replica, version, source)
        if isinstance(given, ShardedSource):
            return capturing.capture(given, source, self.replica, self.last)
        return Capture.take(source, self.replica, version)

    def _grid_for(self, layout: Layout) -> Layout:
        """A swarm that has a scale for each row keeps that, and so goes on by patch."""
        held = self.replica.layout
        return held if held.is_on_grid and held.served == layout else on_grid(layout)

    def write(
        self,
        capture: Capture,
        step: int | None,
        files: Mapping[str, bytes],
        seen: Announcement | None = None,
        *,
        is_last: bool = False,
        is_rollback: bool = False,
    ) -> Written:
        """`seen` is the newest manifest in the swarm.

        The version is on disk before this returns, so a restart never signs its number again.
        """
        last, layout = self.last, capture.layout
        grant, known = self.grant, [each for each in (last and last.announcement, seen) if each]
        parent = max(
            (each for each in known if each.manifest.epoch == grant.epoch),
            key=lambda each: each.version,
            default=None,
        )
        parent_id = parent.id if parent else grant.last_id
        parent = parent or next((each for each in known if each.id == parent_id), None)
        version = max(self.used + 1, parent.version + 1 if parent else 0, grant.first_version)
        base = last if last and (last.version, last.announcement.id) == (version - 1, parent_id) else None

        def encode(block: Block) -> tuple[bytes, bytes, int]:
            change = capture.changes[block.key]
            if base and not len(change.values):
                return base.table.hash(base.layout.index[block.key]), b"", 0
            new = capture.read(block)
            if base is None:
                return block_hash(new), b"", len(new)
            return block_hash(new), *segment.encode(capture.base(block), new, block.tensor.dtype, change)

        coded = pool.run(encode, layout.blocks, None)
        hashes, segments = b"".join(entry[0] for entry in coded), [entry[1] for entry in coded]
        table = wire.pack(entries := Table(records.FORMAT, hashes, tuple(map(len, segments))))
        opening = entries.opening() if base and base.layout == layout else b""
        patch = None
        patch_chunks: list[bytes] = []
        if base and 0 < len(opening) + sum(map(len, segments)) <= MAX_CHUNKS * MAX_CHUNK_BYTES:
            patch, patch_chunks = chunks.cut(base.manifest.digest, opening, segments, self.rate)

        kept = last.blobs[last.manifest.origin.hash] if last and last.manifest.origin else None
        origin = pack_origin(layout, hashes) if version == 1 else kept
        served = layout.served
        unpacked = unpacked_bytes(served, files) if quantiser_of(files) else 0
        run = Run(family_of(files), served.count, self.about, is_last, main_dtype(served) or "", unpacked)
        files_blob = self._files_blob(files)
        manifest = Manifest(
            format=records.MANIFEST_FORMAT,
            swarm=self._credentials.swarm,
            epoch=self.grant.epoch,
            version=version,
            step=step,
            line=_line(parent, step, is_rollback),
            parent=parent_id,
            digest=layout.digest(hashes),
            model_bytes=layout.nbytes,
            changed=sum(entry[2] for entry in coded),
            layout=Ref.of(layout.blob),
            table=Ref.of(table),
            files=Ref.of(files_blob) if files_blob else None,
            patch=patch,
            origin=Ref.of(origin) if origin else None,
            served_bytes=served.nbytes if layout.is_on_grid else None,
            run=replace(run, group=layout.group, **shape_of(files, {spec.name for spec in layout.tensors})),
            protocol=wire.PROTOCOL,
        )
        blobs = {hash_of(blob): blob for blob in (layout.blob, table, files_blob, origin) if blob}
        info = VersionInfo.assemble(self._credentials.announce(self._key, manifest), blobs, last)
        self._saver.keep_up()
        archive, is_patched = (
            self._archive,
            patch is not None and not capture.fresh and capture.layout == self.replica.layout,
        )
        is_quick = bool(archive and is_patched and archive.save_patch(info, patch_chunks))
        if archive and not is_quick:
            self._saver.finish()
            archive.save(info, patch_chunks, capture, by_patch=False)
        capture.commit(version)
        self.last, self.used = info, version
        if archive and is_quick and archive.is_renewal_due:
            self._saver.submit(version, partial(_renew, archive, info))
        return Written(info, patch_chunks)

    def close(self) -> None:
        """Waits for the disk."""
        self._saver.close()

    def _files_blob(self, files: Mapping[str, bytes]) -> bytes | None:
        if not files:
            return None
        if self._files is None or self._files[0] != files:
            self._files = dict(files), pack_files(files)
        return self._files[1]


def _renew(archive: Archive, info: VersionInfo, weights: Source) -> None:
    try:
        archive.renew(info, weights)
    except OSError as error:  # the patches still lead to this version
        log.warning(
            "The weights' snapshot was not renewed: %s. The next version tries again.", error.strerror
        )


def _line(parent: Announcement | None, step: int | None, is_rollback: bool) -> int:
    if parent is None:
        return 1
    before = parent.manifest.step
    return parent.manifest.line + (is_rollback or (step is not None and before is not None and step < before))
