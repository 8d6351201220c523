"""The encrypted link between the trainer and a volunteer: messages of any size, in small records."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from pulse_p2p.errors import Malformed, NetworkError
from pulse_p2p.limits import MAX_LINE_RECORD_BYTES, MAX_UNSENT_BYTES
from pulse_p2p.net.stream import Stream
from pulse_p2p.net.switchboard import SILENCE_SECONDS, Switchboard
from pulse_p2p.rollouts.protocol import MESSAGES, Message
from pulse_p2p.rollouts.sealing import Handshake

_MORE, _LAST = b"\0", b"\1"
_PAYLOAD_BYTES = MAX_LINE_RECORD_BYTES - 17  # less that byte and the seal's tag


class Channel:
    def __init__(self, stream: Stream, board: Switchboard, handshake: Handshake, limit: int) -> None:
        """`limit` is the largest message that it takes."""
        self._stream, self._board, self._handshake, self._limit = stream, board, handshake, limit
        self._outbox: asyncio.Queue[bytes] = asyncio.Queue()
        self.unsent = 0

    def send(self, message: Message) -> None:
        """Never waits. A peer that does not read is cut off."""
        self.unsent += len(data := MESSAGES.encode(message))
        if self.unsent > MAX_UNSENT_BYTES:
            self.close()
        else:
            self._outbox.put_nowait(data)

    def close(self) -> None:
        self._stream.close()

    async def run(self, receive: Callable[[Message], None]) -> None:
        """Until it is cut, or falls silent. Raises `PeerError` for what should not have been sent."""
        writing = asyncio.create_task(self._write())
        try:
            with suppress(NetworkError, TimeoutError):
                while True:
                    if data := await self._read():
                        receive(MESSAGES.decode(data))
        finally:
            writing.cancel()
            self.close()

    async def _read(self) -> bytes:
        data = bytearray()
        while True:
            record = self._handshake.receiving.open(await self._board.receive(self._stream))
            data += record[1:]
            if len(data) > self._limit:
                raise Malformed(f"a message is over the limit of {self._limit} bytes")
            if record[:1] != _MORE:
                return bytes(data)

    async def _write(self) -> None:
        with suppress(NetworkError):
            while True:
                data = b""  # shows that this end is alive
                with suppress(TimeoutError):
                    async with asyncio.timeout(SILENCE_SECONDS / 5):
                        data = await self._outbox.get()
                for start in range(0, len(data) or 1, _PAYLOAD_BYTES):
                    end = start + _PAYLOAD_BYTES
                    record = (_MORE if end < len(data) else _LAST) + data[start:end]
                    await self._board.send(self._stream, self._handshake.sending.close(record))
                self.unsent -= len(data)
