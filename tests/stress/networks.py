"""Real nodes on bad networks, made of namespaces and nftables. Each case raises unless the swarm recovers."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from benchmark.lab import add_namespace, lab, run
from safetensors.torch import save_file

from pulse_p2p.demo.process import NodeProcess
from pulse_p2p.records.address import Contact
from pulse_p2p.records.invite import Invite
from pulse_p2p.swarm.sim.network import Link
from tests.support.models import tiny_model, tiny_tokenizer, train

_LINK = Link(2.5e6, 12.5e6, latency=0)
_ASK = """
import json, sys, urllib.request as http
request = http.Request(sys.argv[1] + "/v1/completions", b'{"prompt": "a"}')
print(json.load(http.build_opener(http.ProxyHandler({})).open(request))["volunteer"])
"""
# The DHT's handlers are there, and never answer.
_NO_DHT = """
import asyncio
from pulse_p2p.net import hivemind_api
hivemind_api.load()
from hivemind.dht.protocol import DHTProtocol
async def never(*_, **__): await asyncio.sleep(1e9)
DHTProtocol.call_ping = DHTProtocol.call_store = DHTProtocol.call_find = never
"""


class Case:
    def __init__(self, hosts, folder):
        self.hosts, self.folder, self.model, self.version = hosts, Path(folder), tiny_model(layers=64), 0
        self.model.config.save_pretrained(self.folder / "run")
        tiny_tokenizer().save_pretrained(self.folder / "run")

    def node(self, host, name, *arguments, listen="0.0.0.0:31337", **environment):
        where = ["--home", str(self.folder / name), "--listen", listen, "--name", name]
        node = NodeProcess(name, [*map(str, arguments), *where], environment, host.prefix)
        host.cleanup.callback(node.stop, kill=True)
        return node

    def ask(self, host, command, invite, home, *more):
        words = [*host.prefix, sys.executable, "-m", "pulse_p2p", command, invite, "--json", *more]
        return list(
            map(json.loads, subprocess.check_output([*words, "--home", self.folder / home]).splitlines())
        )

    def reachability(self, host, invite, home, *more):
        checks = self.ask(host, "doctor", invite, home, *more)
        return next(check["verdict"] for check in checks if check.get("check") == "reachability")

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

    def joined(self, invite, hosts, command="join", **options):
        peers = [
            self.node(host, f"peer-{host.namespace}", command, invite, "--verify", **options)
            for host in hosts
        ]
        self.reach(peers)
        return peers


def rules(host, text):
    subprocess.run([*host.prefix, "nft", "-f", "-"], input=f"flush ruleset\n{text}", text=True, check=True)


def chain(name, kind, rule):
    return f"chain {name} {{\ntype {kind}\n{rule}\n}}\n"


def dropping(host, match):
    drop = chain("input", "filter hook input priority 0", f"iifname eth0 {match} drop")
    rules(host, f"table inet lab {{\n{drop}}}")


def behind_nat(router, number, forward=""):
    """A host on a private network, whose router masquerades."""
    inside = replace(router, namespace=f"{router.namespace}in")
    add_namespace(router.cleanup, inside.namespace)
    net = f"192.168.{number}"
    run(f"ip -n {router.namespace} link add name lan up type veth peer name eth0 netns {inside.namespace}")
    run(f"ip -n {router.namespace} address add {net}.1/24 dev lan")
    for command in (
        f"address add {net}.2/24 dev eth0",
        "link set eth0 up",
        "link set lo up",
        f"route add default via {net}.1",
    ):
        run(f"ip -n {inside.namespace} {command}")
    subprocess.run([*router.prefix, "sh", "-c", "echo 1 > /proc/sys/net/ipv4/ip_forward"], check=True)
    chains = chain("leaving", "nat hook postrouting priority 100", "oifname eth0 masquerade random")
    if forward:
        rule = f"iifname eth0 tcp dport {forward} dnat to {net}.2:31337"
        chains += chain("coming", "nat hook prerouting priority -100", rule)
    rules(router, f"table ip nat {{\n{chains}}}")
    return inside


def nat(case):
    """trainer and two volunteers each behind a masquerading NAT, and a seed; rollouts come back"""
    public, *routers = case.hosts
    trainer, *homes = (behind_nat(router, number) for number, router in enumerate(routers))
    invite = case.start_trainer(trainer)
    case.trainer.stop()
    address = case.node(public, "seed", "seed", invite).wait("ready")["addresses"][0]
    peers = case.joined(case.start_trainer(trainer, "--peer", address, "--api", "8000"), homes, "serve")
    seconds = case.reach(peers)
    for peer in peers:
        peer.wait("serving", case.version)
    assert subprocess.check_output([*trainer.prefix, sys.executable, "-c", _ASK, "http://127.0.0.1:8000"])
    assert sum("connected through" in line for line in case.trainer.log) >= 1
    invite, look = case.trainer.wait("ready")["invite"], f"peer-{homes[0].namespace}"
    dialable = {
        peer["role"]: peer["reachable"] for peer in case.ask(homes[0], "status", invite, "none")[0]["peers"]
    }
    assert dialable["seed"] and not dialable["trainer"]
    assert case.reachability(homes[0], invite, look) == "warn"
    return seconds


def port_forward(case):
    """trainer behind a port forward, with `--announce` and a host name"""
    router, *hosts = case.hosts
    for host in hosts:
        (folder := Path("/etc/netns", host.namespace)).mkdir(parents=True)
        host.cleanup.callback(run, f"rm -r {folder}")
        (folder / "hosts").write_text(f"{router.address} trainer.test\n")
        (folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
    inside, announce = behind_nat(router, 0, forward="4001"), ["--announce", "trainer.test:4001"]
    seconds = case.reach(case.joined(invite := case.start_trainer(inside, *announce), hosts))
    assert case.reachability(inside, invite, "trainer", *announce) == "ok"
    return seconds


def ipv6(case):
    """IPv6 alone"""
    for number, host in enumerate(case.hosts, 1):
        run(f"ip -n {host.namespace} address flush dev eth0")
        run(f"ip -n {host.namespace} address add fd00:88::{number}/64 dev eth0 nodad")
    invite = case.start_trainer(case.hosts[0], listen="[::]:31337")
    return case.reach(case.joined(invite, case.hosts[1:], listen="[::]:0"))


def loss(case):
    """5% of packets lost on the way to every node"""
    for host in case.hosts:
        dropping(host, "numgen random mod 100 < 5")
    peers = case.joined(case.start_trainer(case.hosts[0]), case.hosts[1:])
    return max(case.reach(peers) for _ in range(5))


def partition(case):
    """two peers cut off for 45 s and three versions; timed from when it heals"""
    peers = case.joined(case.start_trainer(case.hosts[0]), case.hosts[1:])
    near, far = case.hosts[:2], case.hosts[2:]
    for own, others in ((near, far), (far, near)):
        for host in own:
            dropping(host, f"ip saddr {{ {', '.join(other.address for other in others)} }}")
    published = [case.publish() for _ in range(3)][-1]
    case.reach(peers[:1], published)
    time.sleep(45)
    assert not any(event.get("version", 0) > 1 for peer in peers[1:] for event in peer.events)
    for host in case.hosts:
        rules(host, "")
    return case.reach(peers, published, time.time())


def bootstrap(case):
    """the only entry point is killed and returns with no memory; timed until a newcomer is in"""
    invite = Invite.parse(case.start_trainer(case.hosts[0]))
    seed = case.node(case.hosts[1], "seed", "seed", invite.encode())
    entry = Invite(invite.swarm, invite.secret, (Contact.parse(seed.wait("ready")["addresses"][0]),)).encode()
    peers = case.joined(entry, case.hosts[2:3])
    time.sleep(3)
    seed.stop(kill=True)
    (case.folder / "seed" / "network").unlink()
    newcomer = case.node(case.hosts[3], "newcomer", "join", entry)
    case.reach(peers, published := case.publish())
    newcomer.wait("ready")
    back = case.node(case.hosts[1], "seed", "seed", entry).wait("ready")["time"]
    return case.reach([newcomer], published, back)


def no_dht(case):
    """no DHT call ever returns"""
    (case.folder / "sitecustomize.py").write_text(_NO_DHT)
    broken = {"PYTHONPATH": str(case.folder)}
    return case.reach(case.joined(case.start_trainer(case.hosts[0], **broken), case.hosts[1:], **broken))


CASES = (nat, port_forward, ipv6, loss, partition, bootstrap, no_dht)


@contextmanager
def _case():
    with tempfile.TemporaryDirectory() as folder, lab([_LINK] * 4) as hosts:
        yield Case(hosts, folder)


def report(only=None):
    print("| network | a version reaches everyone in |\n|---|---|")
    for routine in CASES if only is None else CASES[only - 1 : only]:
        with _case() as case:
            print(f"| {routine.__doc__} | {routine(case):.1f} s |", flush=True)
