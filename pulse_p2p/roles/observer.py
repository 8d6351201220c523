"""Looks at a swarm through its DHT, without joining it or fetching any weights."""

import asyncio
import secrets
from contextlib import suppress
from dataclasses import dataclass

from pulse_p2p.errors import NetworkError
from pulse_p2p.net import hivemind_api, loop
from pulse_p2p.net.daemon import Daemon, run_daemon
from pulse_p2p.net.dht import Dht
from pulse_p2p.records.address import Contact, Endpoint, merge
from pulse_p2p.records.invite import Invite
from pulse_p2p.records.manifest import Announcement
from pulse_p2p.records.peers import GONE, TRAINER, PeerRecord

_MOST_DIALS = 24
_STRAGGLER_SECONDS = 1.0


@dataclass(frozen=True)
class Overview:
    head: Announcement | None
    peers: list[PeerRecord]  # as they describe themselves

    @property
    def is_stale(self) -> bool:
        """Whether the trainer has been silent for as long as its record lasts."""
        return all(peer.role != TRAINER for peer in self.peers)

    @property
    def is_halted(self) -> bool:
        return any(peer.state == "halted" for peer in self.peers)


def observe(invite: Invite, more: list[Contact], listen: Endpoint) -> Overview:
    """Opens no port. If `listen` is a loopback address, only loopback is dialled."""
    hivemind_api.load()
    return loop.run(_observe(invite, list(merge(*invite.contacts, *more)), listen))


async def _observe(invite: Invite, contacts: list[Contact], listen: Endpoint) -> Overview:
    async with run_daemon(secrets.token_bytes(32), listen, None, accept=False) as daemon:
        dht = await Dht.start(daemon, invite.membership, client=True)
        met = await _meet(daemon, dht, contacts)
        if not met:
            raise NetworkError(
                "None of the swarm's entry points answers. Check that one is running, or add one with --peer."
            )
        # The entry points may hold only copies of the records, which can be seconds old.
        await _meet(
            daemon, dht, [r.contact for r in await dht.peers() if r.state != GONE and r.contact.id not in met]
        )
        head, records = await asyncio.gather(dht.head(), dht.peers())
    present = [record for record in records if record.state != GONE]
    if not present:
        raise NetworkError(
            "The entry point answers, but has no record of this swarm. Check the invite and the clock."
        )
    return Overview(
        head and head[0], sorted(present, key=lambda r: (r.role != TRAINER, r.name, r.contact.id))
    )


async def _meet(daemon: Daemon, dht: Dht, contacts: list[Contact]) -> set[str]:
    """The peers that answer. Once one has, the others get only a moment more."""
    met: set[str] = set()

    async def meet(contact: Contact) -> None:
        with suppress(NetworkError):
            await daemon.connect(contact)
            await dht.meet(contact.id)
            met.add(contact.id)

    pending = {asyncio.create_task(meet(contact)) for contact in contacts[:_MOST_DIALS]}
    while pending and not met:
        _, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
    if pending:
        _, pending = await asyncio.wait(pending, timeout=_STRAGGLER_SECONDS)
    for task in pending:
        task.cancel()
    return met
