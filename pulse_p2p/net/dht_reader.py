"""Brings what the keepers hold onto this node's shelf. A record comes once, from whichever is free."""

import asyncio
from contextlib import suppress

from pulse_p2p.limits import MAX_DHT_PAGE
from pulse_p2p.net.dht_calls import Calls
from pulse_p2p.net.dht_keepers import Keepers
from pulse_p2p.net.dht_shelf import Get, List, Listed, Shelf

_STRAGGLER_SECONDS, _READ_SECONDS = 1.0, 30.0
_CLAIM_SECONDS = 2.0  # for which a record that is on its way is asked of nobody else
_POLL_SECONDS = 0.05
_MOST_LATE = 0.25  # of the keepers; few records have all their copies among so few


class Reader:
    def __init__(self, keepers: Keepers, calls: Calls, shelf: Shelf) -> None:
        self._keepers, self._calls, self._shelf = keepers, calls, shelf
        self._reading: dict[str, asyncio.Task[None]] = {}
        self._claims: dict[Listed, float] = {}  # until when

    async def read(self, peers: list[str], request: List) -> None:
        """A few keepers may be left to finish later, and so are all that had gone silent."""
        self._reading = {peer: task for peer, task in self._reading.items() if not task.done()}
        for peer in (fresh := set(peers) - set(self._reading)):
            self._reading[peer] = self._calls.spawn(self._read_from(peer, request))
        pending = {self._reading[peer] for peer in fresh or peers if peer not in self._calls.silent}
        with suppress(TimeoutError):
            async with asyncio.timeout(_READ_SECONDS):
                while len(pending) > _MOST_LATE * len(peers):
                    _, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
        if pending:
            await asyncio.wait(pending, timeout=_STRAGGLER_SECONDS)

    async def _read_from(self, peer: str, request: List) -> None:
        if not (listing := await self._keepers.ask(peer, request)):
            return
        shelf, lacking = self._shelf, list(listing.listed)
        while lacking := [each for each in lacking if each.expiry > shelf.expiry(shelf.key, each.name)]:
            now = self._calls.now()
            if not (wanted := [each for each in lacking if self._claims.get(each, 0) <= now][:MAX_DHT_PAGE]):
                await asyncio.sleep(_POLL_SECONDS)
                continue
            self._claims |= (claims := dict.fromkeys(wanted, now + _CLAIM_SECONDS))
            try:
                reply = await self._keepers.ask(peer, Get(shelf.key, tuple(each.name for each in wanted)))
            finally:
                for each in wanted:
                    self._claims.pop(each, None)
            if not reply:
                return
            for held in reply.page:
                shelf.put(shelf.key, held)
            lacking = [each for each in lacking if each not in claims]
