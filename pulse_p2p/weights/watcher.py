"""Finds the next checkpoint to publish in a folder that a trainer writes to."""

import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pulse_p2p.errors import IncompleteCheckpoint, InputError
from pulse_p2p.records.files import KNOWN_FILES
from pulse_p2p.text import plain
from pulse_p2p.weights.checkpoint import INDEX, PICKLE_WEIGHTS, SINGLE

log = logging.getLogger(__name__)

SETTLE_SECONDS = 1.0  # a checkpoint is read once its files have stayed the same for this long

_STEP = re.compile(
    r"(?!\.|tmp)(?:(?:.*[-_])?(?:checkpoint|ckpt|step|iter|epoch)[-_]?)?([0-9]{1,18})(?:\.safetensors|\.pt|\.pth|\.bin|\.ckpt)?",
    re.IGNORECASE,
)

_Signature = tuple[tuple[str, int, int, int], ...]  # each file's name, size, time written and inode


@dataclass(frozen=True)
class Candidate:
    path: Path
    step: int | None
    signature: _Signature

    @property
    def written(self) -> int:
        """When its weights were last written, in nanoseconds."""
        return max((written for name, _, written, _ in self.signature if name not in KNOWN_FILES), default=0)

    def confirm(self) -> None:
        """Raises if it has been written to since it was found. Having been deleted does no harm."""
        if not set(_signature(self.path)) <= set(self.signature):
            raise IncompleteCheckpoint(f"{self.path} changed while it was read.")


def is_checkpoint(path: Path) -> bool:
    """Whether `path` is itself a checkpoint, sound or not, rather than a folder that receives them."""
    return [found for found, _ in _places(path)] == [path]


class Watcher:
    def __init__(self, path: Path, *, resumed: bool) -> None:
        self._path = path
        self._by_step = not resumed  # a new swarm starts with the highest step
        self._seen: dict[Candidate, float] = {}
        self._done: set[Candidate] = set()
        self._said: dict[Path, str] = {}
        self._unnumbered: set[Path] = set()

    def ready(self, now: float) -> list[Candidate]:
        """The settled checkpoints that have not been dealt with, the one to publish first."""
        found = [Candidate(path, step, _signature(path)) for path, step in _places(self._path)]
        self._mention_unnumbered()
        self._seen = {candidate: self._seen.get(candidate, now) for candidate in found}
        self._done &= self._seen.keys()
        self._said = {c.path: self._said[c.path] for c in found if c.path in self._said}
        settled = [
            c for c, since in self._seen.items() if now - since >= SETTLE_SECONDS and c not in self._done
        ]
        return sorted(settled, key=self._order, reverse=True)

    def published(self, chosen: Candidate) -> None:
        """Skips all that are older."""
        self._done |= {candidate for candidate in self._seen if self._order(candidate) <= self._order(chosen)}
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

    def _mention_unnumbered(self) -> None:
        for child in _children(self._path):
            passed_over = _step(child) is None and not child.name.startswith((".", "tmp"))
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


def _step(path: Path) -> int | None:
    return int(match[1]) if (match := _STEP.fullmatch(path.name)) else None


def _holds_weights(name: str) -> bool:
    return name.endswith(".safetensors") or name == INDEX or PICKLE_WEIGHTS.fullmatch(name) is not None


def _children(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def _places(path: Path) -> Iterator[tuple[Path, int | None]]:
    children = _children(path)
    for child in children:
        if (step := _step(child)) is not None:
            yield child, step
    if path.is_file() or any(_holds_weights(child.name) and _step(child) is None for child in children):
        yield path, _step(path.absolute())


def _signature(path: Path) -> _Signature:
    relevant = [
        c for c in _children(path) if c.name in KNOWN_FILES or (_holds_weights(c.name) and _step(c) is None)
    ]
    entries = []
    for file in relevant if path.is_dir() else [path]:
        with suppress(FileNotFoundError):
            status = file.stat()
            entries.append((file.name, status.st_size, status.st_mtime_ns, status.st_ino))
    return tuple(entries)
