"""Publishes the checkpoints that a watcher finds."""

from pathlib import Path

from pulse_p2p.errors import InputError
from pulse_p2p.roles.publisher import Publisher
from pulse_p2p.weights.checkpoint import Checkpoint, read_files
from pulse_p2p.weights.tensors import CastSource
from pulse_p2p.weights.watcher import Candidate, Watcher


class FolderPublisher:
    def __init__(self, publisher: Publisher, path: Path) -> None:
        self._publisher, self._path = publisher, path
        self._watcher = Watcher(path, resumed=publisher.version > 0)

    def poll(self, now: float) -> int | None:
        """Publishes the newest complete checkpoint that is waiting, if any, and returns its version."""
        self._publisher.check()
        for candidate in self._watcher.ready(now):
            try:
                version = self._publish(candidate)
            except InputError as error:
                self._watcher.failed(candidate, error)
            else:
                self._watcher.published(candidate)
                return version
        return None

    def _publish(self, candidate: Candidate) -> int:
        publisher = self._publisher
        with Checkpoint(candidate.path) as checkpoint:
            source = CastSource(checkpoint, publisher.dtype_code) if publisher.dtype_code else checkpoint
            files = (read_files(self._path) if self._path.is_dir() else {}) | checkpoint.files
            pending = publisher.publish_source(source, candidate.step, files, candidate.confirm)
        return pending.result()
