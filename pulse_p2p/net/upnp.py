"""`--upnp`: asks the home router to forward a node's port. Finding the router takes a multicast packet."""

import asyncio
import ipaddress
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from random import Random

from pulse_p2p.errors import NetworkError
from pulse_p2p.records.address import Endpoint
from pulse_p2p.text import plain

log = logging.getLogger(__name__)

_LEASE_SECONDS = 1200  # a node that is killed leaves its port open for this long at most
_RENEW_SECONDS = 60.0  # a router that restarts forgets its leases
_SEARCH_MILLISECONDS = 2000
_OTHER_PORTS = 3  # that are tried if the node's own number is taken
_PROTOCOLS = ("TCP", "UDP")
_NO_LEASES = ("OnlyPermanentLeasesSupported", "Invalid Args")  # errors 725 and, from older routers, 402


class BehindAnotherNat(NetworkError):
    """The router's outer side is not on the internet, so a port that it forwards would lead nowhere."""


class Forward:
    """A port that the router forwards, for TCP and UDP. Every method blocks, and raises `NetworkError`."""

    def __init__(self, listen: Endpoint) -> None:
        self._listen, self._held = listen, set[tuple[int, str]]()
        self._lease = _LEASE_SECONDS
        self._find_router()
        self.public = Endpoint(host := self._public_host(), listen.port)
        others = Random(f"{self._router.lanaddr}:{listen.port}")  # so a restart takes over what a crash left
        for tries_left in reversed(range(_OTHER_PORTS + 1)):
            try:
                self._ask()
                return
            except NetworkError:
                self.close()
                if not tries_left:
                    raise
                self.public = Endpoint(host, others.randrange(20000, 60000))

    @property
    def is_permanent(self) -> bool:
        return not self._lease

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

    def _public_host(self) -> str:
        with _refusal("the router does not tell its public address"):
            # Some routers name none if theirs is private.
            address = ipaddress.IPv4Address(self._router.externalipaddress() or "0.0.0.0")
        if not address.is_global:
            has = "no public address" if address.is_unspecified else f"the private address {address}"
            raise BehindAnotherNat(f"the router has {has}, so it is behind a carrier's NAT or another router")
        return str(address)

    def _ask(self) -> None:
        for protocol in _PROTOCOLS:
            with _refusal(f"the router will not forward port {self._listen.port}"):
                try:
                    self._map(protocol, self._lease)
                except Exception as error:
                    if self.is_permanent or str(error) not in _NO_LEASES:
                        raise
                    self._map(protocol, 0)
                    self._lease = 0
            self._held.add((self.public.port, protocol))

    def _map(self, protocol: str, lease: int) -> None:
        inside = self._router.lanaddr, self._listen.port
        self._router.addportmapping(self.public.port, protocol, *inside, "pulse-p2p", "", lease)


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
    if forward.is_permanent:
        log.info(
            "The router grants no timed leases, so port %d stays open if this node is killed.",
            forward.public.port,
        )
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
