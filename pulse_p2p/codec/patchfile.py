"""The patch that stands alone, as `diff` makes it: a header, a segment for each block, and a checksum."""

import functools
import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, BinaryIO

import xxhash

from pulse_p2p.errors import BadPatch, Malformed
from pulse_p2p.limits import MAX_FILES_BYTES, MAX_LAYOUT_BYTES, MAX_SEGMENT_BYTES, MIB
from pulse_p2p.records import blobs, wire
from pulse_p2p.records.files import KNOWN_FILES, File
from pulse_p2p.records.layout import Layout

MAGIC = b"PULSEPAT"
FORMAT = 1

_START = struct.Struct("<8sH")
_CHECKSUM_BYTES = 16
_MAX_HEADER_BYTES = MAX_LAYOUT_BYTES + MAX_FILES_BYTES


@dataclass(frozen=True)
class Header:
    layout: Layout  # of the result
    files: Annotated[tuple[File, ...], wire.Length(len(KNOWN_FILES))] = ()  # if not as in the base
    removed_files: Annotated[tuple[str, ...], wire.Length(len(KNOWN_FILES))] = ()


# One patch after another has the same header, and a model has hundreds of tensors to name.
@functools.lru_cache(maxsize=1)
def _pack_header(header: Header) -> bytes:
    return blobs.compress(wire.pack(header))


@functools.lru_cache(maxsize=1)
def _unpack_header(packed: bytes) -> Header:
    return wire.unpack(Header, blobs.decompress(packed, _MAX_HEADER_BYTES))


class PatchWriter:
    def __init__(self, out: BinaryIO | None, header: Header) -> None:
        """Without `out`, it only counts."""
        self.size = 0
        self._out = out
        self._checksum = xxhash.xxh3_128()
        self._write(_START.pack(MAGIC, FORMAT))
        self.add(_pack_header(header))

    def add(self, part: bytes) -> None:
        length, prefix = len(part), bytearray()
        while length >= 0x80:
            prefix.append(length & 0x7F | 0x80)
            length >>= 7
        self._write(bytes([*prefix, length]))
        self._write(part)

    def finish(self) -> None:
        self._write(self._checksum.digest())

    def _write(self, data: bytes) -> None:
        self._checksum.update(data)
        self.size += len(data)
        if self._out is not None:
            self._out.write(data)


class PatchReader:
    """Checks the whole patch first, so that damage is never taken for a wrong base."""

    def __init__(self, source: BinaryIO) -> None:
        self._source = source
        self._end = source.seek(0, io.SEEK_END) - _CHECKSUM_BYTES
        try:
            self._verify()
            self.header = _unpack_header(self._part(_MAX_HEADER_BYTES))
        except Malformed as error:
            raise BadPatch(f"The patch cannot be read: {error}.") from None

    def segments(self) -> Iterator[bytes]:
        """One for each block of the header's layout."""
        for _ in self.header.layout.blocks:
            yield self._part(MAX_SEGMENT_BYTES)

    def _verify(self) -> None:
        self._source.seek(0)
        start = self._source.read(_START.size)
        if not start or not MAGIC.startswith(start[: len(MAGIC)]):
            raise BadPatch("This is not a pulse patch. Make one with `pulse diff OLD NEW -o PATCH`.")
        if len(start) == _START.size:
            wire.check_format("it", _START.unpack(start)[1], FORMAT)
        checksum = xxhash.xxh3_128(start)
        for position in range(_START.size, self._end, MIB):
            checksum.update(self._source.read(min(MIB, self._end - position)))
        if self._source.read() != checksum.digest():
            raise BadPatch("The patch is cut short or altered: its checksum fails. Get another copy.")
        self._source.seek(_START.size)

    def _part(self, limit: int) -> bytes:
        length = 0
        for shift in range(0, 35, 7):
            byte = self._source.read(1)[0]  # the checksum lies beyond, so this cannot run out
            length |= (byte & 0x7F) << shift
            if byte < 0x80:
                break
        if length > min(limit, self._end - self._source.tell()):
            raise BadPatch("The patch cannot be read: one of its parts has an impossible length.")
        return self._source.read(length)
