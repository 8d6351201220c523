"""The DHT nodes that keep a swarm's records: those nearest to its key. Each record is on a few of them.

So a keeper in a large swarm carries a fifth of the writers, and a slow one is passed over.
"""

import asyncio
import functools
import math
import secrets
import statistics
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Protocol

from pulse_p2p.errors import NetworkError, PeerError
from pulse_p2p.limits import MAX_KNOWN_PEERS
from pulse_p2p.net.dht_calls import QUICK_SECONDS, SLOWEST_RATE, Calls
from pulse_p2p.net.dht_shelf import CALL, REQUESTS, Get, Held, List, Put, Reply, Shelf
from pulse_p2p.records import wire
from pulse_p2p.records.blobs import hash_of

KEEPERS, COPIES = 16, 3
READ = KEEPERS + 4  # a writer may not know yet of the very nearest

_SEARCH_SECONDS, _SEARCHES_A_SECOND, _HOPS = 60.0, 10, 8
_SLOW_SECONDS = 2.0


class Routes(Protocol):
    """hivemind's routing, towards the swarm's key."""

    def distance(self, peer: str) -> int: ...
    def known(self, count: int) -> list[str]: ...
    def admit(self, peer: str) -> None: ...
    def told_by(self, peer: str) -> Awaitable[list[str]]: ...


class Keepers:
    def __init__(self, own_id: str, routes: Routes, calls: Calls, shelf: Shelf) -> None:
        self._own_id, self._routes, self._calls, self._shelf = own_id, routes, calls, shelf
        self._distance = functools.lru_cache(2 * MAX_KNOWN_PEERS)(routes.distance)
        self._writers: dict[str, int] = {}
        self._search: asyncio.Task[None] | None = None
        self._searched_at, self._has_met = -math.inf, False

    def nearest(self, count: int, heard: Iterable[str] = ()) -> list[str]:
        calls = self._calls
        known = {*self._routes.known(READ), *calls.seconds, *calls.silent, *heard} - {self._own_id}
        return sorted((peer for peer in known if not calls.has_failed(peer)), key=self._distance)[:count]

    def crowd(self) -> int:
        """About how many peers the swarm has."""
        keepers = self.nearest(KEEPERS)
        self._writers = {peer: self._writers[peer] for peer in keepers if peer in self._writers}
        counts = [count for count in (*self._writers.values(), self._shelf.writers(self._shelf.key)) if count]
        return int(min(statistics.fmean(counts or [0]) * max(len(keepers) / COPIES, 1), MAX_KNOWN_PEERS))

    def met(self) -> None:
        """A new peer may know of nearer ones."""
        self._has_met = True

    async def ask(self, peer: str, request: Put | List | Get) -> Reply | None:
        with suppress(NetworkError, PeerError):
            reply = wire.unpack(Reply, await self._calls.ask(peer, CALL, REQUESTS.encode(request)))
            self._routes.admit(peer)  # hivemind may have given up on it
            self._writers[peer] = min(reply.writers, MAX_KNOWN_PEERS)
            return reply
        return None

    async def store(self, held: Held) -> None:
        """Goes on to the next keeper when one fails or takes long."""

        def rank(peer: str) -> tuple[bool, bytes]:
            is_slow = self._calls.seconds.get(peer, math.inf) > _SLOW_SECONDS
            return is_slow, hash_of((peer + held.subkey).encode())

        async def copy() -> None:
            for peer in order:
                call = self._calls.spawn(self.ask(peer, Put(self._shelf.key, held)))
                await asyncio.wait([call], timeout=QUICK_SECONDS + COPIES * len(held.value) / SLOWEST_RATE)
                if call.done() and call.result():
                    return

        self._shelf.put(self._shelf.key, held)
        order = iter(sorted(self.nearest(KEEPERS), key=rank))
        await asyncio.gather(*(copy() for _ in range(COPIES)))

    def search(self, on_change: Callable[[], Awaitable[None]] | None = None) -> asyncio.Task[None] | None:
        """Begins one if it is due. It runs by itself, since dead peers make it slow."""

        async def run() -> None:
            await self._look_for_nearer(before, heard)
            if on_change and self.nearest(KEEPERS) != before:
                await on_change()

        # A node that has only called in is in no routing table, so the keepers take its word that it is open.
        heard, before = self._shelf.open_peers(), self.nearest(KEEPERS)
        has_news = self._has_met or self.nearest(KEEPERS, heard) != before
        gap = min(self.crowd() / _SEARCHES_A_SECOND if has_news else math.inf, _SEARCH_SECONDS)
        if (self._search and not self._search.done()) or self._calls.now() - self._searched_at < gap:
            return None
        self._searched_at, self._has_met = self._calls.now(), False
        self._search = self._calls.spawn(run())
        return self._search

    async def _look_for_nearer(self, before: list[str], heard: set[str]) -> None:
        """A keeper asks all of its fellows. Any other node asks one keeper, and then only strangers."""

        async def hear(peer: str) -> None:
            with suppress(NetworkError):
                heard.update(await self._routes.told_by(peer))
                self._routes.admit(peer)

        is_keeper = self._shelf.writers(self._shelf.key) > 0
        asked = set(before) - {secrets.choice(before)} if before and not is_keeper else set()
        for _ in range(_HOPS):
            if not (peers := set(self.nearest(KEEPERS, heard)) - asked):
                return
            asked |= peers
            await asyncio.wait([self._calls.spawn(hear(peer)) for peer in peers], timeout=QUICK_SECONDS)
