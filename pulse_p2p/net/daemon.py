"""Runs the libp2p daemon that hivemind ships.

It is started here rather than by hivemind so that it gets exactly these flags (no port mapping, no public
bootstrap peers), its own session, and a supervisor. It ends by itself when this process dies.
"""

import asyncio
import ctypes
import errno
import itertools
import os
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pulse_p2p.errors import NetworkError
from pulse_p2p.limits import MAX_ADDRESSES, MAX_KNOWN_PEERS, MAX_VOLUNTEERS
from pulse_p2p.machine import allow_open_files
from pulse_p2p.net import hivemind_api, interfaces
from pulse_p2p.net.loop import tick
from pulse_p2p.net.sockets_folder import sockets_folder
from pulse_p2p.records.address import Contact, Endpoint
from pulse_p2p.records.keys import SigningKey
from pulse_p2p.text import plain

_START_SECONDS = 120  # slow machines miss hivemind's 15
_CONNECT_SECONDS, _KNOCK_SECONDS = 15, 4
_MISSES = 3  # dials that fail in a row before a node knocks first
_CHECK_TICKS, _HUNG_SECONDS = 40, 30.0
_STARTS = 3
_CONNECTIONS = MAX_VOLUNTEERS + 512
# One thread carries far more than a home link, and wakes no others to do so.
_ENVIRONMENT = {"GOLOG_LOG_LEVEL": "fatal", "GOMAXPROCS": "1", "GOGC": "200"}
# It ignores `-relay=0`. It would relay for any stranger, and spend 0.2 s and 25 MB on getting ready to.
_CONFIG = '{"Relay": {"Enabled": false}}'
_SET_TIMER_SLACK, _SLACK_NANOSECONDS = 29, 2_000_000


@dataclass
class Daemon:
    p2p: Any
    contact: Contact
    loopback_only: bool
    process: subprocess.Popen[bytes]
    identity: SigningKey
    probing: dict[str, asyncio.Event] = field(default_factory=dict)  # peers that must not be dialled just now
    _misses: dict[Contact, int] = field(default_factory=dict)

    def reachable(self, contact: Contact) -> Contact | None:
        """The part of a contact that this node may dial."""
        endpoints = tuple(e for e in contact.endpoints if e.is_loopback or not self.loopback_only)
        return Contact(contact.id, endpoints) if endpoints and contact.id != self.contact.id else None

    async def connect(self, contact: Contact, udp: Sequence[Endpoint] = ()) -> None:
        """Over TCP to the contact's endpoints, and over QUIC to `udp`, which gets a head start.

        It returns at once if there is a connection already, of either kind.
        """
        allowed = self.reachable(contact)
        addresses = [endpoint.multiaddr for endpoint in allowed.endpoints] if allowed else []
        addresses += [] if self.loopback_only else [endpoint.quic_multiaddr for endpoint in udp]
        if not addresses:
            raise NetworkError("it has no loopback address, and this node listens on loopback alone")
        if allowed and not udp:
            await self._knock_if_gone(allowed)
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                if not udp and (probe := self.probing.get(contact.id)):
                    await probe.wait()
                await hivemind_api.connect(self.p2p, contact.id, addresses)
        except TimeoutError:
            raise NetworkError("no answer") from None
        self._misses.pop(allowed or contact, None)

    async def _knock_if_gone(self, contact: Contact) -> None:
        """Each dial that fails makes the daemon refuse that address for longer, up to five minutes.

        So a peer that has been away for a while is left to the daemon only once its port answers.
        """
        self._misses[contact] = (misses := self._misses.pop(contact, 0)) + 1
        if len(self._misses) > MAX_KNOWN_PEERS:
            del self._misses[next(iter(self._misses))]
        if misses >= _MISSES and not any(await asyncio.gather(*map(is_open, contact.endpoints))):
            raise NetworkError("no answer")

    async def disconnect(self, peer: str) -> None:
        """Ends every stream to that peer."""
        await hivemind_api.disconnect(self.p2p, peer)

    async def ended(self) -> None:
        """Returns when it has died or hangs. hivemind notices neither."""
        for ticks in itertools.count(1):
            await tick()
            if self.process.poll() is not None:
                return
            if ticks % _CHECK_TICKS == 0 and not await hivemind_api.answers(self.p2p, _HUNG_SECONDS):
                return


async def is_open(endpoint: Endpoint) -> bool:
    try:
        _, writer = await asyncio.wait_for(
            asyncio.open_connection(endpoint.host, endpoint.port), _KNOCK_SECONDS
        )
    except OSError:
        return False
    writer.close()
    return True


def claim(listen: Endpoint) -> Endpoint:
    """The address with its host and port made definite. The daemon would share a busy port without a word."""
    try:
        family, _, _, _, address = socket.getaddrinfo(listen.host, listen.port, type=socket.SOCK_STREAM)[0]
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(address)
            return Endpoint(*probe.getsockname()[:2])
    except OSError as error:
        remedy = (
            "Choose another port" if error.errno == errno.EADDRINUSE else "Use an address of this machine"
        )
        raise NetworkError(f"Cannot listen on {listen}: {error.strerror}. {remedy}.") from None


