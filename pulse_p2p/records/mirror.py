"""A mirror's address, and the objects in it. docs/internals/swarm-formats.md describes them.

All are sealed under the invite's secret, each with its own name as the context. Only the head is ever
rewritten. It says where things are, and proves nothing: manifests are signed, and the rest is hashed.
"""

import ipaddress
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated
from urllib.parse import urlsplit

from pulse_p2p import limits
from pulse_p2p.errors import InputError, Malformed, Untrusted
from pulse_p2p.records import wire
from pulse_p2p.records.keys import Membership
from pulse_p2p.records.manifest import PatchInfo
from pulse_p2p.records.wire import Hash, Length

FORMAT = 1
HEAD = "pulse-head"
WRITTEN, READ = ("s3", "gs", "file"), ("s3", "gs", "file", "https", "http")

_MAGIC = b"pulse-mirror"
_FOLDER = re.compile(r"pulse-[0-9a-f]{16}")
_OBJECT = re.compile(r"([0-9]{1,19})\.(manifest|index|patch|weights|blob)(-[0-9]{1,9})?")


def check_url(url: object, schemes: tuple[str, ...] = READ) -> None:
    """Errors never repeat it, since it may hold a password."""
    parts = None
    if isinstance(url, str) and len(url) <= limits.MAX_URL and url.isprintable():
        with suppress(ValueError):
            parts = urlsplit(url) if urlsplit(url).port != 0 else None
    if parts is None or parts.scheme not in schemes:
        forms = {"s3": "s3://BUCKET/FOLDER", "gs": "gs://BUCKET/FOLDER", "file": "file:///FOLDER"}
        named = [
            form for scheme, form in (forms | {"https": "https://HOST/FOLDER"}).items() if scheme in schemes
        ]
        raise InputError(f"must be like {' or '.join(named)}.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise InputError("must have no password, ? or #. Credentials come from the environment.")
    if parts.scheme == "file" and (parts.netloc or not parts.path.startswith("/")):
        raise InputError("must name a folder by its full path, with three slashes: file:///FOLDER.")
    if parts.scheme != "file" and not parts.hostname:
        raise InputError("names no bucket or host.")
    if parts.scheme in ("s3", "gs") and not re.fullmatch(r"[A-Za-z0-9._-]+", parts.netloc):
        raise InputError("must name a bucket, without a port. A server goes into AWS_ENDPOINT_URL.")
    if parts.scheme != "file" and "//" in parts.path:
        raise InputError("must have single slashes between its folders.")


def check_public(url: object) -> None:
    """For an invite, which must not make a node read its own files or use its own credentials."""
    check_url(url, ("https", "http") if isinstance(url, str) and is_loopback(url) else ("https",))


def is_loopback(url: str) -> bool:
    try:
        host = urlsplit(url).hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


@dataclass(frozen=True)
class Blob:
    hash: Hash
    since: int  # with `number`, its object's name
    number: int
    until: int  # the last version that needs it


@dataclass(frozen=True)
class Chain:
    """The versions from its first snapshot to `last`, each a patch away from the one before."""

    folder: str
    snapshots: Annotated[tuple[int, ...], Length(limits.MAX_SNAPSHOTS, 1)]
    last: int
    blobs: tuple[Blob, ...] = ()

    def __post_init__(self) -> None:
        _check_folder(self.folder)
        if list(self.snapshots) != sorted(set(self.snapshots)) or not 0 < self.snapshots[-1] <= self.last:
            raise Malformed("its snapshots are out of order")

    @property
    def versions(self) -> range:
        return range(self.snapshots[0], self.last + 1)

    def name(self, version: int, kind: str, number: int | None = None) -> str:
        return object_name(self.folder, version, kind, number)

    def needs(self, name: str) -> bool:
        """Of an object in its folder. Those of later versions are on their way into the head."""
        version, kind = parse_name(name) or (self.last + 1, "")
        if kind in ("index", "weights"):
            return version in self.snapshots
        if kind == "blob" and version <= self.last:
            return any(name == self.name(blob.since, kind, blob.number) for blob in self.blobs)
        return version >= self.snapshots[0]


@dataclass(frozen=True)
class Head:
    writer: Annotated[bytes, Length(16)]  # new with each start of a trainer
    serial: int  # goes up with each write
    epoch: int
    at: int = 0  # Unix seconds, when its last version came
    announcement: Annotated[bytes, Length(limits.MAX_MANIFEST_BYTES)] = b""  # of that version
    chains: Annotated[tuple[Chain, ...], Length(limits.MAX_SNAPSHOTS)] = ()  # nodes follow the last
    spare: tuple[str, ...] = ()  # folders that are being filled or emptied

    def __post_init__(self) -> None:
        for folder in self.spare:
            _check_folder(folder)

    @property
    def last(self) -> int:
        return self.chains[-1].last if self.chains else 0


@dataclass(frozen=True)
class Index:
    """How many blocks each part of a snapshot has, in the layout's order."""

    counts: tuple[int, ...]


@dataclass(frozen=True)
class Part:
    """Blocks of a snapshot, each as its byte planes."""

    blocks: tuple[bytes, ...]


@dataclass(frozen=True)
class _Outside:
    format: int
    swarm: Hash  # a name that only members can link to it
    sealed: bytes


class Foreign(Untrusted):
    """The head is that of another swarm."""


class NotAHead(Malformed):
    """Something else has the head's name."""


def seal_head(head: Head, membership: Membership) -> bytes:
    sealed = membership.seal(wire.pack(head), HEAD.encode())
    return _MAGIC + wire.pack(_Outside(FORMAT, membership.mirror_tag(), sealed))


def open_head(raw: bytes, membership: Membership) -> Head:
    if not raw.startswith(_MAGIC):
        raise NotAHead(f"its {HEAD} is not that of a mirror")
    outside = wire.unpack(_Outside, raw[len(_MAGIC) :], format=FORMAT)
    if outside.swarm != membership.mirror_tag():
        raise Foreign("it belongs to another swarm")
    return wire.unpack(Head, unseal(outside.sealed, HEAD, membership))


def unseal(sealed: bytes, name: str, membership: Membership) -> bytes:
    try:
        return membership.unseal(sealed, name.encode())
    except Untrusted:
        raise Untrusted(f"{name} has been altered") from None


def object_name(folder: str, version: int, kind: str, number: int | None = None) -> str:
    return f"{folder}/{version}.{kind}{'' if number is None else f'-{number}'}"


def parse_name(name: str) -> tuple[int, str] | None:
    """The version and the kind, if a trainer could have written it."""
    match = _OBJECT.fullmatch(name.partition("/")[2])
    return (int(match[1]), match[2]) if match else None


def chunks_in_part(patch: PatchInfo) -> int:
    return limits.PART_BYTES // patch.chunk_size


def _check_folder(folder: str) -> None:
    if not _FOLDER.fullmatch(folder):
        raise Malformed("it names a folder that is not a mirror's")
