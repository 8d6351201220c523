"""The trainer's end of the channels: joins the scheduler to the volunteers that call."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from pulse_p2p.errors import PeerError
from pulse_p2p.limits import MAX_REASON, MAX_RESULT_BYTES
from pulse_p2p.net.stream import Stream
from pulse_p2p.net.switchboard import Switchboard
from pulse_p2p.records import wire
from pulse_p2p.records.address import peer_id_of
from pulse_p2p.records.keys import Signed, SigningKey
from pulse_p2p.records.manifest import Credentials
from pulse_p2p.rollouts import messages
from pulse_p2p.rollouts.channel import Channel
from pulse_p2p.rollouts.scheduling.bundles import Bundle
from pulse_p2p.rollouts.scheduling.scheduler import Answer, GaveUp, Scheduler, SetAside, Tell
from pulse_p2p.rollouts.sealing import Handshake
from pulse_p2p.text import plain

log = logging.getLogger(__name__)

Deliver = Callable[[Answer | GaveUp], None]


class Dispatcher:
    """Every method runs on the network's loop."""

    def __init__(self, scheduler: Scheduler, credentials: Credentials, key: SigningKey) -> None:
        self.scheduler = scheduler
        self._credentials, self._key = credentials, key
        self._channels: dict[str, Channel] = {}
        self._owners: dict[Bundle, Deliver] = {}
        self._wake = asyncio.Event()

    def add(self, bundles: list[Bundle], deliver: Deliver) -> None:
        self._owners |= dict.fromkeys(bundles, deliver)
        self.scheduler.add(bundles, _now())
        self._wake.set()

    def remove(self, bundles: list[Bundle]) -> None:
        for bundle in bundles:
            self._owners.pop(bundle, None)
        self.scheduler.remove(bundles)
        self._wake.set()

    def set_aside(self, peer: str, reason: str) -> None:
        self.scheduler.set_aside(peer, reason)
        self._wake.set()

    async def run(self, board: Switchboard) -> None:
        while True:
            self._wake.clear()
            for output in self.scheduler.poll(_now()):
                match output:
                    case Tell(peer, message):
                        self._channels[peer].send(message)
                    case SetAside(peer, name, reason):
                        log.warning("Set aside volunteer %s (%s): %s.", plain(name), peer, plain(reason))
                        self._dismiss(peer)
                    case _ if deliver := self._owners.get(output.bundle):
                        deliver(output)
            with suppress(TimeoutError):
                async with asyncio.timeout(self.scheduler.tick):
                    await self._wake.wait()

    async def answer(self, stream: Stream, board: Switchboard) -> None:
        handshake = Handshake(board.membership)
        await board.send(stream, handshake.answer(await board.receive(stream), self._credentials, self._key))
        caller = handshake.introduced(await board.receive(stream))
        peer, name = peer_id_of(caller.identity), plain(caller.name)
        if earlier := self._channels.get(peer):
            earlier.close()
        self._channels[peer] = channel = Channel(stream, board, handshake, MAX_RESULT_BYTES)
        self.scheduler.connected(peer, name, _now())
        self._dismiss(peer)
        log.info("Volunteer %s connected%s.", name, "" if peer == stream.peer else f" through {stream.peer}")

        def receive(message: messages.Message) -> None:
            if self._channels.get(peer) is channel:
                self._receive(peer, caller.identity, message)

        try:
            await channel.run(receive)
        finally:
            if self._channels.get(peer) is channel:
                del self._channels[peer]
                self.scheduler.disconnected(peer, _now())
                self._wake.set()
                log.info("Volunteer %s left.", name)

    def _dismiss(self, peer: str) -> None:
        if (channel := self._channels.get(peer)) and (reason := self.scheduler.workers[peer].set_aside):
            channel.send(messages.Dismissed(plain(reason, MAX_REASON)))

    def _receive(self, peer: str, identity: bytes, message: messages.Message) -> None:
        """A record that fails its seal never gets here, since a peer in between may have spoilt it."""
        try:
            if isinstance(message, Signed):
                body = message.open(identity, messages.RESULT, "the volunteer's")
                self.scheduler.received(peer, wire.unpack(messages.Result, body), _now())
            elif isinstance(message, messages.Ready | messages.Ended):
                self.scheduler.received(peer, message, _now())
        except PeerError as error:
            self.scheduler.set_aside(peer, str(error))
        self._wake.set()


def _now() -> float:
    return asyncio.get_running_loop().time()
