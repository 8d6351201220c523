"""Keeps one two-way stream to each neighbour, and enough neighbours."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress
from typing import Any, Protocol

from pulse_p2p.errors import NetworkError, OtherProtocol, PeerError
from pulse_p2p.limits import MAX_HANDSHAKES
from pulse_p2p.net import hivemind_api
from pulse_p2p.net.daemon import Daemon
from pulse_p2p.net.loop import tick
from pulse_p2p.net.stream import LENGTH_BYTES, PROTOCOL, Stream, framed
from pulse_p2p.net.throttle import Throttle
from pulse_p2p.records.address import Contact
from pulse_p2p.records.keys import Membership
from pulse_p2p.records.peers import TRAINER, PeerRecord
from pulse_p2p.swarm import messages
from pulse_p2p.swarm.commands import Meet
from pulse_p2p.swarm.mesh.book import AddressBook, Entry
from pulse_p2p.swarm.mesh.whereabouts import Route
from pulse_p2p.text import plain

log = logging.getLogger(__name__)

_HELLO_SECONDS = 20
_TCP_SECONDS = 3.0
_COMPLAIN_SECONDS = 30
_REFUSED = "it is full, belongs to another swarm, or must upgrade pulse-p2p"


class Listener(Protocol):
    def record(self) -> PeerRecord: ...
    def starving(self) -> bool: ...
    def is_finished(self) -> bool: ...
    def dial_target(self) -> int: ...
    def admits(self, record: PeerRecord, route: Route | None) -> bool: ...
    def connected(self, record: PeerRecord, route: Route | None) -> None: ...
    def disconnected(self, peer: str) -> None: ...
    def received(self, peer: str, message: messages.Message, size: int) -> None: ...


class Mesh:
    def __init__(
        self,
        daemon: Daemon,
        membership: Membership,
        book: AddressBook,
        listener: Listener,
        on_reached: Callable[[str], None],
        upload: Throttle,
        download: Throttle,
    ) -> None:
        self.streams: dict[str, Stream] = {}
        self._daemon, self._membership, self._book = daemon, membership, book
        self._listener, self._on_reached = listener, on_reached
        self._upload, self._download = upload, download
        self._held: asyncio.Queue[tuple[Stream, bytes]] = asyncio.Queue()  # back, by the upload's limit
        self._dialling: set[str] = set()
        self._handshakes = 0
        self._complained_at: float | None = None
        self._has_met_other_protocol = False
        self._tasks = asyncio.TaskGroup()
        self._now = asyncio.get_running_loop().time

    @property
    def needs_peers(self) -> bool:
        return len(self.streams) < self._listener.dial_target() or self._listener.starving()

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
        self.leave(peer)

    def leave(self, peer: str) -> None:
        if stream := self.streams.get(peer):
            self._remove(stream)

    def meet(self, meet: Meet) -> None:
        if not self._book.is_banned(meet.peer, self._now()):
            if not meet.tcp and (entry := self._book.entries.get(meet.peer)):
                entry.is_closed = not entry.is_entry_point  # a dial under way would succeed with the punch
            self._tasks.create_task(self._meet(meet))

    async def _release(self) -> None:
        while True:
            stream, data = await self._held.get()
            if self.streams.get(stream.peer) is stream:
                await self._upload.take(len(data))
                stream.hold(-len(data))
                stream.write(data)

    def _dial_more(self) -> None:
        taken, starving = {*self.streams, *self._dialling}, self._listener.starving()
        target, own_id = self._listener.dial_target(), self._daemon.contact.id
        for entry in self._book.to_dial(target, taken, own_id, starving, self._now()):
            self._dialling.add(entry.contact.id)
            self._tasks.create_task(self._dial(entry))

    async def _dial(self, entry: Entry) -> None:
        peer, stream = entry.contact.id, None
        try:
            try:
                await self._daemon.connect(entry.contact)
                if not entry.is_closed:  # or else others could not reach it as a node of the DHT
                    self._on_reached(peer)
                stream = await self._open(peer)
                record = await self._exchange_greetings(stream)
            except (NetworkError, PeerError, TimeoutError) as error:
                self._book.rest(peer, self._now())
                self._complain(entry, error, refused=stream is not None)
                return
            finally:
                self._dialling.discard(peer)
            await self._serve_if_admitted(stream, record)
        finally:
            if stream:
                stream.close()

    async def _meet(self, meet: Meet) -> None:
        with suppress(NetworkError, PeerError, TimeoutError):
            await self._reach(meet)
            if meet.opens and meet.peer not in self.streams:
                with closing(await self._open(meet.peer)) as stream:
                    await self._serve_if_admitted(stream, await self._exchange_greetings(stream))

    async def _reach(self, meet: Meet) -> None:
        """Where TCP is tried, both sides start the punch at the same time after it, however soon it fails."""
        punch_at = self._now() + (_TCP_SECONDS if meet.tcp or meet.awaits_tcp else 0)
        with suppress(NetworkError, TimeoutError):
            async with asyncio.timeout_at(punch_at):
                if meet.tcp:
                    return await self._daemon.connect(Contact(meet.peer, meet.tcp))
        await asyncio.sleep(punch_at - self._now())
        if meet.peer not in self.streams:
            await self._daemon.connect(Contact(meet.peer, ()), [meet.udp] if meet.udp else [])
        return None

    async def _open(self, peer: str) -> Stream:
        async with self._in_time(peer):
            return Stream(*await hivemind_api.open_stream(self._daemon.p2p, peer, PROTOCOL), True)

    async def _exchange_greetings(self, stream: Stream) -> PeerRecord:
        stream.greet(self._membership, self._listener.record())
        async with self._in_time(stream.peer):
            return await stream.greeting(self._membership, self._daemon.contact.id)

    @asynccontextmanager
    async def _in_time(self, peer: str) -> AsyncIterator[None]:
        """The daemon would go on using a connection that has died unnoticed, as when an address changes."""
        try:
            async with asyncio.timeout(_HELLO_SECONDS):
                yield
        except TimeoutError:
            await self._daemon.disconnect(peer)
            raise

    async def _serve_if_admitted(self, stream: Stream, record: PeerRecord) -> None:
        if self._admits(stream, record):
            await self._serve(stream, record)

    def _complain(self, entry: Entry, error: Exception, refused: bool) -> None:
        quiet = self._complained_at is not None and self._now() - self._complained_at < _COMPLAIN_SECONDS
        if (
            entry.is_entry_point
            and not self.streams
            and not (quiet or self._listener.is_finished())
            and not self._dialling - {entry.contact.id}
        ):
            self._complained_at = self._now()
            is_unexplained = refused and not isinstance(error, OtherProtocol)
            reason = _REFUSED if is_unexplained else plain(error) or "no answer"
            log.warning(
                "Cannot reach the swarm at %s: %s. Still trying; --peer adds an entry point.",
                entry.contact.endpoints[0],
                reason,
            )

    async def _on_stream(self, info: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        stream = Stream(info, reader, writer, False)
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
                    record = await self._await_greeting(stream)
            except (NetworkError, PeerError, TimeoutError):
                return
            finally:
                self._handshakes -= 1
            if self._admits(stream, record):
                stream.greet(self._membership, self._listener.record())
                await self._serve(stream, record)
        finally:
            stream.close()

    async def _await_greeting(self, stream: Stream) -> PeerRecord:
        try:
            return await stream.greeting(self._membership, self._daemon.contact.id)
        except OtherProtocol as error:
            if not self._has_met_other_protocol:
                self._has_met_other_protocol = True
                log.warning("Peer %s was turned away: %s.", stream.peer, error)
            stream.greet(self._membership, self._listener.record())  # so that it can tell its user
            await stream.receive(0)  # closing first could lose that
            raise

    def _admits(self, stream: Stream, record: PeerRecord) -> bool:
        existing = self.streams.get(stream.peer)
        if existing is None:
            return self._listener.admits(record, _route(stream, record))
        # When both sides dial at once, both keep the stream that the lower id dialled.
        lower = self._daemon.contact.id < stream.peer
        return existing.dialled == stream.dialled or stream.dialled == lower

    async def _serve(self, stream: Stream, record: PeerRecord) -> None:
        peer = stream.peer
        if existing := self.streams.get(peer):
            self._remove(existing)
        self.streams[peer] = stream
        self._book.met(record.contact, record.role == TRAINER, record.is_closed or stream.is_udp, self._now())
        self._listener.connected(record, _route(stream, record))
        try:
            while True:
                frame = await stream.receive()
                await self._download.take(len(frame))
                message = messages.decode(frame)
                if self.streams.get(peer) is not stream:
                    return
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


def _route(stream: Stream, record: PeerRecord) -> Route | None:
    if not (record.reach and stream.origin and stream.seen):
        return None
    return Route(stream.origin, stream.seen, stream.is_udp, stream.dialled and not stream.is_udp)
