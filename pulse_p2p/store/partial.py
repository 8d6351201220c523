"""A join in progress, kept so that a restart fetches only the rest.

Each block is written as it arrives, with its version, and each patch as it is applied. Blocks are not synced
to disk: all of them are hashed when they are read back, and one that is torn is fetched again.
"""

import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pulse_p2p.codec import pool
from pulse_p2p.limits import HISTORY
from pulse_p2p.records.layout import Block
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.store.archive import Archive, Chunks
from pulse_p2p.weights.replica import UNKNOWN, Replica

_VERSION_BYTES = 8


class Partial:
    def __init__(self, folder: Path, swarm: bytes) -> None:
        self._folder, self._swarm = folder, swarm
        self._versions: Archive | None = None
        self._patches: list[int] = []  # their sizes, since the blocks were last written afresh

    def versions(self) -> Iterator[tuple[VersionInfo, Chunks]]:
        for place, (info, chunks) in enumerate(self._archive().versions() if self._folder.exists() else ()):
            self._patches += [info.manifest.patch.size if info.manifest.patch else 0] if place else []
            yield info, chunks

    def moved(self, info: VersionInfo, chunks: Chunks, replica: Replica) -> None:
        """The replica is now at this version: by this patch or, without chunks, by none."""
        self._patches.append(sum(len(chunk or b"") for chunk in chunks))
        archive = self._archive()
        archive.save_records(info, chunks)
        stored = sum(self._patches) + archive.outdated_bytes(info)
        too_many = len(self._patches) >= HISTORY or stored > info.layout.nbytes // 2
        if too_many or not chunks:
            held = [b for b in info.layout.blocks if replica.versions.get(b.key, UNKNOWN) >= info.version]
            for stale in set(self._folder.glob("*.block")) - set(map(self._path, held)):
                stale.unlink()
            pool.run(
                lambda block: self.add(block, replica.versions[block.key], replica.read(block)), held, None
            )
            archive.prune(info)
            self._patches = []

    def add(self, block: Block, version: int, bits: np.ndarray) -> None:
        with self._path(block).open("wb") as file:
            file.write(version.to_bytes(_VERSION_BYTES, "little"))
            file.write(bits.data)

    def stored(self) -> dict[bytes, int]:
        """The version of each block that has a file, by its key."""
        found = {}
        for path in self._folder.glob("*.block"):
            with path.open("rb") as file:
                found[path.stem] = int.from_bytes(file.read(_VERSION_BYTES), "little")
        return {bytes.fromhex(stem): version for stem, version in found.items() if _is_key(stem)}

    def read(self, block: Block, into: np.ndarray) -> None:
        with self._path(block).open("rb") as file:
            file.seek(_VERSION_BYTES)
            file.readinto(into.data.cast("B"))

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        self._versions = None

    def _archive(self) -> Archive:
        self._versions = self._versions or Archive(self._folder, self._swarm)
        return self._versions

    def _path(self, block: Block) -> Path:
        return self._folder / f"{block.key.hex()}.block"


def _is_key(text: str) -> bool:
    return len(text) == 32 and set(text) <= set("0123456789abcdef")
