"""Real processes follow many versions while they and their daemons are killed and frozen at random."""

import os
import signal
import statistics
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from random import Random

import psutil

import pulse_p2p
from pulse_p2p.demo.process import NodeProcess
from tests.support.nodes import LOOPBACK
from tests.support.weights import Run

_PEERS, _SPARED = 8, 2  # those that are spared show what a long life does to a process
_EVERY = 25  # versions between faults


def report(versions=1000):
    random, run, published = Random(0), Run(tensors=8, size=250_000), []
    faults, samples, lives, started = Counter(), [], [], time.monotonic()
    with (
        tempfile.TemporaryDirectory() as folder,
        pulse_p2p.Publisher(
            f"{folder}/trainer", LOOPBACK, merge=False, on_event=published.append
        ) as publisher,
    ):

        def start(number):
            where = ["--home", f"{folder}/{number}", "--listen", LOOPBACK, "--verify"]
            lives.append(NodeProcess(str(number), ["join", publisher.invite, *where]))
            return lives[-1]

        try:
            peers = [start(number) for number in range(_PEERS)]
            for version in range(1, versions + 1):
                publisher.publish(run.step(), version).result()
                for peer in peers if version == 1 else peers[:_SPARED]:
                    peer.wait("synced", version)
                if version % _EVERY == 0:
                    samples.append(_measure(peers[:_SPARED], folder))
                    number = random.randrange(_SPARED, _PEERS)
                    faults[fault := random.choice(["kill", "kill", "kill its daemon", "freeze"])] += 1
                    peers[number] = _harm(peers[number], fault) or start(number)
            for peer in peers:
                peer.process.send_signal(signal.SIGCONT)
            for peer in peers:
                peer.wait("synced", versions)
            exits = [peer.stop() for peer in peers]
        finally:
            for life in lives:
                life.stop(kill=True)
    digests = {event["version"]: event["digest"] for event in published}
    synced = [event for life in lives for event in life.events if event["event"] == "synced"]
    wrong = sum(event["digest"] != digests[event["version"]] for event in synced)
    print(f"{versions} versions in {(time.monotonic() - started) / 60:.0f} min; faults: {dict(faults)}.")
    print(
        f"{len(synced)} digests, {wrong} wrong; by {dict(Counter(e['via'] for e in synced))}; exits: {exits}."
    )
    print("\n| the most in each quarter | 1 | 2 | 3 | 4 |\n|---|---|---|---|---|")
    quarter = len(samples) // 4
    for name in samples[0]:
        most = (max(sample[name] for sample in samples[n * quarter : (n + 1) * quarter]) for n in range(4))
        print(f"| {name} | {' | '.join(f'{value:.0f}' for value in most)} |")
    raise SystemExit(wrong > 0 or any(exits))


def _harm(peer, fault):
    """Returns the peer if it lives on. One that is frozen stays so until it is next chosen, or the end."""
    if fault == "kill":
        return peer.stop(kill=True) and None
    peer.process.send_signal(signal.SIGSTOP if fault == "freeze" else signal.SIGCONT)
    for daemon in psutil.Process(peer.process.pid).children() if fault == "kill its daemon" else ():
        daemon.kill()
    return peer


def _measure(peers, folder):
    followers, trainer = [psutil.Process(peer.process.pid) for peer in peers], psutil.Process()
    daemons = [daemon for follower in followers for daemon in follower.children()]
    return {
        "a follower's memory, MB": statistics.mean(each.memory_info().rss for each in followers) / 1e6,
        "its daemon's, MB": statistics.mean(each.memory_info().rss for each in daemons) / 1e6,
        "its descriptors": max(each.num_fds() for each in followers),
        "the trainer's memory, MB": trainer.memory_info().rss / 1e6,
        "the trainer's descriptors": trainer.num_fds(),
        "the largest home folder, MB": max(map(_size, Path(folder).iterdir())) / 1e6,
    }


def _size(home):
    total = 0
    for parent, _, names in os.walk(home):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.path.getsize(f"{parent}/{name}")
    return total
