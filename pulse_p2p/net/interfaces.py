"""This machine's own addresses."""

import socket
from ipaddress import IPv4Address, IPv4Interface, IPv6Address, IPv6Interface, ip_address, ip_interface

import psutil

from pulse_p2p.records.address import Endpoint


def covered_by(listen: Endpoint) -> list[IPv4Interface | IPv6Interface]:
    """The addresses, each with its network, at which a socket that is bound there answers."""
    bound, found = ip_address(listen.host), []
    for addresses in psutil.net_if_addrs().values():
        for each in addresses:
            if each.family in (socket.AF_INET, socket.AF_INET6) and "%" not in each.address:
                found.append(_with_network(ip_address(each.address), each.netmask))
    if bound.is_unspecified:
        return [each for each in found if each.version == bound.version]
    return [each for each in found if each.ip == bound] or [ip_interface(bound)]


def endpoints(listen: Endpoint) -> list[Endpoint]:
    """Loopback comes last."""
    found = {Endpoint(str(each.ip), listen.port) for each in covered_by(listen)}
    return sorted(found, key=lambda endpoint: (endpoint.is_loopback, endpoint.host))


def _with_network(ip: IPv4Address | IPv6Address, netmask: str | None) -> IPv4Interface | IPv6Interface:
    return ip_interface(f"{ip}/{int(ip_address(netmask)).bit_count() if netmask else ip.max_prefixlen}")
