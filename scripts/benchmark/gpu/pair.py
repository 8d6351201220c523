"""A trainer and a volunteer, with the production cores and writers, on the in-memory network."""

from random import Random
from typing import Any

from pulse_p2p.checkpoints.cast import Cast
from pulse_p2p.checkpoints.live import LiveModel
from pulse_p2p.checkpoints.model_files import describe
from pulse_p2p.checkpoints.source import Source
from pulse_p2p.checkpoints.vetting import Vetter
from pulse_p2p.records.keys import SigningKey
from pulse_p2p.records.manifest import Credentials
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.swarm.commands import Holdings
from pulse_p2p.swarm.core import Core
from pulse_p2p.swarm.sim.network import Host, Network
from pulse_p2p.swarm.tuning import Tuning
from pulse_p2p.versions.author import Author
from pulse_p2p.versions.replica_writer import ReplicaWriter
from pulse_p2p.versions.supplier import read_block
from pulse_p2p.weights.capture import Capture
from pulse_p2p.weights.history import History

_SIMULATED_SECONDS = 3600


class Pair:
    def __init__(self, model: Any, *, is_on_grid: bool) -> None:
        self._model, self._naming = model, LiveModel(model).name(Vetter(), None)
        self._files = describe(model, ()).files
        key = SigningKey(b"t" * 32)
        credentials = Credentials.found(SigningKey(b"o" * 32), key, "job", b"nonce")
        self.author = Author(credentials, key, None, gpu_copy=True)
        self.author.is_on_grid = is_on_grid
        self.history, self.writer = History(self.author.replica, None), ReplicaWriter(None, lambda *_: None)
        self._trainer, follower = (
            Core(credentials.swarm, Tuning(), Random(0), is_trainer=n) for n in (True, False)
        )
        # As with `--from`, since a first download has nothing to do with the GPU.
        self.writer.start_from, follower.planner.start.unread = self._source(), True
        self._network = Network(through_bytes=True)
        self._network.add(Host("trainer", self._trainer, self._supply))
        self._network.add(Host("volunteer", follower, self.writer.run))
        self._network.connect("trainer", "volunteer")

    def capture(self) -> Capture:
        return self.author.capture(self._source())

    def sign(self, capture: Capture) -> None:
        capture.mend()
        written = self.author.write(capture, None, self._files)
        self.history.add(written.info)
        self._trainer.hold(written.info, written.chunks, Holdings(0, True), self._network.now)

    def deliver(self) -> None:
        def has_arrived() -> bool:
            return bool(self.newest and self.author.last and self.newest.version == self.author.last.version)

        self._network.run(_SIMULATED_SECONDS, has_arrived)
        if not has_arrived():
            raise TimeoutError("The version did not reach the volunteer.")

    @property
    def newest(self) -> VersionInfo | None:
        return self.writer.synced

    def _source(self) -> Source:
        return LiveModel(self._model).cast(self._naming, Cast())

    def _supply(self, command: Any) -> Any:
        return read_block(self.author.replica, self.author.last, command, None)
