"""Real nodes with real daemons, on loopback, that are closed when a test ends."""

import subprocess
import sys
import time
from contextlib import ExitStack

from safetensors.torch import load_file

from pulse_p2p import Follower, Publisher, Tuning
from pulse_p2p.demo.process import NodeProcess
from pulse_p2p.records.address import Contact
from pulse_p2p.records.invite import Invite

LOOPBACK = "127.0.0.1:0"
LONG = 120  # seconds; only a failing test waits this long


def eventually(condition):
    deadline = time.monotonic() + LONG
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result


def only_through(node):
    """The swarm's invite with this node as its one entry point."""
    invite = Invite.parse(node.invite)
    return Invite(invite.swarm, invite.secret, (Contact.parse(node.addresses[0]),)).encode()


def peer_id(node):
    return Contact.parse(node.addresses[0]).id


def neighbours(node):
    return node._node.call(lambda: set(node._core.neighbours))


def pulse(*arguments, **options):
    command = [sys.executable, "-m", "pulse_p2p", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=3 * LONG, **options)


class Nodes(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.events, self._exports = folder, {}, 0

    def publisher(self, name="trainer", **options):
        publisher = Publisher(self.folder / name, LOOPBACK, **self._options(name, options))
        self.callback(publisher.close, 0)
        return publisher

    def follower(self, invite, name, **options):
        return self.enter_context(
            Follower(invite, self.folder / name, LOOPBACK, **self._options(name, options))
        )

    def process(self, name, *arguments):
        where = ["--home", self.folder / name, "--listen", LOOPBACK, "--name", name]
        node = NodeProcess(name, list(map(str, [*arguments, *where])))
        self.callback(node.stop)
        return node

    def export(self, follower):
        self._exports += 1
        follower.export(folder := self.folder / f"export-{self._exports}", LONG)
        return folder

    def weights(self, follower):
        return load_file(self.export(follower) / "model.safetensors")

    def vias(self, name):
        return [(event["version"], event["via"]) for event in self.events[name]]

    def _options(self, name, options):
        # Patience is long unless a test is about it, so a slow machine cannot turn a patch into a repair.
        tuning = Tuning(**{"patience": 60, "dht_poll": 1} | options.pop("tuning", {}))
        self.events[name] = []

        def keep(event, events=self.events[name]):
            if event["event"] in ("published", "synced"):
                events.append(event)

        return {"name": name, "tuning": tuning, "on_event": keep} | options
