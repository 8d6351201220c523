"""A libp2p stream as capped frames, and the greeting that opens it."""

import asyncio
import hmac
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from pulse_p2p.errors import Malformed, NetworkError, OtherProtocol, Untrusted
from pulse_p2p.limits import MAX_FRAME_BYTES, MAX_HELLO_BYTES, MAX_UNSENT_BYTES
from pulse_p2p.net.throttle import Pacer
from pulse_p2p.records import wire
from pulse_p2p.records.address import Endpoint
from pulse_p2p.records.keys import Membership
from pulse_p2p.records.peers import PeerRecord

PROTOCOL = "/pulse-p2p/1"  # the same in every release, so that any two can greet
LENGTH_BYTES = 4

_DIRECT = re.compile(r"/ip[46]/([^/]+)/(tcp|udp)/(\d+)(?:/quic-v1)?")


def framed(frames: Iterable[bytes]) -> bytes:
    return b"".join(part for frame in frames for part in (len(frame).to_bytes(LENGTH_BYTES, "little"), frame))


@dataclass(frozen=True)
class Hello:
    """Its first two fields are the same in every protocol."""

    protocol: int
    proof: wire.Hash
    record: PeerRecord
    seen: Endpoint | None = None  # where the sender sees the receiver


class Stream:
    def __init__(
        self, info: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, dialled: bool
    ) -> None:
        """`info` is the daemon's."""
        self.peer: str = info.peer_id.to_base58()
        direct = _DIRECT.fullmatch(str(info.addr))
        self.origin = Endpoint(direct[1], int(direct[3])) if direct else None  # of the peer's packets
        self.is_udp = bool(direct and direct[2] == "udp")
        self.seen: Endpoint | None = None  # from the peer's greeting
        self.dialled = dialled  # by this node
        self._reader, self._writer = reader, writer
        self._held = 0
        self._pacer = Pacer()

    async def receive(self, limit: int = MAX_FRAME_BYTES) -> bytes:
        try:
            length = int.from_bytes(await self._reader.readexactly(LENGTH_BYTES), "little")
            if length > limit:
                raise Malformed(f"a frame of {length} bytes is over the limit of {limit}")
            await self._pacer.take()
            return await self._reader.readexactly(length)
        except (EOFError, OSError):
            raise NetworkError("it closed the connection") from None

    def write(self, data: bytes) -> None:
        """Never waits. A peer that does not read is cut off, which its reader then reports."""
        if not self._writer.transport.is_closing():
            self._writer.transport.write(data)
            self.hold(0)

    async def drain(self) -> None:
        """Waits while the daemon takes no more."""
        try:
            await self._writer.drain()
        except (OSError, RuntimeError):
            raise NetworkError("it closed the connection") from None

    def hold(self, size: int) -> None:
        """Counts bytes that wait elsewhere to be written, so that they too are capped."""
        self._held += size
        transport = self._writer.transport
        if not transport.is_closing() and self._held + transport.get_write_buffer_size() > MAX_UNSENT_BYTES:
            self.close()

    def close(self) -> None:
        self._writer.transport.abort()

    def greet(self, membership: Membership, own: PeerRecord) -> None:
        hello = Hello(wire.PROTOCOL, membership.proof(own.contact.id, self.peer), own, self.origin)
        self.write(framed([wire.pack(hello)]))

    async def greeting(self, membership: Membership, own_id: str) -> PeerRecord:
        match fields := wire.parse(await self.receive(MAX_HELLO_BYTES)):
            case (int(protocol), bytes(proof), *_):
                if not hmac.compare_digest(proof, membership.proof(self.peer, own_id)):
                    raise Untrusted("it does not have this swarm's invite")
                if protocol != wire.PROTOCOL:
                    raise OtherProtocol(wire.other_protocol(protocol))
        hello = wire.convert(Hello, fields)
        if hello.record.contact.id != self.peer:
            raise Untrusted("it claims another peer's id")
        self.seen = hello.seen
        return hello.record
