"""Stand-ins for a model: signed versions of random bytes, and replicas that hold only version numbers."""

from random import Random

from pulse_p2p.codec import chunks
from pulse_p2p.records import manifest as records
from pulse_p2p.records import wire
from pulse_p2p.records.blobs import Ref, hash_of
from pulse_p2p.records.keys import SigningKey
from pulse_p2p.records.layout import Layout, TensorSpec
from pulse_p2p.records.manifest import Credentials, Manifest, Table
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.swarm import bitset
from pulse_p2p.swarm.commands import (
    Advance,
    BlockRead,
    Holdings,
    Install,
    Installed,
    ReadBlock,
    ReplicaWrite,
    Result,
    Void,
)
from pulse_p2p.swarm.messages import VERSION_BYTES

PACKED = 0.667  # of bf16 weights, as measured


class Versions:
    def __init__(self, model_bytes: int, random: Random) -> None:
        self._key, self._random = SigningKey(random.randbytes(32)), random
        self.credentials = Credentials.found(self._key, self._key, "simulated", b"")
        self.layout = Layout.of([TensorSpec("weight", "BF16", (model_bytes // 2,))], {})
        self.last: VersionInfo | None = None

    def next(self, patch_bytes: int, rate: int = 0) -> tuple[VersionInfo, list[bytes]]:
        """The patch has about this size. The first version has none."""
        last, layout, blocks = self.last, self.layout, len(self.layout.blocks)
        hashes = self._random.randbytes(32 * blocks)
        each = max(patch_bytes // blocks - 35, 1) if last else 0  # less its part of the table
        table = wire.pack(entries := Table(records.FORMAT, hashes, (each,) * blocks))
        patch = None
        patch_chunks: list[bytes] = []
        if last:
            patch, patch_chunks = chunks.cut(
                last.manifest.digest, entries.opening(), [self._random.randbytes(each * blocks)], rate
            )
        manifest = Manifest(
            format=records.MANIFEST_FORMAT,
            swarm=self.credentials.swarm,
            epoch=1,
            version=last.version + 1 if last else 1,
            step=None,
            line=1,
            parent=last.announcement.id if last else None,
            digest=layout.digest(hashes),
            model_bytes=layout.nbytes,
            changed=0,
            layout=Ref.of(layout.blob),
            table=Ref.of(table),
            files=None,
            patch=patch,
        )
        blobs = {hash_of(blob): blob for blob in (layout.blob, table)}
        self.last = VersionInfo.assemble(self.credentials.announce(self._key, manifest), blobs, last)
        return self.last, patch_chunks


class Numbers:
    """Stands in for a `ReplicaWriter`, with the blocks' versions alone."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.current = 0
        self._astray = dict.fromkeys(range(len(layout.blocks)), 0)  # blocks at any other version

    def hold(self, version: int) -> Holdings:
        self.current, self._astray = version, {}
        return Holdings(0, True)

    def work(self, command: ReplicaWrite | ReadBlock) -> Result:
        if isinstance(command, ReadBlock):
            place = self._layout.index[command.item.key]
            version = self._astray.get(place, self.current)
            body = bytes(int(PACKED * self._layout.blocks[place].nbytes))
            return BlockRead(command, version.to_bytes(VERSION_BYTES, "little") + body if version else None)
        if isinstance(command, Void):
            self.current, self._astray = 0, dict.fromkeys(range(len(self._layout.blocks)), 0)
            return command
        if isinstance(command, Install):
            place = self._layout.index[command.block.key]
            if place in self._astray:
                self._astray[place] = max(command.info.version, self.current)
                self._settle()
            return Installed(command.peer, command.block.key, honest=True, kept=True, whole=not self._astray)
        version, blocks = command.info.version, self._layout.blocks
        if not isinstance(command, Advance) or None in command.segments.chunks:
            for place, block in enumerate(blocks):
                if not isinstance(command, Advance) or command.segments.get(block) is None:
                    self._astray.setdefault(place, self.current)
        self.current = version
        self._settle()
        return Holdings(bitset.of(p for p, held in self._astray.items() if held < version), not self._astray)

    def _settle(self) -> None:
        self._astray = {place: held for place, held in self._astray.items() if held != self.current}
