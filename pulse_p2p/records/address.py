"""Where a node listens, and how others reach it."""

import functools
import ipaddress
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

import base58

from pulse_p2p.errors import InputError, Malformed
from pulse_p2p.limits import MAX_ADDRESS, MAX_ADDRESSES, MAX_KNOWN_PEERS
from pulse_p2p.records import wire
from pulse_p2p.text import plain

_HOST_NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9.-]{0,251}[A-Za-z0-9])?")
_PEER_ID = re.compile(r"[1-9A-HJ-NP-Za-km-z]{32,64}")
_ID_PREFIX = b"\x00\x24\x08\x01\x12\x20"  # an identity multihash of the key's protobuf
_MULTIADDR = re.compile(r"/(?:ip4|ip6|dns|dns4|dns6)/([^/]+)/tcp/([0-9]{1,5})/p2p/([^/]+)")


@functools.lru_cache(MAX_KNOWN_PEERS)
def _ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return None if "%" in host else ipaddress.ip_address(host)
    except ValueError:
        return None


def _is_endpoint(host: str, port: int) -> bool:
    return port < 1 << 16 and (_ip(host) is not None or _HOST_NAME.fullmatch(host) is not None)


@dataclass(frozen=True)
class Endpoint:
    host: Annotated[str, wire.Length(MAX_ADDRESS)]
    port: int

    def __post_init__(self) -> None:
        if not _is_endpoint(self.host, self.port):
            raise Malformed("an address has no valid host and port")

    @classmethod
    def parse(cls, text: str, *, default_host: str) -> "Endpoint":
        """`HOST:PORT`, `[IPV6]:PORT`, or a bare port on `default_host`."""
        match = re.fullmatch(r"(?:(?:\[([^\]]+)\]|([^:]*)):)?([0-9]{1,5})", text.strip())
        host = match and (match[1] or match[2] or default_host)
        if not match or not host or not _is_endpoint(host, int(match[3])):
            raise InputError(f"'{plain(text, 80)}' is not HOST:PORT. Write it like 127.0.0.1:8000.")
        return cls("127.0.0.1" if host == "localhost" else host, int(match[3]))

    @property
    def ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        """None for a host name."""
        return _ip(self.host)

    @property
    def is_loopback(self) -> bool:
        return (ip := _ip(self.host)) is not None and ip.is_loopback

    @property
    def from_here(self) -> "Endpoint":
        """Where this machine reaches what listens on it."""
        return Endpoint({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host), self.port)

    @property
    def multiaddr(self) -> str:
        ip = _ip(self.host)
        return f"/{f'ip{ip.version}' if ip else 'dns'}/{self.host}/tcp/{self.port}"

    @property
    def quic_multiaddr(self) -> str:
        return f"{self.multiaddr.rpartition('/tcp/')[0]}/udp/{self.port}/quic-v1"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Contact:
    """A peer's id and the endpoints where it may answer."""

    id: str
    endpoints: Annotated[tuple[Endpoint, ...], wire.Length(MAX_ADDRESSES)]

    def __post_init__(self) -> None:
        if not _PEER_ID.fullmatch(self.id):
            raise Malformed("an address has no valid peer id")

    @classmethod
    def parse(cls, text: str) -> "Contact":
        match = _MULTIADDR.fullmatch(text.strip())
        if not match or not _is_endpoint(match[1], int(match[2])) or not _PEER_ID.fullmatch(match[3]):
            raise InputError(
                f"'{plain(text, 120)}' is not a peer's address. It looks like"
                " /ip4/192.0.2.7/tcp/31337/p2p/12D3KooW..., and every node prints its own as it starts."
            )
        return cls(match[3], (Endpoint("127.0.0.1" if match[1] == "localhost" else match[1], int(match[2])),))

    @property
    def addresses(self) -> list[str]:
        return [f"{endpoint.multiaddr}/p2p/{self.id}" for endpoint in self.endpoints]


def peer_id_of(public_key: bytes) -> str:
    """libp2p's name for whoever has this Ed25519 key."""
    return base58.b58encode(_ID_PREFIX + public_key).decode()


def public_key_of(peer: str) -> bytes:
    raw = base58.b58decode(peer) if _PEER_ID.fullmatch(peer) else b""
    if len(raw) != len(_ID_PREFIX) + 32 or not raw.startswith(_ID_PREFIX):
        raise Malformed("a peer id is not that of an Ed25519 key")
    return raw[len(_ID_PREFIX) :]


def parse_announce(addresses: Iterable[str] | str) -> list[Endpoint]:
    """`HOST:PORT`, or a host alone, whose port is then 0."""
    found = []
    for text in map(str.strip, [addresses] if isinstance(addresses, str) else addresses):
        host = text.removeprefix("[").removesuffix("]")
        is_bare = not host.isdecimal() and _is_endpoint(host, 0)
        endpoint = Endpoint(host, 0) if is_bare else Endpoint.parse(text, default_host="0.0.0.0")
        if (ip := _ip(endpoint.host)) is not None and ip.is_unspecified:
            raise InputError(
                f"'{plain(text, 80)}' cannot be dialled. Announce a public host, like example.org:31337."
            )
        found.append(endpoint)
    return found


def parse_listen(text: str | None) -> Endpoint:
    return Endpoint.parse("0" if text is None else str(text), default_host="0.0.0.0")


def parse_peers(addresses: Iterable[str] | str) -> list[Contact]:
    return [Contact.parse(text) for text in ([addresses] if isinstance(addresses, str) else addresses)]


def merge(*contacts: Contact) -> tuple[Contact, ...]:
    """One contact for each peer, in order of first mention."""
    endpoints: dict[str, dict[Endpoint, None]] = {}
    for contact in contacts:
        endpoints.setdefault(contact.id, {}).update(dict.fromkeys(contact.endpoints))
    return tuple(Contact(peer, tuple(found)[:MAX_ADDRESSES]) for peer, found in endpoints.items())
