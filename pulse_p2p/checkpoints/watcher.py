"""Finds the next checkpoint to publish in a folder that a trainer writes to."""

import logging
import math
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pulse_p2p.checkpoints.checkpoint import INDEX, SINGLE
from pulse_p2p.checkpoints.gaps import has_gap
from pulse_p2p.checkpoints.trainers import (
    STABLE,
    children,
    holds_weights,
    other_runs,
    places,
    step_of,
    weights_folder,
)
from pulse_p2p.errors import IncompleteCheckpoint, InputError, MissingCheckpoint
from pulse_p2p.records.files import KNOWN_FILES
from pulse_p2p.text import plain

log = logging.getLogger(__name__)

SETTLE_SECONDS = 1.0  # a checkpoint is read once its files have stayed the same for this long
_SURVEY_SECONDS = 10.0
_STAGING = "tmp-"  # before a checkpoint's name, while some trainers write it
# Of many checkpoints, only the latest few are looked at each time. Each of the rest adds this to their turn.
_MANY, _LATEST, _RESTING_SECONDS = 50, 4, 0.06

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


@dataclass(frozen=True)
class Bookmark:
    """How far a folder has been followed, by the times at which checkpoints were written."""

    published: int = 0  # of the last one that was
    latest: int = 0  # of that, and of those that were passed over for it


def is_checkpoint(path: Path) -> bool:
    """Whether `path` is itself a checkpoint, sound or not, rather than a folder that receives them."""
    return [found for found, _ in places(path)] == [path]


def written_since(path: Path, bookmark: Bookmark) -> Path | None:
    """A checkpoint that follows the last one published, whole or not."""
    found = [Candidate(each, step, _signature(each)) for each, step in places(path)]
    step = max((each.step or 0 for each in found if each.written == bookmark.published), default=None)
    later = (each for each in found if step is None or (each.step or 0) > step)
    new = (each.path for each in later if each.written > bookmark.latest or (step and not each.weights))
    return next(new, None)


