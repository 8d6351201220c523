"""Finds the next checkpoint to publish in a folder that a trainer writes to."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pulse_p2p.checkpoints.checkpoint import INDEX, SINGLE
from pulse_p2p.checkpoints.trainers import STABLE, children, holds_weights, places, step_of
from pulse_p2p.errors import IncompleteCheckpoint, InputError
from pulse_p2p.records.files import KNOWN_FILES
from pulse_p2p.text import plain

log = logging.getLogger(__name__)

SETTLE_SECONDS = 1.0  # a checkpoint is read once its files have stayed the same for this long

_Signature = tuple[tuple[str, int, int, int], ...]  # each file's name, size, time written and inode


@dataclass(frozen=True)
class Candidate:
    path: Path
    step: int | None
    signature: _Signature

    @property
    def weights(self) -> _Signature:
        return tuple(entry for entry in self.signature if entry[0] not in KNOWN_FILES and entry[0] != STABLE)

    @property
    def written(self) -> int:
        """When its weights were last written, in nanoseconds."""
        return max((written for _, _, written, _ in self.weights), default=0)

    def confirm(self) -> None:
        """Raises if it has been written to since it was found. Having been deleted does no harm."""
        if not set(_signature(self.path)) <= set(self.signature):
            raise IncompleteCheckpoint(f"{self.path} changed while it was read.")


def is_checkpoint(path: Path) -> bool:
    """Whether `path` is itself a checkpoint, sound or not, rather than a folder that receives them."""
    return [found for found, _ in places(path)] == [path]


class Watcher:
    def __init__(self, path: Path, *, resumed: bool) -> None:
        self._path = path
        self._by_step = not resumed  # a new swarm starts with the highest step
        self._seen: dict[Candidate, float] = {}
        self._done: set[Candidate] = set()
        self._passed: dict[Path, _Signature] = {}  # the weights of those that are older than the last one
        self._said: dict[Path, str] = {}
        self._unnumbered: set[Path] = set()

    def ready(self, now: float) -> list[Candidate]:
        """The settled checkpoints that have not been dealt with, the one to publish first."""
        found = [Candidate(path, step, _signature(path)) for path, step in places(self._path)]
        self._mention_unnumbered()
        self._seen = {candidate: self._seen.get(candidate, now) for candidate in found}
        self._done &= self._seen.keys()
        self._said = {c.path: self._said[c.path] for c in found if c.path in self._said}
        self._passed = {c.path: self._passed[c.path] for c in found if c.path in self._passed}
        settled = [
            c
            for c, since in self._seen.items()
            if now - since >= SETTLE_SECONDS and c not in self._done and not self._is_passed(c)
        ]
        return sorted(settled, key=self._order, reverse=True)

    def published(self, chosen: Candidate) -> None:
        """Skips all that are older."""
        self._done |= {candidate for candidate in self._seen if self._order(candidate) <= self._order(chosen)}
        older = (c for c in self._seen if self._order(c) < self._order(chosen) and c.weights)
        self._passed = {candidate.path: candidate.weights for candidate in older}
        self._said.pop(chosen.path, None)
        self._by_step = False

    def failed(self, candidate: Candidate, error: InputError) -> None:
        """It is tried again when its files change."""
        self._done.add(candidate)
        if self._said.get(candidate.path) != str(error):
            self._said[candidate.path] = str(error)
            log.warning(
                "%s: %s", "Waiting" if isinstance(error, IncompleteCheckpoint) else "Skipping", plain(error)
            )

    def _is_passed(self, candidate: Candidate) -> bool:
        """A late tokenizer in an old checkpoint, or its being deleted, is no reason to go back to it."""
        return candidate.path in self._passed and set(candidate.weights) <= set(self._passed[candidate.path])

    def _mention_unnumbered(self) -> None:
        for child in children(self._path):
            passed_over = step_of(child) is None and not child.name.startswith((".", "tmp"))
            if (
                passed_over
                and child not in self._unnumbered
                and ((child / SINGLE).exists() or (child / INDEX).exists())
            ):
                self._unnumbered.add(child)
                log.warning("Skipping %s: its name has no step, as checkpoint-100 has.", plain(child))

    def _order(self, candidate: Candidate) -> tuple[int, int]:
        step = -1 if candidate.step is None else candidate.step
        return (step, candidate.written) if self._by_step else (candidate.written, step)


def _signature(path: Path) -> _Signature:
    relevant = [c for c in children(path) if c.name in KNOWN_FILES or holds_weights(c)]
    relevant += [marker for marker in (path / STABLE, path.parent / STABLE) if relevant and marker.exists()]
    entries = []
    for file in relevant if path.is_dir() else [path]:
        with suppress(FileNotFoundError):
            status = file.stat()
            entries.append((file.name, status.st_size, status.st_mtime_ns, status.st_ino))
    return tuple(entries)
