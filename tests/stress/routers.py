"""Real nodes behind home routers that misbehave. Each case raises unless it ends as its description says."""

import re
import subprocess
import time
from pathlib import Path

from benchmark.lab import behind_router, housemate, run, set_kernel

from pulse_p2p.swarm.sim.network import CONE, SYMMETRIC
from tests.support.namespaces import four_hosts
from tests.support.nodes import eventually

# miniupnpd refuses a private address on its outer side. No packet leaves the namespaces.
_NETWORK = "11.88.0"
_BUILD = Path(__file__).parents[2] / "build" / "miniupnpd"
_UPNP_CHAINS = """
table inet filter {
    chain miniupnpd { }
    chain prerouting_miniupnpd { }
    chain postrouting_miniupnpd { }
    chain prerouting { type nat hook prerouting priority -100; jump prerouting_miniupnpd; }
}
"""


def homes(case, *kinds):
    return [behind_router(router, kind) for router, kind in zip(case.hosts[1:], kinds, strict=False)]


def block(router, match):
    router.nft(
        f"table ip block {{ chain forward {{ type filter hook forward priority -1; {match} drop; }}; }}"
    )


def forgetful(home):
    for name in ("nf_conntrack_udp_timeout", "nf_conntrack_udp_timeout_stream"):
        set_kernel(home.router, f"netfilter/{name}", 30)


def connections(host, other):
    """Over TCP."""
    return run(f"ip netns exec {host.namespace} ss -Htn state established dst {other}").splitlines()


def reaches(case, invite):
    return {
        peer["name"]: peer["reach"] for peer in case.ask(case.hosts[0], "status", invite, "none")[0]["peers"]
    }


def idle(case):
    """the trainer is killed, and routers forget UDP mappings after 30 s: idle links last for 100 s"""
    hosts = homes(case, CONE, CONE, CONE)
    for host in hosts:
        forgetful(host)
    case.joined(case.start_trainer(case.hosts[0]), hosts)
    case.meshed(hosts, 3, 3, 3)
    case.trainer.stop(kill=True)
    case.meshed(hosts, 2, 2, 2)
    for _ in range(100):
        time.sleep(1)
        assert [case.neighbours(host) for host in hosts] == [2, 2, 2]


def healing(case):
    """the trainer is killed: a neighbour that is itself behind a NAT introduces two others"""
    one, _, other = hosts = homes(case, CONE, CONE, CONE)
    block(one.router, f"ip saddr {other.router.address}")
    block(other.router, f"ip saddr {one.router.address}")
    case.joined(case.start_trainer(case.hosts[0]), hosts)
    case.meshed(hosts, 2, 3, 2)
    case.trainer.stop(kill=True)
    case.meshed(hosts, 1, 2, 1)
    for host in (one, other):
        host.router.nft("delete table ip block")
    case.meshed(hosts, 2, 2, 2, within=240)


def moving(case):
    """a router gets a new public address: its volunteer has all its neighbours again"""
    hosts = homes(case, CONE, CONE, CONE)
    peers = case.joined(case.start_trainer(case.hosts[0]), hosts)
    case.meshed(hosts, 3, 3, 3)
    router = hosts[0].router
    run(f"ip -n {router.namespace} address flush dev eth0")
    run(f"ip -n {router.namespace} address add {_NETWORK}.99/24 dev eth0")
    case.reach(peers)
    flows = f"ip netns exec {hosts[1].router.namespace} conntrack -L -p udp -d {_NETWORK}.99"
    eventually(lambda: "ASSURED" in run(flows), 120)
    case.meshed(hosts, 3, 3, 3)


def remapping(case):
    """a forgetful cone NAT changes the UDP port: a peer that comes 70 s later punches a hole to it"""
    first, late = homes(case, CONE, CONE)
    first.router.nft("insert rule ip home leaving oifname eth0 udp sport 31337 masquerade to :40000-40000")
    forgetful(first)
    invite = case.start_trainer(case.hosts[0])
    case.joined(invite, [first])
    for _ in range(70):  # this router would choose the same port again, so see that it never has to
        time.sleep(1)
        assert "dport=40000" in run(f"ip netns exec {first.router.namespace} conntrack -L -p udp")
    assert connections(first, case.hosts[0].address)
    case.joined(invite, [late])
    case.meshed([first, late], 2, 2)


