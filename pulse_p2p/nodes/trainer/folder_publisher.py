"""Publishes the checkpoints that a watcher finds."""

import logging
import time
from collections import deque
from concurrent.futures import Future
from pathlib import Path

from pulse_p2p.checkpoints.checkpoint import read_files
from pulse_p2p.checkpoints.source import Source
from pulse_p2p.checkpoints.tensors import recast
from pulse_p2p.checkpoints.trained import open_trained
from pulse_p2p.checkpoints.trainers import awaited_marker, is_of_prime_rl
from pulse_p2p.checkpoints.watcher import Candidate, Watcher
from pulse_p2p.errors import IncompleteCheckpoint, InputError, PulseError
from pulse_p2p.nodes.trainer.versions import VersionMaker
from pulse_p2p.records.files import VOCABULARIES, layered

log = logging.getLogger(__name__)

_TOKENIZER_SECONDS = 20  # after the weights; trainers write it next
_STALLED_SECONDS = 10  # without a change, before the end of a run stops waiting for a checkpoint


class FolderPublisher:
    def __init__(
        self, versions: VersionMaker, path: Path, base: str | None = None, *, takes_text: bool = False
    ) -> None:
        """With `takes_text`, a run's first checkpoint is given some time to get its tokenizer."""
        self._takes_text = takes_text
        self._awaited_since: float | None = None
        self._versions, self._path, self._base = versions, path, base
        self._watcher = Watcher(path, versions.runs.current.bookmark)
        self._unpublished: tuple[list[Candidate] | None, float] = None, 0.0  # while it drains, and since when
        self._step: int | None = None
        self._is_first = True
        self._refused: Candidate | None = None  # the newest, while its error stands
        self._signed: object = None
        self._asked = deque[tuple[str, Future[int]]]()
        self._found: Candidate | None = None  # the last one published, unless it has been asked for
        self._has_met_prime_rl = False

    @property
    def is_of_prime_rl(self) -> bool:
        return self._has_met_prime_rl or is_of_prime_rl(self._path)

    def ask(self, path: str) -> Future[int]:
        """From any thread. The next poll publishes that checkpoint, whether or not the swarm is behind."""
        self._asked.append((path, version := Future[int]()))
        return version

    def poll(self, now: float, *, is_hurried: bool = False) -> int | None:
        """Publishes the newest complete checkpoint that is waiting, if any, and returns its version."""
        self._versions.check()
        while self._asked:
            self._answer(*self._asked.popleft(), now)
        # While the swarm is behind, checkpoints wait on disk. They are still watched, so that they settle.
        ready = self._watcher.ready(now)
        if self._refused and not self._watcher.unpublished():  # it has been removed, or passed
            self._refused = None
            self._versions.forgive()
        for candidate in ready if is_hurried or self._versions.is_due else ():
            try:
                if (version := self._publish(candidate, now, is_hurried)) is None:
                    return None
            except InputError as error:
                self._pass_over(candidate, error)
            else:
                self._note(candidate, is_asked=False)
                return version
        return None

    def drain(self, now: float) -> bool:
        """Whether the last checkpoint has been published. Raises once it has long been unfit."""
        self._watcher.look_again()
        self.poll(now, is_hurried=True)
        if not (left := self._watcher.unpublished()):
            return True
        if left != self._unpublished[0]:
            self._unpublished = left, now
        elif now - self._unpublished[1] >= _STALLED_SECONDS:
            self._unpublished = None, now
            raise IncompleteCheckpoint(
                f"The run goes on, since {left[0].path} has not been published. Complete it or remove it,"
                f" and finish again. {self._watcher.complaint(left[0])}".strip()
            )
        return False

    def _answer(self, path: str, version: Future[int], now: float) -> None:
        if not version.set_running_or_notify_cancel():
            return
        try:
            candidate, found = self._watcher.named(path), self._found
            # The trainer may be a step ahead of whoever asks, which is no reason to go back.
            if not (found and found.path.exists() and _is_before(candidate, found)):
                self._publish(candidate, now, is_hurried=True)
                self._note(candidate, is_asked=True)
        except PulseError as error:
            version.set_exception(error)
            if not isinstance(error, InputError):
                raise
        else:
            assert self._versions.last
            version.set_result(self._versions.last.version)

    def _note(self, published: Candidate, *, is_asked: bool) -> None:
        self._watcher.published(published)
        self._versions.runs.took(self._watcher.bookmark)
        self._found = None if is_asked else published
        self._has_met_prime_rl |= is_asked or "broadcasts" in published.path.relative_to(self._path).parts

    def _pass_over(self, candidate: Candidate, error: InputError) -> None:
        """Unless it is still being written, or has gone, training must not go on with the weights before."""
        named = error if str(candidate.path) in str(error) else type(error)(f"{candidate.path}: {error}")
        self._watcher.failed(candidate, named)
        is_final = not isinstance(error, IncompleteCheckpoint) and candidate.path.exists()
        if is_final and self._watcher.is_later(candidate) and not self._is_outdated(candidate):
            self._versions.refuse(candidate.step, named, is_heard=True)
            self._refused = candidate

    def _is_outdated(self, candidate: Candidate) -> bool:
        """By one that was refused. Volunteers may download it meanwhile, but no rollout comes from it."""
        return self._refused is not None and not self._watcher.passes(candidate, self._refused)

    def _publish(self, candidate: Candidate, now: float, is_hurried: bool) -> int | None:
        versions = self._versions
        if marker := awaited_marker(candidate.path):
            raise IncompleteCheckpoint(f"{marker} has not been written.")
        with open_trained(candidate.path, self._base) as (checkpoint, own_files):
            files = layered(read_files(self._path) if self._path.is_dir() else {}, own_files)
            count = sum(spec.count for spec in checkpoint.layout.specs.values())
            versions.prepare(candidate.step, count, candidate.written)
            if 0 < candidate.written == versions.runs.current.undone and (same := versions.repeat()):
                log.info(
                    "%s was undone by `pulse rollback`, so the weights stay as they are.", candidate.path
                )
                return same.result()
            if not is_hurried and self._awaits_tokenizer(candidate, checkpoint, files, now):
                return None
            signing = (
                candidate.path,
                candidate.weights,
                versions.vetter.files(checkpoint.layout.specs, files),
            )
            if signing == self._signed:  # a late tokenizer that is the same as the last one
                return versions.last.version if versions.last else 0
            cast = versions.cast(checkpoint.layout.specs, files)
            source = recast(checkpoint, cast.of)
            is_outdated = self._is_outdated(candidate)
            pending = versions.publish(
                source, candidate.step, files, candidate.confirm, is_outdated=is_outdated, at_once=is_hurried
            )
        version = pending.result()
        self._refused = self._refused if is_outdated else None
        if self._step is not None and candidate.step is not None and candidate.step < self._step:
            log.info("The step went back from %d to %d; volunteers follow it.", self._step, candidate.step)
        if self._is_first and not (versions.last and versions.last.files):
            log.warning("There is no config.json, so volunteers can join but not serve. Add --files MODEL.")
        self._step, self._is_first, self._signed = candidate.step, False, signing
        return version

    def _awaits_tokenizer(
        self, candidate: Candidate, checkpoint: Source, own: dict[str, bytes], now: float
    ) -> bool:
        """Later checkpoints can use the tokenizer of the one before meanwhile."""
        is_fresh = 0 <= time.time() - candidate.written / 1e9 < _TOKENIZER_SECONDS
        if not (self._takes_text and self._is_first and is_fresh):
            return False
        if not VOCABULARIES.isdisjoint(self._versions.vetter.files(checkpoint.layout.specs, own)):
            return False
        if self._awaited_since is None:
            self._awaited_since = now
            log.info("Waiting up to %d s for a tokenizer in %s.", _TOKENIZER_SECONDS, candidate.path)
        return now - self._awaited_since < _TOKENIZER_SECONDS


def _is_before(one: Candidate, other: Candidate) -> bool:
    """One that was written after a higher step is of a run that has gone back."""
    return (one.step or 0) < (other.step or 0) and one.written <= other.written
