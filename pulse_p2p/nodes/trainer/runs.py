"""Decides whether a trainer's start resumes its home's run or begins another, and with which settings.

A run ends with `finish`. Another also begins if the checkpoints are in another folder, the model has another
size, or the steps start over. The last two show only with the first weights, which so settle the run.
"""

import os
import sys
from dataclasses import replace
from pathlib import Path

from pulse_p2p.checkpoints.trainers import step_of
from pulse_p2p.checkpoints.watcher import Bookmark
from pulse_p2p.errors import HomeError, InputError
from pulse_p2p.nodes.trainer.options import INT8, KEEP, PublisherOptions
from pulse_p2p.records.layout import DTYPES
from pulse_p2p.records.run import checked_about
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.store import this_run
from pulse_p2p.store.home import Home
from pulse_p2p.store.this_run import Protections, ThisRun, read_run
from pulse_p2p.text import plain

_NOT_YET = (1 << 63) - 1  # as the first version of a run that has none


class Runs:
    def __init__(self, home: Home, last: VersionInfo | None, asked: PublisherOptions) -> None:
        self._home, self._last, self._asked = home, last, asked
        self._source, self._is_folder = _source_of(asked.source), asked.source is not None
        self._stored = stored = read_run(home, last)
        self._is_over = bool(last and last.manifest.is_finished and last.version >= stored.first_version)
        self._is_first = True
        self._said: tuple[str, ...] = ()
        self.is_settled = False
        kept = stored.protections
        if asked.protections.get("audit") == 0:
            kept = Protections(kept.approve, kept.require_replay)
        self.protections = replace(kept, **asked.protections)
        if stored.source not in (b"", self._source):
            self._need_named_home()
        self.current = self._proposed(is_other=False)
        if self._is_folder:
            self._need_grid_named()

    @property
    def is_resumed(self) -> bool:
        """Whether the last version from before is of the current run."""
        return bool(self._last and self._last.version >= self.current.first_version)

    @property
    def number(self) -> int:
        """Of the last run that has begun. `current` may be one that is only proposed."""
        return self._stored.number

    @property
    def is_on_grid(self) -> bool:
        return self._asked.quantize == INT8

    def start(self) -> None:
        """A start that then publishes nothing leaves the home's run as it was, but for the protections."""
        self._store(replace(self._stored, protections=self.protections) if self._last else self.current)
        if self._is_folder:
            self._say()

    def propose(self, step: int | None, weights: int, written: int) -> None:
        """Makes `current` the run that these weights are of."""
        stored, last_step = self._stored, self._last.manifest.step if self._last else None
        is_early = step is not None and step <= stored.first_step
        is_other = (is_early and (step or 0) < (last_step or 0)) or (
            stored.is_folder == self._is_folder and stored.weights not in (0, weights)
        )
        goes_on = (
            (written == stored.bookmark.published or not is_early)
            if self._is_folder
            else bool(step) and not is_early
        )
        if self._is_first and (is_other or (stored.source and not goes_on)):
            self._need_named_home()
        self.current = run = self._proposed(is_other=is_other)
        self.current = replace(
            run, weights=weights, first_step=run.first_step if self.is_resumed else step or 0
        )
        self._need_grid_named()

    def settle(self, version: int, dtype: str | None) -> None:
        """The proposed weights have been taken, cast to `dtype`, and are to be this version."""
        run = self.current
        first = run.first_version if self.is_resumed else version
        self.current = replace(run, first_version=first, dtype=dtype or run.dtype)
        self._store(self.current)
        self._is_first, self._is_over, self.is_settled = False, False, True
        self._say()

    def published(self, info: VersionInfo) -> None:
        self._last = info

    def took(self, bookmark: Bookmark) -> None:
        self.current = replace(self.current, bookmark=bookmark)
        self._store(self.current)

    def rolled_back(self) -> None:
        undone = self._stored.bookmark.published
        self.current = replace(self.current, undone=undone)
        self._store(replace(self._stored, undone=undone))

    def end(self) -> None:
        self._is_over, self.is_settled = True, False

    def _proposed(self, *, is_other: bool) -> ThisRun:
        run, asked, last = self._stored, self._asked, self._last
        is_elsewhere = self._is_folder and run.is_folder and run.source not in (b"", self._source)
        if is_other or is_elsewhere or self._is_over:
            has_begun = bool(last and last.version >= run.first_version)
            # The last run's checkpoints may still lie in the folder, and must not pass for this one's.
            bookmark = Bookmark() if is_elsewhere else run.bookmark
            run = ThisRun(number=run.number + has_begun, first_version=_NOT_YET, bookmark=bookmark)
        return replace(
            run,
            protections=self.protections,
            source=self._source,
            is_folder=self._is_folder,
            dtype=asked.cast or run.dtype,
            about=run.about if (about := checked_about(asked.about)) is None else about,
        )

    def _store(self, run: ThisRun) -> None:
        if run != self._stored:
            try:
                self._home.write(this_run.NAME, run)
            except OSError as error:
                raise self._home.explained(error) from None
            self._stored = run

    def _need_named_home(self) -> None:
        """Whoever has the invite of the last run would get this one's weights and prompts."""
        if self._last and self._asked.home is None:
            source = f" of {plain(os.fsdecode(self._stored.source), 200)}" if self._stored.source else ""
            raise HomeError(
                f"The usual home folder has the swarm of an earlier run{source}. For a new invite, give"
                " --home (home= in Python) a new folder. To go on with that swarm and its volunteers, give"
                f" --home {self._home.path}"
            )

    def _need_grid_named(self) -> None:
        if self._asked.quantize is None and self.is_resumed and self._last and self._last.layout.is_on_grid:
            raise InputError(
                "This run's weights are rounded to 8 bits. Give --quantize int8 (quantize= in Python) to go"
                " on so, or --quantize none for exact weights, which volunteers must download again."
            )

    def _say(self) -> None:
        """Printed, since a training script shows no log below a warning."""
        run, rules = self.current, self.protections
        cast = [f"cast to {DTYPES[run.dtype][1]}"] if run.dtype and run.dtype != KEEP else []
        precision = " and ".join(cast + ["rounded to int8"] * self.is_on_grid) or "sent lossless"
        who = "approved volunteers only" if rules.approve else "anyone who has the invite"
        audit = (
            f"at least {100 * rules.audit:g}% of rollouts are audited" if rules.audit else "the audit is on"
        )
        audit = "nothing is audited" if self._asked.audit == 0 else audit
        line = (
            f"Run {run.number} {'resumes' if self.is_resumed else 'begins'}.",
            f"Weights are {precision}.",
            *[f"Prompts go to {who}, and {audit}."] * (not self._asked.mirror_only),
        )
        if news := line if line[0] not in self._said else [each for each in line if each not in self._said]:
            print(*news, file=sys.stderr, flush=True)
        self._said = line


def _source_of(folder: str | os.PathLike[str] | None) -> bytes:
    """The checkpoints in one folder are of one run, even if they are published one by one."""
    path = Path(folder or (sys.argv[0] if sys.argv else "")).expanduser().absolute()
    return os.fsencode((path.parent if folder and step_of(path) is not None else path).resolve())