def housemates(case):
    """two volunteers on one port number behind one router: they link on their own network, and both punch"""
    one, far = homes(case, CONE, CONE)
    hosts = [one, housemate(one.router, 3), far]
    case.joined(case.start_trainer(case.hosts[0]), hosts)
    case.meshed(hosts, 3, 3, 3)
    assert connections(one, hosts[1].address)


def kinds(case):
    """a cone NAT, a symmetric one and blocked UDP: all follow, and `pulse doctor` names each"""
    hosts = homes(case, CONE, SYMMETRIC, CONE)
    block(hosts[2].router, "meta l4proto udp")
    invite = case.start_trainer(case.hosts[0])
    peers = case.joined(invite, hosts)
    for host, words in zip(hosts, ("a cone NAT", "probably a symmetric", "UDP is blocked"), strict=True):
        assert words in case.doctor(host, invite, f"peer-{host.namespace}")["nat"]["text"]
    assert sorted(reaches(case, invite).values()) == ["closed", "closed", "closed", "open"]
    for _ in range(3):
        case.reach(peers)
    time.sleep(3)
    assert "trainer is carrying the swarm" in str(case.ask(hosts[0], "status", invite, "none")[0]["warnings"])
    case.node(case.hosts[0], "seed", "seed", invite, listen="0.0.0.0:4001").wait("ready")
    time.sleep(3)
    found = case.doctor(hosts[1], invite, "none")  # the volunteer on that machine can dial it
    assert "a symmetric NAT" in found["nat"]["text"] and found["reachability"]["verdict"] == "warn"


def upnp(case):
    """`--upnp` with miniupnpd: a trainer behind a NAT can be joined, and closes its port as it ends"""
    trainer, volunteer = homes(case, SYMMETRIC, SYMMETRIC)
    _start_miniupnpd(trainer.router, case.folder)
    invite = case.start_trainer(trainer, "--upnp")
    (peer,) = case.joined(invite, [volunteer], "join", "--upnp")
    assert any("no router answers over UPnP" in line for line in peer.log)
    eventually(lambda: reaches(case, invite)["trainer"] == "open", 60)
    mate = housemate(trainer.router, 3)
    case.joined(invite, [mate], "join", "--upnp")  # its own port number is taken on the router
    eventually(lambda: reaches(case, invite)[f"peer-{mate.namespace}"] == "open", 60)
    found = case.doctor(housemate(trainer.router, 4), invite, "none", "--upnp")
    assert [found[check]["verdict"] for check in ("upnp", "reachability", "nat")] == ["ok"] * 3

    def forwarded():
        return re.findall(
            r"dnat ip to ([\d.]+)", run(f"ip netns exec {trainer.router.namespace} nft list ruleset")
        )

    assert sorted(forwarded()) == [trainer.address] * 2 + [mate.address] * 2
    case.trainer.stop()
    assert forwarded() == [mate.address] * 2


def _start_miniupnpd(router, folder):
    """Debian's package is only unpacked. Installing it would start it outside any namespace."""
    if not (program := _BUILD / "usr/sbin/miniupnpd").exists():
        _BUILD.mkdir(parents=True, exist_ok=True)
        subprocess.run(
            "apt-get download miniupnpd-nftables && dpkg -x *.deb .", shell=True, cwd=_BUILD, check=True
        )
    router.nft(_UPNP_CHAINS)
    (config := folder / "miniupnpd.conf").write_text("ext_ifname=eth0\nlistening_ip=lan\nipv6_disable=yes\n")
    command = [*router.prefix, program, "-d", "-f", config, "-P", folder / "miniupnpd.pid"]
    process = router.cleanup.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
    router.cleanup.callback(process.kill)


CASES = (idle, healing, moving, remapping, housemates, kinds, upnp)


def report(only=None):
    for routine in CASES if only is None else CASES[only - 1 : only]:
        with four_hosts(_NETWORK) as case:
            routine(case)
        print(f"Passed: {routine.__doc__}", flush=True)
