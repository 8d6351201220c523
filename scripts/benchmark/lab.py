"""Hosts with really limited links: network namespaces that are joined to each other and to nothing else."""

import json
import math
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from pulse_p2p.demo.process import NodeProcess
from pulse_p2p.swarm.sim.network import Link

_NO_INBOUND = """
table ip lab {
    chain input {
        type filter hook input priority 0
        iifname "eth0" tcp flags & (syn | ack) == syn drop
    }
}
"""


@dataclass(frozen=True)
class Host:
    hub: str
    port: str
    namespace: str
    address: str
    link: Link
    cleanup: ExitStack

    @property
    def prefix(self) -> list[str]:
        return ["ip", "netns", "exec", self.namespace]

    def sent(self) -> int:
        return _shaped_bytes(self.namespace, "eth0")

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
def lab(links: Sequence[Link]) -> Iterator[list[Host]]:
    """With latency, which must be the same for all, packets pass through a delay line and not a bridge."""
    if os.geteuid() or not all(map(shutil.which, ("ip", "tc", "nft"))):
        raise SystemExit("This part makes network namespaces. It needs root, iproute2 and nftables.")
    hub, delay = f"pulse{os.getpid()}", 2 * links[0].latency
    with ExitStack() as stack:
        add_namespace(stack, hub)
        hosts = [
            Host(hub, f"port{n}", f"{hub}h{n}", f"10.88.0.{n + 1}", link, stack)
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
        yield hosts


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
    run(f"{inside} route replace 10.88.0.0/24 dev eth0 congctl cubic")
    for namespace, device, rate in ((host.namespace, "eth0", host.link.up), (hub, port, host.link.down)):
        if rate < math.inf:
            run(
                f"tc -n {namespace} qdisc add dev {device} root tbf rate {rate:.0f}bps burst 16k latency 50ms"
            )
    if not host.link.dialable:
        subprocess.run([*host.prefix, "nft", "-f", "-"], input=_NO_INBOUND, text=True, check=True)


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
