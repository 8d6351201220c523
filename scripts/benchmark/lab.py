"""Hosts with really limited links: network namespaces that are joined to each other and to nothing else."""

import json
import math
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import psutil

from pulse_p2p.demo.process import NodeProcess
from pulse_p2p.swarm.sim.network import SYMMETRIC, Link

_NO_INBOUND = """
table ip lab {
    chain input {
        type filter hook input priority 0
        iifname "eth0" tcp flags & (syn | ack) == syn drop
        iifname "eth0" meta l4proto udp drop
    }
}
"""
# A router that took unsolicited packets for itself would give away the port that a punch needs.
_ROUTER = """
table ip home {{
    chain leaving {{ type nat hook postrouting priority 100; oifname "eth0" masquerade {ports}; }}
    chain input {{ type filter hook input priority 0; iifname "eth0" drop; }}
    chain forward {{ type filter hook forward priority 0; iifname "eth0" ct state new jump asked; }}
    chain asked {{ ct status ! dnat drop; }}
}}
"""


@dataclass(frozen=True)
class Host:
    hub: str
    port: str
    namespace: str
    address: str
    link: Link
    cleanup: ExitStack
    router: "Host | None" = None

    @property
    def prefix(self) -> list[str]:
        return ["ip", "netns", "exec", self.namespace]

    def sent(self) -> int:
        return self.router.sent() if self.router else _shaped_bytes(self.namespace, "eth0")

    def cpu_seconds(self) -> float:
        """Of the processes that are running on it."""
        times = (
            psutil.Process(int(pid)).cpu_times() for pid in run(f"ip netns pids {self.namespace}").split()
        )
        return sum(each.user + each.system for each in times)

    def limit(self, up: float) -> None:
        _shape((self.router or self).namespace, "eth0", up)

    def nft(self, rules: str) -> None:
        subprocess.run([*self.prefix, "nft", "-f", "-"], input=rules, text=True, check=True)

    def received(self) -> int:
        """Only for a host with a limited downlink."""
        return _shaped_bytes(self.hub, self.port)

    def pulse(self, home: os.PathLike[str], *arguments: object) -> NodeProcess:
        where = ["--home", home, "--listen", f"{self.address}:0", "--name", self.address]
        node = NodeProcess(self.address, [str(each) for each in (*arguments, *where)], prefix=self.prefix)
        self.cleanup.callback(node.stop, kill=True)
        return node

    def python(self, module: str, *arguments: object) -> subprocess.Popen[str]:
        return _python(self.cleanup, self.prefix, module, *arguments)


@contextmanager
def lab(links: Sequence[Link], network: str = "10.88.0") -> Iterator[list[Host]]:
    """A link with a router gives the host behind it.

    With latency, which must be the same for all, packets pass through a delay line and not a bridge.
    """
    if os.geteuid() or not all(map(shutil.which, ("ip", "tc", "nft"))):
        raise SystemExit("This part makes network namespaces. It needs root, iproute2 and nftables.")
    hub, delay = f"pulse{os.getpid()}", 2 * links[0].latency
    with ExitStack() as stack:
        add_namespace(stack, hub)
        hosts = [
            Host(hub, f"port{n}", f"{hub}h{n}", f"{network}.{n + 1}", link, stack)
            for n, link in enumerate(links)
        ]
        for host in hosts:
            add_namespace(stack, host.namespace)
        if delay:
            line = _python(stack, ["ip", "netns", "exec", hub], "delay_line", delay, len(hosts))
            assert line.stdout and line.stdout.readline(), "the delay line did not start"
        else:
            run(f"ip -n {hub} link add name switch up type bridge")
        for host in hosts:
            _wire(host, bridged=not delay)
        yield [behind_router(host, host.link.router) if host.link.router else host for host in hosts]


def housemate(router: Host, number: int) -> Host:
    """One more host on a router's own network."""
    net = f"192.168.{router.address.rpartition('.')[2]}"
    host = replace(router, namespace=f"{router.namespace}n{number}", address=f"{net}.{number}", router=router)
    add_namespace(router.cleanup, host.namespace)
    peer = f"peer name eth0 netns {host.namespace}"
    run(f"ip -n {router.namespace} link add name lan{number} up master lan type veth {peer}")
    for command in (f"address add {host.address}/24 dev eth0", "link set eth0 up", "link set lo up"):
        run(f"ip -n {host.namespace} {command}")
    run(f"ip -n {host.namespace} route add default via {net}.1 congctl cubic")
    return host


def behind_router(router: Host, kind: str) -> Host:
    """Makes a router of this host, and returns one on its own network."""
    run(f"ip -n {router.namespace} link add name lan up type bridge")
    run(f"ip -n {router.namespace} address add 192.168.{router.address.rpartition('.')[2]}.1/24 dev lan")
    set_kernel(router, "ipv4/ip_forward", 1)
    router.nft(_ROUTER.format(ports="random" if kind == SYMMETRIC else ""))
    return housemate(router, 2)


def set_kernel(host: Host, name: str, value: int) -> None:
    subprocess.run([*host.prefix, "sh", "-c", f"echo {value} > /proc/sys/net/{name}"], check=True)


def _shaped_bytes(namespace: str, device: str) -> int:
    """With every packet's headers. The interface's own counters have one set for a whole offloaded burst."""
    return int(json.loads(run(f"tc -n {namespace} -j -s qdisc show dev {device}"))[0]["bytes"])


def _wire(host: Host, *, bridged: bool) -> None:
    hub, port, inside = host.hub, host.port, f"ip -n {host.namespace}"
    if bridged:
        peer = f"peer name eth0 netns {host.namespace}"
        run(f"ip -n {hub} link add name {port} up master switch type veth {peer}")
    else:
        run(f"ip -n {hub} link set {port} netns {host.namespace} name eth0")
    run(f"{inside} address add {host.address}/24 dev eth0")
    run(f"{inside} link set eth0 up")
    run(f"{inside} link set lo up")
    # What Linux and macOS use unless they are told otherwise.
    run(f"{inside} route replace {host.address.rpartition('.')[0]}.0/24 dev eth0 congctl cubic")
    for namespace, device, rate in ((host.namespace, "eth0", host.link.up), (hub, port, host.link.down)):
        if rate < math.inf:
            _shape(namespace, device, rate)
    if not host.link.dialable and not host.link.router:
        host.nft(_NO_INBOUND)


def _shape(namespace: str, device: str, rate: float) -> None:
    burst = max(16384, rate / 1000)  # a fast link needs a millisecond's worth
    bucket = f"tbf rate {rate:.0f}bps burst {burst:.0f} latency 50ms"
    run(f"tc -n {namespace} qdisc replace dev {device} root {bucket}")


def add_namespace(stack: ExitStack, name: str) -> None:
    run(f"ip netns add {name}")
    stack.callback(_remove_namespace, name)


def _remove_namespace(name: str) -> None:
    """The daemons of nodes that were killed are still in it."""
    for pid in run(f"ip netns pids {name}").split():
        subprocess.run(["kill", "-KILL", pid], capture_output=True)
    run(f"ip netns del {name}")


def _python(stack: ExitStack, prefix: list[str], module: str, *arguments: object) -> subprocess.Popen[str]:
    command = [*prefix, sys.executable, "-m", f"benchmark.{module}", *map(str, arguments)]
    process = stack.enter_context(
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
    )
    stack.callback(process.kill)
    return process


def run(command: str) -> str:
    done = subprocess.run(command.split(), capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"`{command}` failed: {done.stderr.strip()}")
    return done.stdout
