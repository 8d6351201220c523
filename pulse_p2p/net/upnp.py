"""`--upnp`: asks the home router to forward a node's port. Finding the router takes a multicast packet."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

from pulse_p2p.errors import NetworkError
from pulse_p2p.records.address import Endpoint
from pulse_p2p.text import plain

log = logging.getLogger(__name__)

_LEASE_SECONDS = 1200  # a node that is killed leaves its port open for this long at most
_RENEW_SECONDS = 60.0  # a router that restarts forgets its leases
_SEARCH_MILLISECONDS = 2000
_OTHER_PORTS = 3  # that are tried if the node's own number is taken
_PROTOCOLS = ("TCP", "UDP")


class Forward:
    """A port that the router forwards, for TCP and UDP. Every method blocks, and raises `NetworkError`."""

    def __init__(self, listen: Endpoint) -> None:
        self._listen, self._held = listen, set[tuple[int, str]]()
        self._find_router()
        with _refusal("the router does not tell its public address"):
            host = self._router.externalipaddress()
            self.public = Endpoint(host, listen.port)
        for tries_left in reversed(range(_OTHER_PORTS + 1)):
            try:
                self._ask()
                return
            except NetworkError:
                self.close()
                if not tries_left:
                    raise
                self.public = Endpoint(host, 20000 + secrets.randbelow(40000))

    def renew(self) -> None:
        try:
            self._ask()
        except NetworkError:
            self._find_router()  # after a restart, it may answer at another address
            self._ask()

    def close(self) -> None:
        held, self._held = self._held, set()
        for port, protocol in held:
            with suppress(Exception):  # the lease ends by itself
                self._router.deleteportmapping(port, protocol)

    def _find_router(self) -> None:
        import miniupnpc  # an extra

        interface = None if self._listen.host == "0.0.0.0" else self._listen.host
        self._router = miniupnpc.UPnP(multicastif=interface, discoverdelay=_SEARCH_MILLISECONDS)
        try:
            self._router.discover()
            self._router.selectigd()
        except Exception:  # noqa: BLE001 - the library raises nothing more specific
            raise NetworkError("no router answers over UPnP") from None

    def _ask(self) -> None:
        router, port = self._router, self.public.port
        for protocol in _PROTOCOLS:
            with _refusal(f"the router will not forward port {self._listen.port}"):
                router.addportmapping(
                    port, protocol, router.lanaddr, self._listen.port, "pulse-p2p", "", _LEASE_SECONDS
                )
            self._held.add((port, protocol))


@contextmanager
def _refusal(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # noqa: BLE001 - the library raises nothing more specific
        raise NetworkError(f"{what} ({plain(error, 80)})") from None


@asynccontextmanager
async def forwarded(listen: Endpoint) -> AsyncIterator[Endpoint]:
    """The public address that leads to `listen`, for as long as the context lasts."""
    forward = await asyncio.to_thread(Forward, listen)
    renewing = asyncio.create_task(_keep_renewing(forward))
    try:
        yield forward.public
    finally:
        renewing.cancel()
        await asyncio.to_thread(forward.close)


async def _keep_renewing(forward: Forward) -> None:
    while True:
        await asyncio.sleep(_RENEW_SECONDS)
        try:
            await asyncio.to_thread(forward.renew)
        except NetworkError as error:
            log.debug("The port's lease was not renewed: %s.", error)
