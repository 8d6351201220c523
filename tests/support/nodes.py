"""Real nodes with real daemons, on loopback, that are closed when a test ends."""

import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import openai
import torch
from safetensors.torch import load_file

from pulse_p2p import Follower, Publisher, Tuning
from pulse_p2p.demo.process import NodeProcess
from pulse_p2p.engines.hf.engine import TransformersEngine
from pulse_p2p.net.http import HttpServer
from pulse_p2p.nodes.trainer.publisher import parts_of
from pulse_p2p.nodes.volunteer.node import Volunteer
from pulse_p2p.records.address import Contact, Endpoint
from pulse_p2p.records.invite import Invite
from pulse_p2p.rollouts.api.routes import make_app
from pulse_p2p.store.database import Database
from tests.support import forks

LOOPBACK = "127.0.0.1:0"
LONG = 120  # seconds; only a failing test waits this long


def eventually(condition, seconds=LONG):
    deadline = time.monotonic() + seconds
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


def core_of(node):
    return parts_of(node).core if isinstance(node, Publisher) else node._core


def neighbours(node):
    return node.node.call(lambda: set(core_of(node).neighbours))


def client_of(url):
    http = openai.DefaultHttpxClient(trust_env=False, verify=False)  # certificates are slow to load
    return openai.OpenAI(base_url=url + "/v1", api_key="key", max_retries=0, http_client=http)


def serving(publisher, *volunteers):
    """Waits until the trainer knows that these volunteers serve its last version."""
    wanted = {volunteer.id for volunteer in volunteers}
    eventually(lambda: wanted <= {v.id for v in publisher.volunteers if v.version == publisher.version})


def copy_home(publisher, folder, *left_out):
    """While it runs. Its network thread waits, and SQLite copies its own file, so none goes away midway."""
    database = Database(home := publisher.node.home.path)
    ignored = shutil.ignore_patterns(f"{database.path.name}*", *left_out)
    publisher.node.call(lambda: shutil.copytree(home, folder, ignore=ignored))
    database.copy_to(Database(folder))


def pulse(*arguments, **options):
    command = [*forks.prefix(), sys.executable, "-m", "pulse_p2p", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=3 * LONG, **options)


class _Process(NodeProcess):
    def stop(self, *, kill=False):
        status = super().stop(kill=kill)
        if kill:  # a fork outlasts its proxy, and has its home's lock until it has gone
            eventually(lambda: forks.real_pid(self.process) == self.process.pid)
        return status


class Nodes(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.events, self._exports = folder, {}, 0
        # So a version's event has been kept once a wait for it returns, however late that thread is.
        self.enter_context(mock.patch("pulse_p2p.nodes.events._CATCHING_UP_SECONDS", LONG))

    def publisher(self, name="trainer", **options):
        publisher = Publisher(self.folder / name, LOOPBACK, **self._options(name, options))
        self.callback(publisher.close, 0)
        return publisher

    def follower(self, invite, name, **options):
        return self.enter_context(
            Follower(invite, self.folder / name, LOOPBACK, **self._options(name, options))
        )

    def volunteer(self, invite, name, engine=None, version_timeout=LONG, has_api=False, **options):
        """A follower with an engine. Closing `.follower` is how it leaves without a word."""
        follower = self.follower(invite, name, role="volunteer", **options)
        engine, events = engine or TransformersEngine(torch.device("cpu")), []
        volunteer = self.enter_context(
            Volunteer(follower, engine, events.append, version_timeout, has_api=has_api)
        )
        return SimpleNamespace(
            follower=follower, engine=engine, volunteer=volunteer, events=events, id=peer_id(follower)
        )

    def client(self, backend, key="key"):
        """The stock client, on an API in front of `backend`."""
        server = self.enter_context(HttpServer(Endpoint("127.0.0.1", 0)))
        server.serve(make_app(backend, key))
        return client_of(server.url)

    def process(self, name, *arguments, is_fresh=False):
        """Unless it `is_fresh`, it is forked with its imports done."""
        where = ["--home", self.folder / name, "--listen", LOOPBACK, "--name", name]
        node = _Process(name, list(map(str, [*arguments, *where])), prefix=[] if is_fresh else forks.prefix())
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
