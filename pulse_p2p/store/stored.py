"""Reads the versions in a trainer's home: those of its archive, and its past. It is safe beside a trainer.

A version can be rebuilt forwards from a snapshot, or backwards by the patches in `N.back`, each of which
leads from version N + 1 to N. Files move only from the archive to the past, so they are looked for in that
order. Once open, they outlast whatever the trainer does.
"""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import numpy as np

from pulse_p2p.codec.change import bits_dtype
from pulse_p2p.errors import HomeError, InputError, PeerError
from pulse_p2p.machine import allow_open_files
from pulse_p2p.records.blobs import Ref
from pulse_p2p.records.layout import Block, Layout
from pulse_p2p.records.manifest import Manifest, Table
from pulse_p2p.store.archive import ORIGIN, block_offsets, read_announcement
from pulse_p2p.weights.rebuilt import Rebuilt
from pulse_p2p.weights.replica import block_hash

PAST = "past"
FIRST = "1.record"  # version 1's announcement, which outlasts its patches as the origin does
SIZE = np.dtype("<u4")  # of each segment, at the end of a `.back`

_NUMBERED = re.compile(r"([0-9]+)\.(version|safetensors|back)")
_TRIES = 5  # the files that were listed may have been replaced before they are opened


@dataclass
class Listing:
    forward: set[int] = field(default_factory=set)
    snapshots: set[int] = field(default_factory=set)
    back: set[int] = field(default_factory=set)
    has_origin: bool = False

    def bases(self) -> dict[int, int]:
        """Each version that can be rebuilt, with the next one on the way to a snapshot, or itself."""
        ways: dict[int, int] = {}
        for version in sorted(self.forward):
            if version in self.snapshots or version - 1 in ways:
                ways[version] = version if version in self.snapshots else version - 1
        for version in sorted(self.back, reverse=True):
            if version + 1 in ways:
                ways.setdefault(version, version + 1)
        return ways | ({1: 1} if self.has_origin else {})


class StoredVersion:
    """The open files of one version. Any thread may read them."""

    def __init__(self, stored: "Stored", file: BinaryIO, weights: BinaryIO | None) -> None:
        self._stored, self._file, self._weights = stored, file, weights
        with self._as_damage():
            self.announcement = read_announcement(file, stored.swarm)
        self.manifest, self._body = self.announcement.manifest, file.tell()

    @cached_property
    def layout(self) -> Layout:
        ref, last = self.manifest.layout, self._stored.last_layout
        if last is None or last[0] != ref:
            self._stored.last_layout = last = ref, Layout.from_blob(self.blob(ref.hash))
        return last[1]

    def blob(self, key: bytes) -> bytes:
        ref = next(each for each in self.manifest.refs if each.hash == key)
        if ref == self.manifest.table:
            return self._sound(self._read(self._body, ref.size), ref)
        with self._stored.file(f"{key.hex()}.blob") as file:
            return self._sound(file.read(ref.size), ref)

    def chunk(self, index: int) -> bytes:
        patch = self.manifest.patch
        assert patch is not None
        start, ref = self._body + self.manifest.table.size + index * patch.chunk_size, patch.chunk(index)
        return self._sound(self._read(start, ref.size), ref)

    def segment(self, block: Block) -> bytes:
        """Of the patch that leads to this version: from the one before or, in a `.back`, the one after."""
        if (place := self.layout.index.get(block.key)) is None:
            return b""
        start, stop = self.starts[place : place + 2].tolist()
        return self._read(start, stop - start)

    def bits(self, block: Block) -> np.ndarray:
        assert self._weights is not None
        if block.key not in self._offsets:
            raise self._damage()
        bits = np.zeros(block.count, bits_dtype(block.tensor.width))
        os.preadv(self._weights.fileno(), [bits.data], self._offsets[block.key])
        return bits

    def checked(self, block: Block) -> np.ndarray:
        if block_hash(bits := self.bits(block)) != self._own_table.hash(self.layout.index[block.key]):
            raise self._damage()
        return bits

    @cached_property
    def starts(self) -> np.ndarray:
        """Of each segment in the file."""
        end, patch = os.fstat(self._file.fileno()).st_size, self.manifest.patch
        sizes, stop = np.zeros(0, np.int64), -1
        if self._file.name.endswith(".back"):
            length = SIZE.itemsize * len(self.layout.blocks)
            sizes = np.frombuffer(self._read(max(end - length, 0), length).ljust(length), SIZE).astype(
                np.int64
            )
            stop = end - length
        elif patch:
            sizes = np.array(self._table().segment_sizes, np.int64)
            stop = self._body + self.manifest.table.size + patch.size
        if not sizes.sum() <= stop <= end:
            raise self._damage()
        return np.concatenate([[0], np.cumsum(sizes)]) + stop - sizes.sum()

    @cached_property
    def _offsets(self) -> dict[bytes, int]:
        return block_offsets(self.layout)

    @cached_property
    def _own_table(self) -> Table:
        return self._table()

    def _table(self) -> Table:
        with self._as_damage():
            return Table.from_blob(self.blob(self.manifest.table.hash), self.manifest, self.layout)

    def _read(self, start: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, start) if size else b""

    def _sound(self, data: bytes, ref: Ref) -> bytes:
        if Ref.of(data) != ref:
            raise self._damage()
        return data

    @contextmanager
    def _as_damage(self) -> Iterator[None]:
        try:
            yield
        except PeerError as error:
            raise self._damage(error) from None

    def _damage(self, cause: PeerError | None = None) -> HomeError:
        return HomeError(f"{self._file.name} or its weights cannot be read: {cause or 'it is damaged'}.")


