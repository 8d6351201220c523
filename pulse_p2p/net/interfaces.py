"""This machine's own addresses."""

import socket
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Interface, IPv6Address, IPv6Interface, ip_address, ip_interface
from pathlib import Path

import psutil

from pulse_p2p.records.address import Endpoint

# How the interfaces of containers, virtual machines and VPNs are named.
_VIRTUAL = (
    *("docker", "br-", "veth", "cni", "flannel", "cali", "cilium", "kube", "podman", "lxc", "lxd", "incus"),
    *("virbr", "vmnet", "vboxnet", "tun", "utun", "tap", "wg", "tailscale", "zt", "nordlynx", "proton"),
)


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


def advertised(listen: Endpoint) -> list[Endpoint]:
    """Those that peers are told of: public ones, that of the network which leads out, and loopback."""
    found = endpoints(listen)
    if not ip_address(listen.host).is_unspecified:
        return found
    hosts, ways_out = {each.host for each in found if not each.is_loopback}, _ways_out()
    real, routed, public = set(), set(), {host for host in hosts if ip_address(host).is_global}
    for name, addresses in psutil.net_if_addrs().items():
        for each in (each for each in addresses if each.address in hosts):
            is_tunnel = getattr(each, "ptp", None) and each.address not in public
            real |= set() if is_tunnel or name.startswith(_VIRTUAL) else {each.address}
            routed |= {each.address} if name in ways_out else set()
    chosen = real & (routed | public) or real or routed
    return [each for each in found if each.is_loopback or each.host in chosen]


def _ways_out() -> set[str]:
    """The interfaces that have a default route, where the system lists them."""
    names = set()
    with suppress(OSError):
        rows = map(str.split, Path("/proc/net/route").read_text().splitlines())
        names |= {row[0] for row in rows if row[1] == row[7] == "00000000"}
        rows = map(str.split, Path("/proc/net/ipv6_route").read_text().splitlines())
        names |= {row[-1] for row in rows if row[1] == "00"}
    return names


def _with_network(ip: IPv4Address | IPv6Address, netmask: str | None) -> IPv4Interface | IPv6Interface:
    return ip_interface(f"{ip}/{int(ip_address(netmask)).bit_count() if netmask else ip.max_prefixlen}")
