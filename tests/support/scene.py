"""A `SwarmView` that is fed made-up records, on a clock that the test moves."""

from pulse_p2p.monitoring.swarm_view import SwarmView
from pulse_p2p.records import journal
from pulse_p2p.records.address import Contact, peer_id_of
from pulse_p2p.records.blobs import hash_of
from pulse_p2p.records.peers import PeerRecord, Report
from tests.support.memory import Swarm
from tests.support.weights import Run

HOSTILE = [
    "<img src=x onerror=alert(1)>",
    "[red]x[/bold]:smile:",
    "a\x1b[2J\x1b]0;b\x07",
    'q"\\\n} 1',
    "名" * 20,
]


class Scene:
    def __init__(self, versions=5):
        swarm, run = Swarm(), Run(tensors=1, size=100)
        for _ in range(versions):
            swarm.publish(run.step())
        self.view, self.now = SwarmView(), 1_000_000.0
        self.view.announced(swarm.trainer.core.head)
        self.journal(*[7_000_000] * versions)
        self.hear("trainer", versions, role="trainer")

    def journal(self, *patches, times_sent=1):
        entries = [
            journal.Entry(n, 10 * n, int(self.now), 5_000_000, 500_000_000, patch, 10**9, times_sent * patch)
            for n, patch in enumerate(patches, 1)
        ]
        self.view.read(journal.Journal(1, 0.0, tuple(entries)))

    def hear(self, name, version, state="synced", role="follower", key=None, stamp=None, reach="", **report):
        contact = Contact(peer_id_of(hash_of((key or name).encode())), ())
        record = PeerRecord(contact, name, role, version, state, Report(**report), reach=reach)
        self.view.heard(record, stamp or self.now, self.now)

    @property
    def state(self):
        return self.view.state(self.now)

    def peer(self, name):
        return next(peer for peer in self.state["peers"] if peer["name"] == name)
