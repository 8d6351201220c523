"""A monitor and a joiner in a swarm of 1,000, whose open peers all have home uplinks.

The open peers are real nodes. One process signs and stores the records of the others, at their real rate.
"""

import asyncio
import secrets
import statistics
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from benchmark.lab import Host, lab
from pulse_p2p.demo.process import NodeProcess
from pulse_p2p.errors import NetworkError
from pulse_p2p.net import clock, hivemind_api, loop
from pulse_p2p.net.daemon import run_daemon
from pulse_p2p.net.dht import PEER_TTL, Dht
from pulse_p2p.net.dht_keepers import KEEPERS
from pulse_p2p.net.dht_shelf import Held
from pulse_p2p.net.throttle import Throttle
from pulse_p2p.nodes.allowance import _Uploaded
from pulse_p2p.records.address import Contact, Endpoint, peer_id_of
from pulse_p2p.records.invite import Invite
from pulse_p2p.records.keys import SigningKey
from pulse_p2p.records.peers import CLOSED, VOLUNTEER, Arrived, PeerRecord, Report
from pulse_p2p.store.home import Home
from pulse_p2p.swarm.sim.network import Link

PEERS, UPLINK, SECONDS = 1000, 125_000, 40


def report(_: Path, keepers: tuple[int, ...] = (1, 6)) -> None:
    for count in keepers:
        links = [Link(UPLINK, 2.5e6, latency=0)] * (count + 2) + [Link(12.5e6, 12.5e6, latency=0)]
        with tempfile.TemporaryDirectory() as folder, lab(links) as hosts:
            _measure(Path(folder), hosts)


def _measure(folder: Path, hosts: list[Host]) -> None:
    *keepers, watching, joining, homes = hosts
    (folder / "run").mkdir()
    invite = keepers[0].pulse(folder / "0", "publish", folder / "run").wait("ready")["invite"]
    seeds = [
        host.pulse(folder / str(number), "seed", invite, "--max-monthly-upload", "1TB")
        for number, host in enumerate(keepers[1:], 1)
    ]
    for seed in seeds:
        seed.wait("ready")
    time.sleep(PEER_TTL / 2)  # until they have reported that they are open
    joiner = joining.python("crowd", "join", invite, joining.address)
    crowd = homes.python("crowd", "write", invite, homes.address)
    assert crowd.stdout and crowd.stdout.readline() and joiner.stdin and joiner.stdout
    monitor = watching.pulse(folder / "monitor", "monitor", invite)
    began = monitor.wait("ready")["time"]
    while max(_present(monitor, 0), default=0) < PEERS + len(keepers) and time.time() < began + SECONDS:
        time.sleep(0.2)
    since, before, received = time.time(), [host.sent() for host in keepers], watching.received()
    counted = _counted(folder / "1") if seeds else 0
    print(file=joiner.stdin)
    time.sleep(SECONDS)
    rates = [(host.sent() - then) / SECONDS / 1000 for host, then in zip(keepers, before, strict=True)]
    print(f"{len(keepers)} open peers at 1 Mbit/s:")
    fewest = min(_present(monitor, since))
    print(f"  the monitor lists all after {since - began:.0f} s, and then at least {fewest}")
    print(f"  it receives {(watching.received() - received) / SECONDS / 1000:.0f} kB/s")
    print(f"  an open peer sends {statistics.median(rates):.0f} kB/s, and at most {max(rates):.0f}")
    if seeds:
        share = (_counted(folder / "1") - counted) / (rates[1] * SECONDS * 1000)
        print(f"  --max-monthly-upload counts {share:.0%} of what a seed sends")
    print(f"  {joiner.stdout.readline()}", end="")
    crowd.kill()
    print(f"  the records were written up to {crowd.stdout.read().split()[-1]} s late", flush=True)


def _present(monitor: NodeProcess, since: float) -> list[int]:
    """In each state that it has printed, the peers that are neither stale nor gone."""
    states = [each for each in monitor.events if each["event"] == "state" and each["time"] > since]
    return [sum(peer["state"] not in ("stale", "gone") for peer in each["peers"]) for each in states]


def _counted(home: Path) -> int:
    return uploaded.nbytes if (uploaded := Home(home).read("uploaded", _Uploaded)) else 0


async def _act(part: str, invite: Invite, host: str) -> None:
    if part == "join":
        await asyncio.to_thread(input)
    async with run_daemon(secrets.token_bytes(32), Endpoint(host, 0), None, accept=False) as daemon:
        began, download = time.monotonic(), Throttle(None)
        dht = await Dht.start(daemon, invite.membership, Throttle(None), download, client=True)
        await daemon.connect(invite.contacts[0])
        await dht.meet(invite.contacts[0].id)
        await dht.put_peer(PeerRecord(daemon.contact, part, VOLUNTEER, 0, "gone", None, CLOSED))
        if part == "write":
            await _write(dht)
        found = sum(not each.is_closed for each in await dht.peers())
        took = f"{time.monotonic() - began:.1f} s and {download.total / 1000:.0f} kB"
        print(f"a joiner's first read names {found} open peers, after {took}", flush=True)


async def _write(dht: Dht) -> None:
    async def ask_for_nearer() -> None:
        with suppress(NetworkError):
            await dht._routes.told_by(secrets.choice(dht._keepers.nearest(KEEPERS)))

    keys, began = [SigningKey(secrets.token_bytes(32)) for _ in range(PEERS)], time.monotonic()
    late = 0.0  # seconds, at worst; it shows whether this machine has kept up
    arrivals = tuple(Arrived(number, 2000, int(time.time())) for number in range(8))
    said = Report(8, "transformers", "NVIDIA GeForce RTX 4090", 8, 0, 0, b"", 9000, 9000, 99.0, arrivals)
    async with asyncio.TaskGroup() as tasks:
        for turn in range(sys.maxsize):
            await asyncio.sleep(began + turn * PEER_TTL / 3 / PEERS - time.monotonic())
            key, expiry = keys[turn % PEERS], clock.now() + PEER_TTL
            contact = Contact(peer_id_of(key.public), ())
            record = PeerRecord(contact, f"home-{turn % PEERS}", VOLUNTEER, 8, "synced", said, CLOSED)
            held = Held(contact.id, dht._records.seal_peer(record, key, expiry), expiry)
            tasks.create_task(dht._keepers.store(held))
            if turn % 100 == 0:
                dht._keepers.search()
            if turn % 6 == 0:  # each of them asks one keeper for nearer ones once a minute
                tasks.create_task(ask_for_nearer())
            late = max(late, time.monotonic() - began - turn * PEER_TTL / 3 / PEERS)
            if turn and turn % PEERS == 0:
                print(f"{late:.1f}", flush=True)


if __name__ == "__main__":
    hivemind_api.load()
    with suppress(EOFError):
        loop.run(_act(sys.argv[1], Invite.parse(sys.argv[2]), sys.argv[3]))