class Stored:
    def __init__(self, home: Path, swarm: bytes) -> None:
        self.where, self.swarm, self._folders = str(home), swarm, (home / "weights", home / PAST)
        self.last_layout: tuple[Ref, Layout] | None = None  # the next version is likely to share it

    def listing(self) -> Listing:
        found, names = Listing(), set()
        for folder in self._folders:
            with suppress(FileNotFoundError):
                names.update(os.listdir(folder))
        kinds = {"version": found.forward, "safetensors": found.snapshots, "back": found.back}
        for match in filter(None, map(_NUMBERED.fullmatch, names)):
            kinds[match[2]].add(int(match[1]))
        found.has_origin = {ORIGIN, FIRST} <= names
        return found

    def snapshots(self) -> list[int]:
        found = self.listing()
        return sorted(found.snapshots & found.forward)

    def file(self, name: str) -> BinaryIO:
        with suppress(FileNotFoundError):
            return open(str(self._folders[0] / name), "rb")
        return open(str(self._folders[1] / name), "rb")

    @contextmanager
    def open(self, version: int, *, weights: bool = False) -> Iterator[StoredVersion]:
        """With its patch from the version before, and with its snapshot if `weights`."""
        with self._open(f"{version}.version", f"{version}.safetensors" if weights else None) as stored:
            yield stored

    def manifests(self) -> list[Manifest]:
        """Of the versions that can be rebuilt, in order."""
        manifests = []
        for version in sorted(self.listing().bases()):
            for name in (f"{version}.version", f"{version}.back", *[FIRST] * (version == 1)):
                with suppress(FileNotFoundError, HomeError), self._open(name) as stored:
                    manifests.append(stored.manifest)
                    break
        return manifests

    @contextmanager
    def rebuild(self, version: int | None) -> Iterator[Rebuilt]:
        """By default, the newest."""
        for left in reversed(range(_TRIES)):
            with ExitStack() as stack:
                try:
                    rebuilt = self._rebuild(version, stack)
                except FileNotFoundError as error:
                    if left:
                        continue
                    raise HomeError(f"{error.filename} is missing, so that version is lost.") from None
                yield rebuilt
                return

    def _rebuild(self, version: int | None, stack: ExitStack) -> Rebuilt:
        ways = (found := self.listing()).bases()
        at, names = choose(version, sorted(ways), self.where), []
        while ways[at] != at:
            names.append(f"{at}.{'version' if ways[at] < at else 'back'}")
            at = ways[at]
        allow_open_files(len(names) + 1024)
        is_origin = at == 1 and found.has_origin
        base = stack.enter_context(self._open(FIRST, ORIGIN) if is_origin else self.open(at, weights=True))
        patches = [stack.enter_context(self._open(name)) for name in reversed(names)]
        _ = base.layout, [patch.starts for patch in patches]  # read now, before their blobs can go
        own = patches[-1] if patches else base
        files = own.blob(own.manifest.files.hash) if own.manifest.files else b""
        segments = [patch.segment for patch in patches]
        return Rebuilt(own.manifest, own.layout, files, base.bits, segments, self.where)

    @contextmanager
    def _open(self, name: str, weights: str | None = None) -> Iterator[StoredVersion]:
        with self.file(name) as file, ExitStack() as stack:
            yield StoredVersion(self, file, stack.enter_context(self.file(weights)) if weights else None)


class Gone(InputError):
    """That version cannot be rebuilt from there."""


def choose(version: int | None, held: list[int], where: str) -> int:
    """That version, or by default the newest, if it is among those that are held."""
    if not held:
        raise Gone(f"There is no version in {where} yet.")
    if version is None or version in held:
        return held[-1] if version is None else version
    if version > held[-1]:
        raise Gone(f"There is no version {version} in {where}. The newest is {held[-1]}.")
    later = next(each for each in held if each > version)
    after = f", and the next after {version} is {later}" if later != held[0] else ""
    raise Gone(f"Version {version} is gone from {where}. The oldest that is left is {held[0]}{after}.")
