"""A member asks a peer how it looks from outside. The peer dials back only the host that asked."""

import asyncio
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Annotated, Any

from pulse_p2p.errors import NetworkError, PeerError
from pulse_p2p.limits import MAX_ADDRESS, MAX_HELLO_BYTES
from pulse_p2p.net import hivemind_api
from pulse_p2p.net.daemon import Daemon, is_open
from pulse_p2p.net.stream import Stream, framed
from pulse_p2p.records import peers, wire
from pulse_p2p.records.address import Contact, Endpoint
from pulse_p2p.records.keys import Membership

PROTOCOL = "/pulse-p2p/dialback/1"

_TALK_SECONDS = 10.0
_PROBES = 3  # the daemon tries TCP a moment after UDP, and on a busy machine TCP may win
_AT_ONCE = 32  # a closed port takes the whole time, and most newcomers have one


@dataclass(frozen=True)
class Answer:
    host: Annotated[str, wire.Length(MAX_ADDRESS)]
    is_open: bool
    udp_port: int | None = None  # that the question came from, if it came over UDP

    def __post_init__(self) -> None:
        Endpoint(self.host, self.udp_port or 0)  # raises if they are not valid


async def listen(daemon: Daemon, membership: Membership) -> None:
    turns = asyncio.Semaphore(_AT_ONCE)

    async def answer(info: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        stream = Stream(info, reader, writer, False)
        with closing(stream), suppress(NetworkError, PeerError, TimeoutError):
            if not (origin := stream.origin) or turns.locked():
                return
            async with turns, asyncio.timeout(_TALK_SECONDS):
                await stream.greeting(membership, daemon.contact.id)
                port = wire.unpack(int, await stream.receive(MAX_HELLO_BYTES))  # 0 for none
                found = port > 0 and await is_open(Endpoint(origin.host, port))
                reply = Answer(origin.host, found, origin.port if stream.is_udp else None)
                stream.write(framed([wire.pack(reply)]))
                await stream.receive(0)  # closing first could lose the answer

    await daemon.p2p.add_binary_stream_handler(PROTOCOL, answer)


async def ask(daemon: Daemon, membership: Membership, peer: str, port: int) -> tuple[Endpoint, bool] | None:
    """This machine as that peer sees it, and whether it got through. None if it does not say."""
    with suppress(NetworkError, PeerError, TimeoutError):
        async with asyncio.timeout(_TALK_SECONDS):
            with closing(Stream(*await hivemind_api.open_stream(daemon.p2p, peer, PROTOCOL), True)) as stream:
                answer = await _exchange(daemon, membership, stream, port)
                return Endpoint(answer.host, port), answer.is_open
    return None


async def probe(daemon: Daemon, membership: Membership, contact: Contact) -> Endpoint | None:
    """This node's UDP port as that peer sees it, or None if UDP does not get through.

    The daemon uses one connection for each peer, so this ends whatever else is open to that one.
    """
    daemon.probing[contact.id] = done = asyncio.Event()
    try:
        await daemon.disconnect(contact.id)
        for _ in range(_PROBES):
            answer = None
            with suppress(NetworkError, PeerError, TimeoutError):
                async with asyncio.timeout(_TALK_SECONDS):
                    await daemon.connect(contact, contact.endpoints)
                    opened = await hivemind_api.open_stream(daemon.p2p, contact.id, PROTOCOL)
                    with closing(Stream(*opened, True)) as stream:
                        answer = await _exchange(daemon, membership, stream, 0) if stream.is_udp else None
            await daemon.disconnect(contact.id)
            if answer and answer.udp_port:
                return Endpoint(answer.host, answer.udp_port)
        return None
    finally:
        del daemon.probing[contact.id]
        done.set()


async def _exchange(daemon: Daemon, membership: Membership, stream: Stream, port: int) -> Answer:
    stream.greet(membership, peers.PeerRecord(daemon.contact, "", "", 0, ""))
    stream.write(framed([wire.pack(port)]))
    return wire.unpack(Answer, await stream.receive(MAX_HELLO_BYTES))
