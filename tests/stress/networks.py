"""Real nodes on bad networks, made of namespaces and nftables. Each case raises unless the swarm recovers."""

import subprocess
import sys
import time
from pathlib import Path

from benchmark.lab import behind_router, run

from pulse_p2p.records.address import Contact
from pulse_p2p.records.invite import Invite
from pulse_p2p.swarm.sim.network import SYMMETRIC
from tests.support.namespaces import four_hosts

_ASK = """
import json, sys, urllib.request as http
request = http.Request(sys.argv[1] + "/v1/completions", b'{"prompt": "a"}')
print(json.load(http.build_opener(http.ProxyHandler({})).open(request))["volunteer"])
"""
# The DHT's handlers are there, and never answer.
_NO_DHT = """
import asyncio
from pulse_p2p.net.dht_calls import Calls
async def never(*_, **__): await asyncio.sleep(1e9)
Calls.ask = never
"""


def rules(host, text):
    host.nft(f"flush ruleset\n{text}")


def dropping(host, match):
    chain = f"type filter hook input priority 0; iifname eth0 {match} drop;"
    rules(host, f"table inet lab {{ chain input {{ {chain} }}; }}")


def nat(case):
    """trainer and two volunteers each behind a symmetric NAT, and a seed; rollouts come back"""
    public, *routers = case.hosts
    trainer, *homes = (behind_router(router, SYMMETRIC) for router in routers)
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
    assert case.doctor(homes[0], invite, look)["reachability"]["verdict"] == "warn"
    return seconds


def port_forward(case):
    """trainer behind a port forward, with `--announce` and a host name"""
    router, *hosts = case.hosts
    for host in hosts:
        (folder := Path("/etc/netns", host.namespace)).mkdir(parents=True)
        host.cleanup.callback(run, f"rm -r {folder}")
        (folder / "hosts").write_text(f"{router.address} trainer.test\n")
        (folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
    inside, announce = behind_router(router, SYMMETRIC), ["--announce", "trainer.test:4001"]
    router.nft(
        "add chain ip home coming { type nat hook prerouting priority -100; }\n"
        f"add rule ip home coming iifname eth0 tcp dport 4001 dnat to {inside.address}:31337"
    )
    seconds = case.reach(case.joined(invite := case.start_trainer(inside, *announce), hosts))
    assert case.doctor(inside, invite, "trainer", *announce)["reachability"]["verdict"] == "ok"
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


def report(only=None):
    print("| network | a version reaches everyone in |\n|---|---|")
    for routine in CASES if only is None else CASES[only - 1 : only]:
        with four_hosts() as case:
            print(f"| {routine.__doc__} | {routine(case):.1f} s |", flush=True)
