"""Finds out what a node's neighbours cannot tell it unasked: its public UDP port, and if it can be dialled.

Links to open peers use TCP, which shows nothing of the router's UDP port. So a node behind a NAT connects to
one of them over UDP, once for each public address, and asks.
"""

import asyncio
import logging
import secrets
from collections.abc import Callable
from contextlib import suppress
from random import Random

from pulse_p2p.errors import NetworkError
from pulse_p2p.limits import MAX_ADDRESSES
from pulse_p2p.net import dialback, interfaces
from pulse_p2p.net.daemon import Daemon
from pulse_p2p.net.loop import tick
from pulse_p2p.records.address import Contact, Endpoint, peer_id_of
from pulse_p2p.records.keys import Membership
from pulse_p2p.swarm.mesh.whereabouts import Whereabouts

log = logging.getLogger(__name__)

_REFRESH_SECONDS = 20.0  # some routers forget a UDP mapping after 30
_RETRY_SECONDS, _RECHECK_SECONDS = 15.0, 600.0


class Locator:
    def __init__(
        self, daemon: Daemon, membership: Membership, listen: Endpoint, announced: tuple[Endpoint, ...]
    ) -> None:
        self.here = Whereabouts(Contact(daemon.contact.id, ()), (), listen.port)
        self._daemon, self._membership, self._listen = daemon, membership, listen
        self._public_port = next((endpoint.port for endpoint in announced), listen.port)
        self._prober: Endpoint | None = None
        self._probed, self._probed_at = "", 0.0  # for which public host, and when
        self._checked, self._check_at = "", 0.0
        self._random, self._now = Random(), asyncio.get_running_loop().time
        self._read_interfaces()

    async def run(self, on_change: Callable[[], None]) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_mapping())
            while True:
                await tick()
                if await self._probe_if_due() or await self._check_if_due():
                    on_change()

    @property
    def _is_remapped(self) -> bool:
        return self.here.probed_port not in (None, self.here.port)

    def _read_interfaces(self) -> None:
        own = [each for each in interfaces.covered_by(self._listen) if not each.is_loopback]
        endpoints = tuple(each for each in interfaces.advertised(self._listen) if not each.is_loopback)
        self.here.local = Contact(self.here.local.id, endpoints[:MAX_ADDRESSES])
        self.here.networks = tuple(each.network for each in own)

    async def _probe_if_due(self) -> bool:
        here = self.here
        if not here.routes and self._is_remapped and self._now() > self._probed_at + _REFRESH_SECONDS:
            self._probed = ""  # the router may have restarted
        if here.host == self._probed or not (
            peers := [p for p in here.witnesses() if here.routes[p].is_dialled]
        ):
            return False
        self._probed, self._probed_at = here.host, self._now()
        self._read_interfaces()
        if not here.is_behind_nat or any(here.routes[peer].is_udp for peer in here.witnesses()):
            return False
        peer = self._random.choice(peers)
        self._prober = here.routes[peer].theirs
        seen = await dialback.probe(self._daemon, self._membership, Contact(peer, (self._prober,)))
        log.debug("Over UDP, this node is seen at %s.", seen)
        here.probed_port = seen.port if seen and seen.host == here.host else None
        return True

    async def _check_if_due(self) -> bool:
        here = self.here
        if (here.host == self._checked and self._now() < self._check_at) or not (peers := here.witnesses()):
            return False
        self._checked = here.host
        answer = await dialback.ask(
            self._daemon, self._membership, self._random.choice(peers), self._public_port
        )
        is_answered = answer is not None and answer[0].host == here.host
        self._check_at = self._now() + (_RECHECK_SECONDS if is_answered else _RETRY_SECONDS)
        if answer and is_answered:
            here.open_port = self._public_port if answer[1] else 0
        return is_answered

    async def _keep_mapping(self) -> None:
        """A router that changes the port would pick another one once it has forgotten this one.

        A handshake for a made-up id fails, and so sends a few packets without replacing the TCP connection.
        """
        while True:
            await asyncio.sleep(_REFRESH_SECONDS)
            if self._prober and self._is_remapped and not self.here.has_punched:
                with suppress(NetworkError):
                    await self._daemon.connect(
                        Contact(peer_id_of(secrets.token_bytes(32)), ()), [self._prober]
                    )
