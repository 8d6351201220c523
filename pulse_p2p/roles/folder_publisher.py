"""Publishes the checkpoints that a watcher finds."""

import logging
from pathlib import Path

from pulse_p2p.errors import InputError
from pulse_p2p.roles.trainer_node import TrainerNode
from pulse_p2p.weights.checkpoint import read_files
from pulse_p2p.weights.tensors import CastSource
from pulse_p2p.weights.trained import open_trained
from pulse_p2p.weights.watcher import Candidate, Watcher

log = logging.getLogger(__name__)


class FolderPublisher:
    def __init__(self, publisher: TrainerNode, path: Path, base: str | None = None) -> None:
        self._publisher, self._path, self._base = publisher, path, base
        self._watcher = Watcher(path, resumed=publisher.version > 0)
        self._step: int | None = None
        self._is_first = True

    def poll(self, now: float) -> int | None:
        """Publishes the newest complete checkpoint that is waiting, if any, and returns its version."""
        self._publisher.check()
        # While the swarm is behind, checkpoints wait on disk. They are still watched, so that they settle.
        ready = self._watcher.ready(now)
        for candidate in ready if self._publisher.is_due else ():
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
        with open_trained(candidate.path, self._base) as (checkpoint, own_files):
            source = CastSource(checkpoint, publisher.dtype_code) if publisher.dtype_code else checkpoint
            files = (read_files(self._path) if self._path.is_dir() else {}) | own_files
            pending = publisher.publish_source(source, candidate.step, files, candidate.confirm)
        version = pending.result()
        if self._step is not None and candidate.step is not None and candidate.step < self._step:
            log.info("The step went back from %d to %d; volunteers follow it.", self._step, candidate.step)
        if self._is_first and not publisher.has_files:
            log.warning("There is no config.json, so volunteers can join but not serve. Add --files MODEL.")
        self._step, self._is_first = candidate.step, False
        return version
