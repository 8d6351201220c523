"""Keeps one two-way stream to each neighbour, and enough neighbours."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress

from pulse_p2p.errors import NetworkError, OtherProtocol, PeerError
from pulse_p2p.net import hivemind_api
from pulse_p2p.net.acceptor import HELLO_SECONDS, Acceptor
from pulse_p2p.net.daemon import Daemon
from pulse_p2p.net.loop import tick
from pulse_p2p.net.stream import LENGTH_BYTES, PROTOCOL, Stream, framed
from pulse_p2p.net.throttle import Throttle
from pulse_p2p.records.address import Contact
from pulse_p2p.records.keys import Membership
from pulse_p2p.records.peers import TRAINER, PeerRecord
from pulse_p2p.swarm import messages
from pulse_p2p.swarm.commands import Meet
from pulse_p2p.swarm.core import Core
from pulse_p2p.swarm.mesh.book import AddressBook, Entry
from pulse_p2p.swarm.mesh.whereabouts import Route
from pulse_p2p.text import plain

log = logging.getLogger(__name__)

_TCP_SECONDS = 3.0
_COMPLAIN_SECONDS = 30
_REFUSED = "it is full, belongs to another swarm, or must upgrade pulse-p2p"


class Mesh(Acceptor):
    def __init__(
        self,
        daemon: Daemon,
        membership: Membership,
        book: AddressBook,
        core: Core,
        record: Callable[[], PeerRecord],
        wake: Callable[[], None],
        on_reached: Callable[[str], None],
        upload: Throttle,
        download: Throttle,
    ) -> None:
        """`wake` is called whenever the core has been told something."""
        super().__init__(daemon, membership, PROTOCOL)
        self.streams: dict[str, Stream] = {}
        self._book, self._core, self._record = book, core, record
        self._wake, self._on_reached = wake, on_reached
        self._upload, self._download = upload, download
        self._held: asyncio.Queue[tuple[Stream, bytes]] = asyncio.Queue()  # back, by the upload's limit
        self._dialling: set[str] = set()
        self._complained_at: float | None = None
        self._now = asyncio.get_running_loop().time

    @property
    def needs_peers(self) -> bool:
        return len(self.streams) < self._core.introductions.dial_target or self._core.planner.starving(
            self._now()
        )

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
                self._upload.count(len(data))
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
        taken, starving = {*self.streams, *self._dialling}, self._core.planner.starving(self._now())
        target, own_id = self._core.introductions.dial_target, self._daemon.contact.id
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
            await self._answer(stream, record)
        finally:
            if stream:
                stream.close()

    async def _meet(self, meet: Meet) -> None:
        with suppress(NetworkError, PeerError, TimeoutError):
            await self._reach(meet)
            if meet.opens and meet.peer not in self.streams:
                with closing(await self._open(meet.peer)) as stream:
                    await self._answer(stream, await self._exchange_greetings(stream))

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
        stream.greet(self.membership, self._record())
        async with self._in_time(stream.peer):
            return await stream.greeting(self.membership, self._daemon.contact.id)

    @asynccontextmanager
    async def _in_time(self, peer: str) -> AsyncIterator[None]:
        """The daemon would go on using a connection that has died unnoticed, as when an address changes."""
        try:
            async with asyncio.timeout(HELLO_SECONDS):
                yield
        except TimeoutError:
            await self._daemon.disconnect(peer)
            raise

    def _complain(self, entry: Entry, error: Exception, refused: bool) -> None:
        quiet = self._complained_at is not None and self._now() - self._complained_at < _COMPLAIN_SECONDS
        if (
            entry.is_entry_point
            and not self.streams
            and not (quiet or self._core.is_finished)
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

    def _refuses(self, peer: str) -> bool:
        return self._book.is_banned(peer, self._now())

    async def _greeting(self, stream: Stream) -> PeerRecord:
        try:
            return await super()._greeting(stream)
        except OtherProtocol:
            stream.greet(self.membership, self._record())  # so that it can tell its user
            await stream.receive(0)  # closing first could lose that
            raise

    async def _answer(self, stream: Stream, record: PeerRecord) -> None:
        if not self._admits(stream, record):
            return
        if not stream.dialled:
            stream.greet(self.membership, self._record())
        await self._serve(stream, record)

    def _admits(self, stream: Stream, record: PeerRecord) -> bool:
        existing = self.streams.get(stream.peer)
        if existing is None:
            return self._core.places.admits(record.role == TRAINER, self._route(stream, record) is not None)
        # When both sides dial at once, both keep the stream that the lower id dialled.
        lower = self._daemon.contact.id < stream.peer
        return existing.dialled == stream.dialled or stream.dialled == lower

    async def _serve(self, stream: Stream, record: PeerRecord) -> None:
        peer = stream.peer
        if existing := self.streams.get(peer):
            self._remove(existing)
        self.streams[peer] = stream
        self._book.met(record.contact, record.role == TRAINER, record.is_closed or stream.is_udp, self._now())
        self._core.connected(peer, record.role == TRAINER, self._now(), self._route(stream, record))
        self._wake()
        try:
            while True:
                frame = await stream.receive()
                await self._download.take(len(frame))
                message = messages.decode(frame)
                if self.streams.get(peer) is not stream:
                    return
                self._core.traffic.stream_in += LENGTH_BYTES + len(frame)
                self._core.received(peer, message, self._now())
                self._wake()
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
            self._core.disconnected(stream.peer, self._now())
            self._wake()

    def _route(self, stream: Stream, record: PeerRecord) -> Route | None:
        """If both ends take part in introductions."""
        if not (self._core.introductions.here and record.reach and stream.origin and stream.seen):
            return None
        return Route(stream.origin, stream.seen, stream.is_udp, stream.dialled and not stream.is_udp)
