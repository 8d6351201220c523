"""Keeps one two-way stream to each neighbour, and enough neighbours."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any, Protocol

from pulse_p2p.errors import NetworkError, NewerFormat, PeerError
from pulse_p2p.limits import MAX_HANDSHAKES
from pulse_p2p.net import hivemind_api
from pulse_p2p.net.daemon import Daemon
from pulse_p2p.net.loop import tick
from pulse_p2p.net.stream import LENGTH_BYTES, PROTOCOL, Stream, framed
from pulse_p2p.net.throttle import Throttle
from pulse_p2p.records.keys import Membership
from pulse_p2p.records.peers import TRAINER, PeerRecord
from pulse_p2p.swarm import messages
from pulse_p2p.swarm.mesh.book import AddressBook, Entry
from pulse_p2p.text import plain

log = logging.getLogger(__name__)

_HELLO_SECONDS = 20
_COMPLAIN_SECONDS = 30


class Listener(Protocol):
    def record(self) -> PeerRecord: ...
    def starving(self) -> bool: ...
    def admits(self, record: PeerRecord) -> bool: ...
    def connected(self, record: PeerRecord) -> None: ...
    def disconnected(self, peer: str) -> None: ...
    def received(self, peer: str, message: messages.Message, size: int) -> None: ...


class Mesh:
    def __init__(
        self,
        daemon: Daemon,
        membership: Membership,
        book: AddressBook,
        wanted: int,
        listener: Listener,
        on_reached: Callable[[str], None],
        upload: Throttle,
        download: Throttle,
    ) -> None:
        self.streams: dict[str, Stream] = {}
        self._daemon, self._membership, self._book = daemon, membership, book
        self._wanted, self._listener, self._on_reached = wanted, listener, on_reached
        self._upload, self._download = upload, download
        self._held: asyncio.Queue[tuple[Stream, bytes]] = asyncio.Queue()  # back, by the upload's limit
        self._dialling: set[str] = set()
        self._handshakes = 0
        self._complained_at: float | None = None
        self._tasks = asyncio.TaskGroup()
        self._now = asyncio.get_running_loop().time

    @property
    def needs_peers(self) -> bool:
        return len(self.streams) < self._wanted or self._listener.starving()

    async def listen(self) -> None:
        await self._daemon.p2p.add_binary_stream_handler(PROTOCOL, self._on_stream)

    async def run(self) -> None:
        async with self._tasks:
            self._tasks.create_task(self._release())
            while True:
                self._dial_more()
                await tick()

    def send(self, peer: str, batch: list[messages.Message]) -> int:
        """Never waits. Returns the bytes that this puts on the stream."""
        stream, size = self.streams.get(peer), 0
        for group in messages.writes(batch):
            data = framed(map(messages.encode, group))
            size += len(data)
            if stream and self._upload.rate:
                stream.hold(len(data))
                self._held.put_nowait((stream, data))
            elif stream:
                stream.write(data)
        return size

    def drop(self, peer: str, reason: str, dishonest: bool) -> None:
        if dishonest:
            log.warning("Dropped peer %s: %s.", peer, plain(reason))
            self._book.ban(peer, self._now())
        else:
            log.info("Closed the stream to %s for now: %s.", peer, plain(reason))
        if stream := self.streams.get(peer):
            self._remove(stream)

    async def _release(self) -> None:
        while True:
            stream, data = await self._held.get()
            if self.streams.get(stream.peer) is stream:
                await self._upload.take(len(data))
                stream.hold(-len(data))
                stream.write(data)

    def _dial_more(self) -> None:
        taken, starving = {*self.streams, *self._dialling}, self._listener.starving()
        for entry in self._book.to_dial(self._wanted, taken, self._daemon.contact.id, starving, self._now()):
            self._dialling.add(entry.contact.id)
            self._tasks.create_task(self._dial(entry))

    async def _dial(self, entry: Entry) -> None:
        peer, stream = entry.contact.id, None
        try:
            try:
                await self._daemon.connect(entry.contact)
                self._on_reached(peer)
                async with asyncio.timeout(_HELLO_SECONDS):
                    stream = Stream(
                        peer, *await hivemind_api.open_stream(self._daemon.p2p, peer, PROTOCOL), True
                    )
                    stream.greet(self._membership, self._listener.record())
                    record = await stream.greeting(self._membership, self._daemon.contact.id)
            except (NetworkError, PeerError, TimeoutError) as error:
                self._book.rest(peer, self._now())
                self._complain(entry, error, refused=stream is not None)
                return
            finally:
                self._dialling.discard(peer)
            if self._admits(stream, record):
                await self._serve(stream, record)
        finally:
            if stream:
                stream.close()

    def _complain(self, entry: Entry, error: Exception, refused: bool) -> None:
        quiet = self._complained_at is not None and self._now() - self._complained_at < _COMPLAIN_SECONDS
        if (
            entry.is_entry_point
            and not self.streams
            and not quiet
            and not self._dialling - {entry.contact.id}
        ):
            self._complained_at = self._now()
            is_unexplained = refused and not isinstance(error, NewerFormat)
            reason = (
                "it is full, or belongs to another swarm" if is_unexplained else plain(error) or "no answer"
            )
            log.warning(
                "Cannot reach the swarm at %s: %s. Still trying; --peer adds an entry point.",
                entry.contact.endpoints[0],
                reason,
            )

    async def _on_stream(self, info: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        stream = Stream(info.peer_id.to_base58(), reader, writer, False)
        if self._handshakes >= MAX_HANDSHAKES or self._book.is_banned(stream.peer, self._now()):
            stream.close()
            return
        accepting = self._accept(stream)
        try:
            self._tasks.create_task(accepting)
            self._handshakes += 1
        except RuntimeError:  # the mesh is not running
            accepting.close()
            stream.close()

    async def _accept(self, stream: Stream) -> None:
        try:
            try:
                async with asyncio.timeout(_HELLO_SECONDS):
                    record = await stream.greeting(self._membership, self._daemon.contact.id)
            except (NetworkError, PeerError, TimeoutError):
                return
            finally:
                self._handshakes -= 1
            if self._admits(stream, record):
                stream.greet(self._membership, self._listener.record())
                await self._serve(stream, record)
        finally:
            stream.close()

    def _admits(self, stream: Stream, record: PeerRecord) -> bool:
        existing = self.streams.get(stream.peer)
        if existing is None:
            return self._listener.admits(record)
        # When both sides dial at once, both keep the stream that the lower id dialled.
        lower = self._daemon.contact.id < stream.peer
        return existing.dialled == stream.dialled or stream.dialled == lower

    async def _serve(self, stream: Stream, record: PeerRecord) -> None:
        peer = stream.peer
        if existing := self.streams.get(peer):
            self._remove(existing)
        self.streams[peer] = stream
        self._book.met(record.contact, record.role == TRAINER, self._now())
        self._listener.connected(record)
        try:
            while True:
                frame = await stream.receive()
                await self._download.take(len(frame))
                message = messages.decode(frame)
                if self.streams.get(peer) is not stream:
                    return
                if message is not None:
                    self._listener.received(peer, message, LENGTH_BYTES + len(frame))
        except NetworkError:
            log.debug("Peer %s left.", peer)
        except PeerError as error:
            self.drop(peer, str(error), dishonest=True)
        finally:
            self._remove(stream)

    def _remove(self, stream: Stream) -> None:
        stream.close()
        if self.streams.get(stream.peer) is stream:
            del self.streams[stream.peer]
            self._book.rest(stream.peer, self._now())
            self._listener.disconnected(stream.peer)
