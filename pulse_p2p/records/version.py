"""A manifest together with all that it names by hash."""

from collections.abc import Mapping
from dataclasses import dataclass

from pulse_p2p.errors import Malformed
from pulse_p2p.records.files import unpack_files
from pulse_p2p.records.layout import Layout
from pulse_p2p.records.manifest import Announcement, Manifest, Table
from pulse_p2p.records.origin import unpack_origin


@dataclass(frozen=True)
class VersionInfo:
    announcement: Announcement
    layout: Layout
    table: Table
    blobs: dict[bytes, bytes]  # by hash

    @classmethod
    def assemble(
        cls, announcement: Announcement, blobs: Mapping[bytes, bytes], other: "VersionInfo | None" = None
    ) -> "VersionInfo":
        """From blobs whose hashes have been checked. Shares the layout of `other` if it is the same."""
        manifest = announcement.manifest
        if other and other.manifest.layout == manifest.layout:
            layout = other.layout
        else:
            layout = Layout.from_blob(blobs[manifest.layout.hash])
        if (layout.nbytes, layout.served.nbytes) != (manifest.model_bytes, manifest.engine_bytes):
            raise Malformed("the layout does not have the size that the manifest states")
        table = Table.from_blob(blobs[manifest.table.hash], manifest, layout)
        return cls(announcement, layout, table, {ref.hash: blobs[ref.hash] for ref in manifest.refs})

    @property
    def manifest(self) -> Manifest:
        return self.announcement.manifest

    @property
    def version(self) -> int:
        return self.announcement.version

    @property
    def served(self) -> Layout:
        """The layout of the weights as an engine holds them."""
        return self.layout.served

    def origin(self) -> dict[bytes, bytes]:
        """Version 1's hashes, by block key."""
        return unpack_origin(self.blobs[self.manifest.origin.hash]) if self.manifest.origin else {}

    @property
    def files_blob(self) -> bytes:
        """Empty if the version came with no config or tokenizer."""
        return self.blobs[self.manifest.files.hash] if self.manifest.files else b""

    def files(self) -> dict[str, bytes]:
        return unpack_files(self.blobs[self.manifest.files.hash]) if self.manifest.files else {}
