"""Real nodes in network namespaces, which need root."""

import json
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import torch
from benchmark.lab import lab
from safetensors.torch import save_file

from pulse_p2p.demo.process import NodeProcess
from pulse_p2p.swarm.sim.network import Link
from tests.support import forks
from tests.support.models import tiny_model, tiny_tokenizer, train
from tests.support.nodes import eventually

_METRICS = """
from http.client import HTTPConnection
(connection := HTTPConnection("127.0.0.1", 9000)).request("GET", "/metrics")
print(connection.getresponse().read().decode())
"""


@contextmanager
def four_hosts(network="10.88.0"):
    with tempfile.TemporaryDirectory() as folder, lab([Link(2.5e6, 12.5e6, latency=0)] * 4, network) as hosts:
        yield Case(hosts, folder)


class Case:
    def __init__(self, hosts, folder):
        self.hosts, self.folder, self.model, self.version = hosts, Path(folder), tiny_model(layers=64), 0
        self.model.config.save_pretrained(self.folder / "run")
        tiny_tokenizer().save_pretrained(self.folder / "run")

    def node(self, host, name, *arguments, listen="0.0.0.0:31337", **environment):
        where = ["--home", str(self.folder / name), "--listen", listen, "--name", name]
        node = NodeProcess(name, [*map(str, arguments), *where], environment, [*host.prefix, *forks.prefix()])
        host.cleanup.callback(node.stop, kill=True)
        return node

    def ask(self, host, command, invite, home, *more):
        words = [*host.prefix, sys.executable, "-m", "pulse_p2p", command, invite, "--json", *more]
        return list(
            map(json.loads, subprocess.check_output([*words, "--home", self.folder / home]).splitlines())
        )

    def doctor(self, host, invite, home, *more):
        return {check.get("check"): check for check in self.ask(host, "doctor", invite, home, *more)}

    def neighbours(self, host):
        """Of the node that `joined` started there."""
        page = subprocess.check_output([*host.prefix, sys.executable, "-S", "-c", _METRICS], text=True)
        return int(float(re.search(r"^pulse_node_neighbours (.*)", page, re.MULTILINE)[1]))

    def meshed(self, hosts, *counts, within=60):
        """Waits until each has that many neighbours."""
        eventually(lambda: tuple(map(self.neighbours, hosts)) == counts, within)

    def start_trainer(self, host, *arguments, **options):
        self.trainer = self.node(host, "trainer", "publish", self.folder / "run", *arguments, **options)
        return self.trainer.wait("ready")["invite"]

    def publish(self):
        self.version += 1
        train(self.model, self.version, 1e-4)
        weights = {name: tensor.to(torch.bfloat16) for name, tensor in self.model.state_dict().items()}
        save_file(weights, self.folder / "run" / f"step_{self.version}.safetensors")
        return self.trainer.wait("published", self.version)

    def reach(self, peers, published=None, since=None):
        """Seconds until the last of them has the version, with the trainer's digest."""
        published = published or self.publish()
        synced = [peer.wait("synced", published["version"], 180) for peer in peers]
        assert {event["digest"] for event in synced} == {published["digest"]}
        return max(event["time"] for event in synced) - (since or published["time"])

    def joined(self, invite, hosts, command="join", *more, **options):
        peers = [
            self.node(
                host,
                f"peer-{host.namespace}",
                command,
                invite,
                "--verify",
                "--metrics",
                9000,
                *more,
                **options,
            )
            for host in hosts
        ]
        self.reach(peers)
        return peers