class Watcher:
    def __init__(self, path: Path, bookmark: Bookmark) -> None:
        self._path, self.bookmark = path, bookmark
        self._last: Candidate | None = None
        self._seen: dict[Candidate, float] = {}
        self._done: set[Candidate] = set()
        self._passed: dict[Path, _Signature] = {}  # the weights of those that are older than the last one
        self._said: dict[Path, str] = {}
        self._mentioned: set[Path] = set()
        self._surveyed_at = self._rests_until = -math.inf
        self._watched: set[Path] = set()
        self._glanced: object = None

    def ready(self, now: float) -> list[Candidate]:
        """The settled checkpoints that have not been dealt with, the one to publish first."""
        if (glanced := self._glance()) == self._glanced and now < self._rests_until:
            return []
        found = [Candidate(path, step, _signature(path)) for path, step in places(self._path)]
        self._mention_passed_over(now)
        self._seen = {candidate: self._seen.get(candidate, now) for candidate in found}
        self._done &= self._seen.keys()
        self._said = {c.path: self._said[c.path] for c in found if c.path in self._said}
        self._passed = {c.path: self._passed[c.path] for c in found if c.path in self._passed}
        settled = [
            c
            for c, since in self._seen.items()
            if now - since >= SETTLE_SECONDS and c not in self._done and not self._is_passed(c)
            if not self._is_unwritten(c)
        ]
        is_idle = len(found) > _MANY and all(c in self._done or self._is_passed(c) for c in found)
        self._rests_until = now + _RESTING_SECONDS * len(found) if is_idle else -math.inf
        self._glanced, self._watched = glanced, self._likeliest(found) if is_idle else set()
        return sorted(settled, key=self._order, reverse=True)

    def named(self, given: str) -> Candidate:
        """The checkpoint at a path from a request. No part of it may lead out of the folder."""
        root, real = Path(os.path.realpath(self._path)), Path(os.path.realpath(given))
        if not real.is_relative_to(root):
            raise InputError(f"{plain(given, 200)} is not in {self._path}, the folder that is published.")
        inside = real.relative_to(root)
        if not os.path.exists(path := self._path / inside):
            raise MissingCheckpoint(f"{plain(given, 200)} does not exist.")
        path = weights_folder(path)
        if not all(Path(os.path.realpath(each)).is_relative_to(root) for each in (path, *children(path))):
            raise InputError(f"{plain(given, 200)} has a link that leads out of {self._path}. Copy that in.")
        steps = (step for each in (real, *inside.parents) if (step := step_of(each)) is not None)
        candidate = Candidate(path, next(steps, None), _signature(path))
        if self._is_unwritten(candidate):
            raise IncompleteCheckpoint(self.complaint(candidate))
        self._seen.setdefault(candidate, -math.inf)
        return candidate

    def look_again(self) -> None:
        self._rests_until = -math.inf

    def unpublished(self) -> list[Candidate]:
        """Those that are later than the last one published, whole or not, as `ready` last saw them."""
        staged = [
            Candidate(child, step, _signature(child))
            for child in children(self._path)
            if child.name.startswith(_STAGING)
            if (step := step_of(Path(child.name.removeprefix(_STAGING)))) is not None
        ]
        return sorted(filter(self.is_later, [*self._seen, *staged]), key=self._order, reverse=True)

    def complaint(self, candidate: Candidate) -> str:
        return self._said.get(candidate.path, "").partition(": ")[2]

    def published(self, chosen: Candidate) -> None:
        """Skips all that are older."""
        self._done |= {candidate for candidate in self._seen if self._order(candidate) <= self._order(chosen)}
        older = (c for c in self._seen if self._order(c) < self._order(chosen) and c.weights)
        self._passed |= {candidate.path: candidate.weights for candidate in older}
        self._passed.pop(chosen.path, None)
        self._said.pop(chosen.path, None)
        latest = max(each.written for each in self._seen if self._order(each) <= self._order(chosen))
        # One that is still ahead, because it was refused, must be new to the next start too.
        ahead = [each.written - 1 for each in self._seen if each.weights and not self.passes(chosen, each)]
        self._last, self.bookmark = chosen, Bookmark(chosen.written, max(min([latest, *ahead]), 0))

    def passes(self, candidate: Candidate, other: Candidate) -> bool:
        """Whether publishing it leaves no need for the other."""
        return self._order(candidate) >= self._order(other)

    def failed(self, candidate: Candidate, error: InputError) -> None:
        """It is tried again when its files change."""
        self._done.add(candidate)
        self._say(
            candidate, f"{'Waiting' if isinstance(error, IncompleteCheckpoint) else 'Skipping'}: {error}"
        )

    def _likeliest(self, found: list[Candidate]) -> set[Path]:
        """The folders that are likeliest to change next: the latest checkpoints, and all above them."""
        by_step, by_time = (sorted(found, key=key) for key in (lambda c: c.step or 0, lambda c: c.written))
        latest = [each.path for each in (*by_step[-_LATEST:], *by_time[-_LATEST:], *by_time[:_LATEST])]
        return {each for path in latest for each in (path, *path.parents) if each.is_relative_to(self._path)}

    def _glance(self) -> object:
        def described(path: Path) -> object:
            with suppress(OSError):
                is_step = any(
                    step_of(each) is not None
                    for each in (path, *path.parents[:3])
                    if each != self._path and each.is_relative_to(self._path)
                )
                return path.stat().st_mtime_ns, is_step and (weights_folder(path), _signature(path))
            return None

        return {path: described(path) for path in self._watched}

    def _say(self, candidate: Candidate, text: str) -> None:
        if self._said.get(candidate.path) != text:
            self._said[candidate.path] = text
            log.warning("%s", plain(text))

    def _is_unwritten(self, candidate: Candidate) -> bool:
        folder = candidate.path if candidate.path.is_dir() else candidate.path.parent
        if file := next((folder / name for name, *_ in candidate.weights if has_gap(folder / name)), None):
            self._say(
                candidate,
                f"Waiting: {file} has parts that were never written, as during a copy. If that has stopped,"
                " copy it again. If those zeros are meant, publish the weights from Python.",
            )
        return file is not None

    def is_later(self, candidate: Candidate) -> bool:
        """Than the last one that was published. An empty folder has only its step to go by."""
        if (last := self._last) is None:
            return True
        if candidate.step == last.step:
            return (
                candidate.path == last.path and candidate.weights != last.weights and bool(candidate.weights)
            )
        is_higher = (candidate.step or 0) > (last.step or 0)
        return (is_higher or candidate.written > last.written) and not self._is_passed(candidate)

    def _is_passed(self, candidate: Candidate) -> bool:
        """An old checkpoint that gets a late tokenizer, is deleted or is copied in does not count again."""
        if (
            (last := self._last)
            and (candidate.step or 0) < (last.step or 0)
            and candidate.written < last.written
        ):
            return True
        return candidate.path in self._passed and set(candidate.weights) <= set(self._passed[candidate.path])

    def _mention_passed_over(self, now: float) -> None:
        if now - self._surveyed_at < _SURVEY_SECONDS:
            return
        self._surveyed_at = now
        reasons = dict.fromkeys(
            other_runs(self._path), "it has checkpoints of its own. To follow them, name it"
        )
        for child in children(self._path):
            is_model = (child / SINGLE).exists() or (child / INDEX).exists()
            if is_model and step_of(child) is None and not child.name.startswith((".", "tmp")):
                reasons[child] = "its name has no step at its end, as checkpoint-100 has"
        for child in reasons.keys() - self._mentioned:
            log.warning("Skipping %s: %s.", plain(child), reasons[child])
        self._mentioned = set(reasons)

    def _order(self, candidate: Candidate) -> tuple[int, ...]:
        """A copy writes checkpoints in any order, so a start takes the highest step of those that are new."""
        step, written = -1 if candidate.step is None else candidate.step, candidate.written
        if self._last:
            return written, step
        is_new = written > self.bookmark.latest
        return is_new, not is_new and written == self.bookmark.published, step, written


def _signature(path: Path) -> _Signature:
    relevant = [c for c in children(path) if c.name in KNOWN_FILES or holds_weights(c)]
    relevant += [marker for marker in (path / STABLE, path.parent / STABLE) if relevant and marker.exists()]
    entries = []
    for file in relevant if path.is_dir() else [path]:
        with suppress(FileNotFoundError):
            status = file.stat()
            entries.append((file.name, status.st_size, status.st_mtime_ns, status.st_ino))
    return tuple(entries)
