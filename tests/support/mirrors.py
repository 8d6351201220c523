"""What the tests of mirrors and of earlier versions share."""

import os
import threading
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from safetensors.torch import load_file

from pulse_p2p.nodes.trainer.publisher import parts_of
from tests.support.nodes import LONG, eventually
from tests.support.weights import assert_same


class Published(dict):
    """The weights of each version that goes through it."""

    def __init__(self, publisher, run):
        self.publisher, self.run = publisher, run

    def add(self, count=1, *, mirrored=True):
        for _ in range(count):
            weights = self.run.step()
            self[version := self.publisher.publish(weights, step=10 * len(self)).result(LONG)] = weights
        if mirrored and (mirror := parts_of(self.publisher).node.mirror):
            eventually(lambda: mirror.last >= version or self.publisher.node.error)
            assert not self.publisher.node.error
        return version

    def reaches(self, nodes, follower):
        assert follower.wait(max(self), LONG) == max(self)
        assert_same(nodes.weights(follower), self[max(self)])


def exported(source, version, folder):
    with source.rebuild(version) as rebuilt:
        rebuilt.export(folder := folder / f"{type(source).__name__}-{version}")
    return load_file(folder / "model.safetensors")


def disk(folder):
    """Files may come and go meanwhile."""
    sizes = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                status = os.stat(os.path.join(parent, name))
                sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


@contextmanager
def web_server(folder):
    """The plainest there is: no ranges, no tags and no listing. Yields its port and the paths asked for."""
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server.server_port, asked
        finally:
            server.shutdown()
