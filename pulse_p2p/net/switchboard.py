"""Opens channels between volunteers and the trainer: directly, or through a neighbour of the trainer.

The volunteer always calls, so it needs no open port. Whoever is called and is not the trainer passes the
channel on. libp2p's own relays will not do, since they cut a connection after 128 KiB.
"""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from random import Random
from typing import Protocol

from pulse_p2p import limits
from pulse_p2p.errors import NetworkError, PeerError
from pulse_p2p.net import hivemind_api
from pulse_p2p.net.acceptor import Acceptor
from pulse_p2p.net.daemon import Daemon
from pulse_p2p.net.stream import Stream, framed
from pulse_p2p.net.throttle import Throttle
from pulse_p2p.records.keys import Membership
from pulse_p2p.records.peers import PeerRecord
from pulse_p2p.swarm.mesh.book import AddressBook
from pulse_p2p.swarm.neighbour import Neighbour

PROTOCOL = "/pulse-p2p/rollouts/1"
SILENCE_SECONDS = 20.0  # both ends send something every few seconds

_DIAL_SECONDS = 5.0
_STRANGERS = 8  # peers other than neighbours and entry points that are tried in one round


class Service(Protocol):
    """One end of such channels."""

    async def run(self, board: "Switchboard") -> None:
        """Until it is cancelled. It runs again with each new daemon."""

    async def answer(self, stream: Stream, board: "Switchboard") -> None:
        """A member has called."""


class Switchboard(Acceptor):
    def __init__(
        self,
        daemon: Daemon,
        membership: Membership,
        book: AddressBook,
        neighbours: dict[str, Neighbour],
        record: Callable[[], PeerRecord],
        upload: Throttle,
        download: Throttle,
    ) -> None:
        super().__init__(daemon, membership, PROTOCOL)
        self.neighbours, self._book, self._record = neighbours, book, record
        self._upload, self._download = upload, download
        self._service: Service | None = None
        self._callers: Counter[str] = Counter()
        self._random = Random()

    async def run(self, service: "asyncio.Future[Service]") -> None:
        async with self._tasks:
            self._service = await asyncio.shield(service)
            await self._service.run(self)

    def routes(self) -> list[str]:
        """The peers to call, best first. Any of them may only claim to be the trainer, or to reach it."""
        now, entries = asyncio.get_running_loop().time(), list(self._book.entries.values())
        self._random.shuffle(entries)
        entries = [entry for entry in entries if not self._book.is_banned(entry.contact.id, now)]
        near = [entry for entry in entries if entry.contact.id in self.neighbours]
        far = [entry for entry in entries if self._daemon.reachable(entry.contact)]
        ordered = [
            *(entry for entry in near if entry.is_trainer),
            *[entry for entry in far if entry.is_trainer and not entry.is_closed][:2],
            *sorted(near, key=lambda entry: not entry.is_entry_point),
            *(entry for entry in far if entry.is_entry_point),
            *sorted(far, key=lambda entry: (entry.is_closed, entry.wait))[:_STRANGERS],
        ]
        return list(dict.fromkeys(entry.contact.id for entry in ordered))

    async def call(self, peer: str) -> Stream:
        async with asyncio.timeout(_DIAL_SECONDS):
            if peer not in self.neighbours and (entry := self._book.entries.get(peer)):
                await self._daemon.connect(entry.contact)
            stream = Stream(*await hivemind_api.open_stream(self._daemon.p2p, peer, PROTOCOL), True)
        stream.greet(self.membership, self._record())
        return stream

    async def send(self, stream: Stream, record: bytes) -> None:
        await self._upload.take(len(record))
        stream.write(framed([record]))
        await stream.drain()

    async def receive(self, stream: Stream) -> bytes:
        async with asyncio.timeout(SILENCE_SECONDS):
            record = await stream.receive(limits.MAX_LINE_RECORD_BYTES)
        await self._download.take(len(record))
        return record

    async def pass_on(self, caller: Stream) -> None:
        trainers = [n.id for n in self.neighbours.values() if n.is_trainer and n.id != caller.peer]
        if not trainers or self._callers[caller.peer] > limits.MAX_RELAYED_FOR_ONE:
            return

        async def copy(source: Stream, target: Stream) -> None:
            while True:
                await self.send(target, await self.receive(source))

        with closing(await self.call(self._random.choice(trainers))) as trainer:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(copy(caller, trainer))
                await copy(trainer, caller)

    def _refuses(self, peer: str) -> bool:
        return self._callers.total() >= limits.MAX_VOLUNTEERS

    async def _answer(self, stream: Stream, record: PeerRecord) -> None:
        self._callers[stream.peer] += 1
        try:
            await (self._service.answer(stream, self) if self._service else self.pass_on(stream))
        except* (NetworkError, PeerError, TimeoutError):
            pass
        finally:
            self._callers -= Counter([stream.peer])
