"""The folder that holds all of a node's state. docs/internals/swarm-formats.md lists its files."""

import errno
import fcntl
import logging
import os
import secrets
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, BinaryIO, Self, TypeVar

import platformdirs

from pulse_p2p.checkpoints import atomic
from pulse_p2p.errors import HomeError, HomeInUse, Malformed
from pulse_p2p.limits import MAX_KNOWN_PEERS, MAX_NAME
from pulse_p2p.records import blobs, wire
from pulse_p2p.records.address import Contact, peer_id_of
from pulse_p2p.records.invite import SECRET_BYTES, Invite
from pulse_p2p.records.keys import SigningKey
from pulse_p2p.records.manifest import Credentials
from pulse_p2p.store import folder
from pulse_p2p.text import plain

log = logging.getLogger(__name__)

FORMAT = 1
_UNWRITABLE = (errno.EROFS, errno.EPERM, errno.EACCES, errno.ENOSPC, errno.EDQUOT)
_PRIVATE = 0o600
_CHECKSUM_BYTES = 8

R = TypeVar("R")


@dataclass(frozen=True)
class Key:
    format: int
    seed: wire.Hash


@dataclass(frozen=True)
class Swarm:
    format: int
    invite: Invite
    credentials: Credentials | None  # only in the trainer's home


@dataclass(frozen=True)
class Trust:
    """The first announcement seen of the newest epoch or, after a halt, its proof."""

    format: int
    announcements: Annotated[tuple[bytes, ...], wire.Length(2)]


@dataclass(frozen=True)
class Network:
    """What is worth remembering from the last run. Losing it does no harm beyond a new port."""

    format: int = FORMAT
    port: int = 0
    own: Contact | None = None
    peers: Annotated[tuple[Contact, ...], wire.Length(MAX_KNOWN_PEERS)] = ()
    entry_points: Annotated[tuple[Contact, ...], wire.Length(MAX_KNOWN_PEERS)] = ()  # with each --peer


@dataclass(frozen=True)
class LastStart:
    """How a trainer last ran, for the commands that start it for a moment."""

    format: int = FORMAT
    url: str = ""  # of its mirror
    is_only: bool = False
    quota: int | None = None
    name: Annotated[str, wire.Length(MAX_NAME)] | None = None
    announce: Annotated[tuple[str, ...], wire.Length(MAX_KNOWN_PEERS)] = ()


def default_home(invite: Invite | None) -> Path:
    """A folder for each swarm that is followed, and one for the trainer."""
    return platformdirs.user_data_path("pulse-p2p") / (invite.swarm.hex()[:16] if invite else "trainer")


def read_key(path: Path) -> bytes:
    if (key := Home(path.parent).read(path.name, Key)) is None:
        raise HomeError(f"{path} does not exist. Name the swarm's owner.key with --owner-key.")
    return key.seed


