"""Lets in the streams of one protocol: a few strangers at a time, and only members beyond the greeting."""

import asyncio
import logging
from abc import ABC, abstractmethod
from contextlib import closing
from typing import Any

from pulse_p2p.errors import NetworkError, OtherProtocol, PeerError
from pulse_p2p.limits import MAX_HANDSHAKES
from pulse_p2p.net.daemon import Daemon
from pulse_p2p.net.stream import Stream
from pulse_p2p.records.keys import Membership
from pulse_p2p.records.peers import PeerRecord

log = logging.getLogger(__name__)

HELLO_SECONDS = 20


class Acceptor(ABC):
    """Streams are answered while a subclass has entered `_tasks`, and end when it leaves."""

    def __init__(self, daemon: Daemon, membership: Membership, protocol: str) -> None:
        self._daemon, self.membership, self._protocol = daemon, membership, protocol
        self._tasks = asyncio.TaskGroup()
        self._strangers = 0  # streams that have not proved the secret yet
        self._has_met_other_protocol = False

    async def listen(self) -> None:
        await self._daemon.p2p.add_binary_stream_handler(self._protocol, self._on_stream)

    @abstractmethod
    def _refuses(self, peer: str) -> bool:
        """Before anything is read."""

    @abstractmethod
    async def _answer(self, stream: Stream, record: PeerRecord) -> None:
        """A member has called. The stream is closed afterwards."""

    async def _greeting(self, stream: Stream) -> PeerRecord:
        try:
            return await stream.greeting(self.membership, self._daemon.contact.id)
        except OtherProtocol as error:
            if not self._has_met_other_protocol:
                self._has_met_other_protocol = True
                log.warning("Peer %s was turned away: %s.", stream.peer, error)
            raise

    async def _on_stream(self, info: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        stream = Stream(info, reader, writer, False)
        if self._strangers >= MAX_HANDSHAKES or self._refuses(stream.peer):
            stream.close()
            return
        accepting = self._accept(stream)
        try:
            self._tasks.create_task(accepting)
            self._strangers += 1
        except RuntimeError:  # it is not running
            accepting.close()
            stream.close()

    async def _accept(self, stream: Stream) -> None:
        with closing(stream):
            try:
                async with asyncio.timeout(HELLO_SECONDS):
                    record = await self._greeting(stream)
            except (NetworkError, PeerError, TimeoutError):
                return
            finally:
                self._strangers -= 1
            await self._answer(stream, record)
