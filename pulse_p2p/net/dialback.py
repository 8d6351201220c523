"""A member asks a peer whether it can be dialled. The peer tries only the host that asked."""

import asyncio
import re
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Annotated, Any

from pulse_p2p.errors import NetworkError, PeerError
from pulse_p2p.limits import MAX_ADDRESS, MAX_HELLO_BYTES
from pulse_p2p.net import hivemind_api
from pulse_p2p.net.daemon import Daemon
from pulse_p2p.net.stream import FORMAT, Stream, framed
from pulse_p2p.records import peers, wire
from pulse_p2p.records.address import Endpoint
from pulse_p2p.records.keys import Membership

PROTOCOL = f"/pulse-p2p/dialback/{FORMAT}"

_DIAL_SECONDS, _TALK_SECONDS = 4.0, 10.0
_AT_ONCE = 4
_DIRECT = re.compile(r"/ip[46]/([^/]+)/tcp/\d+")


@dataclass(frozen=True)
class Question:
    format: int
    port: int


@dataclass(frozen=True)
class Answer:
    format: int
    host: Annotated[str, wire.Length(MAX_ADDRESS)]
    is_open: bool


async def listen(daemon: Daemon, membership: Membership) -> None:
    turns = asyncio.Semaphore(_AT_ONCE)

    async def answer(info: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        stream, origin = (
            Stream(info.peer_id.to_base58(), reader, writer, False),
            _DIRECT.fullmatch(str(info.addr)),
        )
        with closing(stream), suppress(NetworkError, PeerError, TimeoutError):
            if not origin or turns.locked():
                return
            async with turns, asyncio.timeout(_TALK_SECONDS):
                await stream.greeting(membership, daemon.contact.id)
                port = wire.unpack(Question, await stream.receive(MAX_HELLO_BYTES), format=FORMAT).port
                found = await is_open(Endpoint(origin[1], port))
                stream.write(framed([wire.pack(Answer(FORMAT, origin[1], found))]))
                await stream.receive(0)  # closing first could lose the answer

    await daemon.p2p.add_binary_stream_handler(PROTOCOL, answer)


async def ask(daemon: Daemon, membership: Membership, peer: str, port: int) -> tuple[Endpoint, bool] | None:
    """This machine as that peer sees it, and whether it got through. None if it does not say."""
    with suppress(NetworkError, PeerError, TimeoutError):
        async with asyncio.timeout(_TALK_SECONDS):
            with closing(
                Stream(peer, *await hivemind_api.open_stream(daemon.p2p, peer, PROTOCOL), True)
            ) as stream:
                stream.greet(membership, peers.PeerRecord(peers.FORMAT, daemon.contact, "", "", 0, ""))
                stream.write(framed([wire.pack(Question(FORMAT, port))]))
                answer = wire.unpack(Answer, await stream.receive(MAX_HELLO_BYTES), format=FORMAT)
                return Endpoint(answer.host, port), answer.is_open
    return None


async def is_open(endpoint: Endpoint) -> bool:
    try:
        _, writer = await asyncio.wait_for(
            asyncio.open_connection(endpoint.host, endpoint.port), _DIAL_SECONDS
        )
    except OSError:
        return False
    writer.close()
    return True