@asynccontextmanager
async def run_daemon(
    identity: bytes,
    listen: Endpoint,
    home: Path | None,
    *,
    accept: bool = True,
    announce: Sequence[Endpoint] = (),
) -> AsyncIterator[Daemon]:
    """Without `accept` it opens no port, and `listen` says only whether it keeps to loopback."""
    allow_open_files(4 * _CONNECTIONS)  # a channel that is passed on has two sockets, and HTTP has its own
    with sockets_folder(home) as folder:
        control, key, output = folder / "control", folder / "key", folder / "output"
        key.write_bytes(b"\x08\x01\x12\x40" + identity + SigningKey(identity).public)  # libp2p's protobuf
        endpoints = tuple(dict.fromkeys([*announce, *(interfaces.advertised(listen) if accept else ())]))
        (config := folder / "config").write_text(_CONFIG)
        flags = [f"-listen=/unix{control}", f"-id={key}", f"-f={config}"]
        flags += _flags(listen, endpoints if accept else None)
        process, p2p = await _start(flags, control, output)
        try:
            key.unlink()
            contact = Contact(p2p.peer_id.to_base58(), endpoints[:MAX_ADDRESSES])
            yield Daemon(p2p, contact, listen.is_loopback, process, SigningKey(identity))
        finally:
            try:
                await p2p.shutdown()
            finally:
                process.kill()
                process.wait()


async def _start(flags: list[str], control: Path, output: Path) -> tuple[subprocess.Popen[bytes], Any]:
    """A start sometimes fails once, as when the last daemon has yet to let go of the port."""
    for tries_left in reversed(range(_STARTS)):
        control.unlink(missing_ok=True)
        process = _spawn(flags, output)
        try:
            return process, await _attach(process, control, output)
        except BaseException as error:
            process.kill()
            process.wait()
            if not tries_left or not isinstance(error, NetworkError):
                raise
        await asyncio.sleep(0.5)
    raise AssertionError("the last try returns or raises")


def _flags(listen: Endpoint, endpoints: Sequence[Endpoint] | None) -> list[str]:
    """With no endpoints, it opens no port."""
    flags = ["-b=0", "-natPortMap=0", "-autoRelay=0", "-connManager=1", f"-idleTimeout={_START_SECONDS}s"]
    # By default it cuts connections at random once it has 512.
    flags += [f"-connLo={_CONNECTIONS}", f"-connHi={_CONNECTIONS + 256}"]
    flags += ["-tls=0", "-noise=1"]  # Noise's records are larger than those of TLS, and cost less CPU time
    flags += ["-autonat=0", "-relay=0"]  # their dials and relayed connections would get in the way of a punch
    if endpoints is None:
        flags.append("-noListenAddrs=1")
    else:
        flags.append(f"-hostAddrs={listen.multiaddr},{listen.quic_multiaddr}")
        # libp2p prefers QUIC wherever it knows of it, and that costs three times the CPU time of TCP.
        told = [endpoint for endpoint in endpoints if not endpoint.is_loopback] or endpoints or [listen]
        flags.append(f"-announceAddrs={','.join(endpoint.multiaddr for endpoint in told)}")
    if listen.is_loopback:  # libp2p's own routing table would dial whatever addresses its peers name
        return flags
    return [*flags, "-dhtClient=1" if endpoints is None else "-dhtServer=1"]


def _spawn(flags: list[str], output: Path) -> subprocess.Popen[bytes]:
    program = hivemind_api.load().daemon
    try:
        with output.open("wb") as file, _lazy_timers():
            return subprocess.Popen(
                [program, *flags],
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                env=os.environ | _ENVIRONMENT,
                start_new_session=True,  # Ctrl-C is for this process, which still has things to say
            )
    except OSError as error:
        raise NetworkError(
            f"hivemind's daemon {program} cannot run ({error.strerror}). It needs Linux, macOS or WSL."
        ) from None


@contextmanager
def _lazy_timers() -> Iterator[None]:
    """Lets the timers of a child that is started meanwhile fire late.

    After each packet, Go's scheduler watches itself with naps of 20 microseconds. Those wake-ups would be a
    third of the daemon's CPU time.
    """
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else lambda *_: 0
    prctl(_SET_TIMER_SLACK, ctypes.c_ulong(_SLACK_NANOSECONDS))
    try:
        yield
    finally:
        prctl(_SET_TIMER_SLACK, ctypes.c_ulong(0))  # this thread's default


async def _attach(process: subprocess.Popen[bytes], control: Path, output: Path) -> Any:
    deadline = asyncio.get_running_loop().time() + _START_SECONDS
    while b"Peer ID:" not in (said := output.read_bytes()):
        if process.poll() is not None or asyncio.get_running_loop().time() > deadline:
            raise NetworkError(
                f"The libp2p daemon did not start: {plain(said[-300:].decode(errors='replace'))}"
            )
        await asyncio.sleep(0.02)
    return await hivemind_api.attach(control)