class Home(AbstractContextManager["Home"]):
    """Anyone may read it. Writing takes `lock`, which one process holds at a time, until `unlock`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self._lock: BinaryIO | None = None
        self._unwritten: set[str] = set()

    def is_established(self) -> bool:
        """Whether a node has made this its home."""
        for name, kind in (("swarm", Swarm), ("identity.key", Key)):
            with suppress(HomeError):
                if self.read(name, kind):
                    return True
        return False

    def lock(self, remedy: str = "Stop it, or give this one its own --home.") -> Self:
        """Makes a home of a folder that is new or empty, and refuses any other that is not one already."""
        try:
            self._prepare()
            file = (self.path / "lock").open("ab")
        except OSError as error:
            raise HomeError(
                f"{self.path} cannot be a home folder ({error.strerror}). Choose another with --home."
            ) from None
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise HomeInUse(f"{self.path} is in use by another node. {remedy}") from None
        self._lock = file
        with suppress(OSError):  # the next write says what is wrong with the disk
            folder.hide_from_git(self.path)
        for leftover in self.path.glob(f"{atomic.TEMPORARY}*"):
            if leftover.is_file():
                leftover.unlink()
        return self

    def _prepare(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self.is_established():
            with suppress(PermissionError):  # it is shared with its owner, on purpose
                folder.make_private(self.path)
        elif names := folder.strangers(self.path):
            if (self.path / "lock").exists():
                self.swarm()  # a home that is damaged, or from a later release, says so
            raise HomeError(
                f"{self.path} is not a home folder, and holds other files, such as {plain(names[0], 80)}."
                " Name a new or empty folder with --home."
            )
        else:
            folder.make_private(self.path)

    def unlock(self) -> None:
        if self._lock:
            fcntl.flock(self._lock, fcntl.LOCK_UN)  # closing would not do, if a data loader has forked since
            self._lock.close()
            self._lock = None

    def __exit__(self, *_: object) -> None:
        self.unlock()

    def explained(self, error: BaseException) -> BaseException:
        """As a `HomeError` with a remedy, if this folder is its cause."""
        if not isinstance(error, OSError) or not str(error.filename or self.path).startswith(str(self.path)):
            return error
        if error.errno == errno.ENOENT:
            return HomeError(
                f"The home folder {self.path} has been deleted or moved, or part of it. Put it back, and"
                " start again. Without it, a volunteer downloads the model anew, and a trainer needs"
                " `pulse handover` or a new invite."
            )
        if error.errno in _UNWRITABLE:
            return HomeError(
                f"The home folder {self.path} cannot be written to: {error.strerror}."
                " Check its disk and its permissions, and start again."
            )
        return error

    def swarm(self) -> Swarm | None:
        return self.read("swarm", Swarm)

    def found(self, name: str | None) -> tuple[Invite, Credentials, SigningKey]:
        """The swarm that this home publishes, created if there is none."""
        swarm = self.swarm()
        if swarm is None:
            owner, trainer = SigningKey(self.key("owner")), SigningKey(self.key("trainer"))
            credentials = Credentials.found(owner, trainer, self.name(name), secrets.token_bytes(16))
            swarm = Swarm(
                FORMAT, Invite(credentials.swarm, secrets.token_bytes(SECRET_BYTES), ()), credentials
            )
            self.write("swarm", swarm)
        if swarm.credentials is None:
            raise HomeError(
                f"{self.path} is a volunteer's home, and cannot publish. Choose another with --home."
            )
        key = self.read("trainer.key", Key)
        if (
            key is None
            or SigningKey(key.seed).public != swarm.credentials.verify(swarm.invite.swarm)[1].trainer
        ):
            raise HomeError(
                f"{self.path} has lost its trainer.key, or handed its swarm over."
                " With the owner's key, `pulse handover` makes a new one."
            )
        return swarm.invite, swarm.credentials, SigningKey(key.seed)

    def join(self, invite: Invite) -> None:
        swarm = self.swarm()
        if swarm and swarm.credentials and (self.path / "trainer.key").exists():
            raise HomeError(f"{self.path} is a trainer's home. Give this node its own --home.")
        if swarm and swarm.invite.swarm != invite.swarm:
            raise HomeError(f"{self.path} belongs to another swarm. Choose another with --home.")
        if swarm is None or swarm.invite != invite:
            self.write("swarm", Swarm(FORMAT, invite, swarm.credentials if swarm else None))

    def appoint(self, invite: Invite, credentials: Credentials, trainer_key: bytes | None) -> None:
        """Without a key, this home is no longer a trainer's, and can follow or seed."""
        if trainer_key:
            self.write("trainer.key", Key(FORMAT, trainer_key))
        self.write("swarm", Swarm(FORMAT, invite, credentials))
        if not trainer_key:
            (self.path / "trainer.key").unlink(missing_ok=True)

    def trust(self) -> tuple[bytes, ...]:
        try:
            return record.announcements if (record := self.read("trust", Trust)) else ()
        except HomeError:  # the neighbours know the same
            return ()

    def remember_trust(self, announcements: tuple[bytes, ...]) -> None:
        self.write_if_room("trust", Trust(FORMAT, announcements))

    def key(self, name: str) -> bytes:
        """An Ed25519 seed, made on first use."""
        key = self.read(f"{name}.key", Key)
        if key is None:
            self.write(f"{name}.key", key := Key(FORMAT, secrets.token_bytes(32)))
        return key.seed

    def name(self, given: str | None) -> str:
        """By default from the node's id, so that it tells nobody anything about the machine."""
        return (
            plain(given or "", MAX_NAME) or f"node-{peer_id_of(SigningKey(self.key('identity')).public)[-6:]}"
        )

    def network(self) -> Network:
        try:
            return self.read("network", Network) or Network()
        except HomeError:
            return Network()

    def last_start(self) -> LastStart:
        return self.read("last-start", LastStart) or LastStart()

    def remember_start(self, start: LastStart, public_mirror: str) -> None:
        """The invite names that mirror from now on."""
        if start != self.last_start():
            self.write_if_room("last-start", start)
        if (swarm := self.swarm()) and swarm.invite.mirror != public_mirror:
            self.write_if_room("swarm", replace(swarm, invite=replace(swarm.invite, mirror=public_mirror)))

    def remember(self, network: Network) -> None:
        self.write_if_room("network", network)

    def write_if_room(self, name: str, record: object) -> None:
        try:
            self.write(name, record)
            self._unwritten.discard(name)
        except OSError as error:
            if name not in self._unwritten:
                log.warning(
                    "The file '%s' was not saved, so a restart will lack it. %s", name, self.explained(error)
                )
            self._unwritten.add(name)

    def read(self, name: str, kind: type[R]) -> R | None:
        try:
            data = (self.path / name).read_bytes()
            body = data[:-_CHECKSUM_BYTES]
            if blobs.hash_of(body)[:_CHECKSUM_BYTES] != data[-_CHECKSUM_BYTES:]:
                raise Malformed("it is damaged; restore it, or choose another --home")
            return wire.unpack(kind, body, format=FORMAT)
        except FileNotFoundError:
            return None
        except (Malformed, OSError) as error:
            raise HomeError(f"{self.path / name} cannot be read: {error}.") from None

    def write(self, name: str, record: object) -> None:
        body = wire.pack(record)
        atomic.write(self.path / name, body + blobs.hash_of(body)[:_CHECKSUM_BYTES], _PRIVATE)
