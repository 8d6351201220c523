"""The record of the run that a trainer's home is in: what tells it from another, and what a restart keeps."""

from dataclasses import dataclass
from typing import Annotated

from pulse_p2p.checkpoints.watcher import Bookmark
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.records.wire import Length
from pulse_p2p.store.home import FORMAT, Home

NAME = "this-run"
_UNREAD = Bookmark()


@dataclass(frozen=True)
class Protections:
    """They hold for every run of the home, until they are switched off. Each is named as its option."""

    approve: bool = False
    require_replay: bool = False
    audit: float = 0.0  # 0 for the default share, since switching the audit off is not remembered
    audit_tolerance: float | None = None
    audit_margin: float | None = None
    audit_device: str | None = None
    audit_dtype: str | None = None  # by its name in a layout


@dataclass(frozen=True)
class ThisRun:
    """A new run begins with the protections, and with nothing else of the last one."""

    format: int = FORMAT
    protections: Protections = Protections()
    number: int = 1
    first_version: int = 1  # those before it are of earlier runs
    first_step: int = 0
    source: bytes = b""  # the path of the folder or the script that its weights come from, if that is known
    is_folder: bool = False
    weights: int = 0  # how many that source gave at the last start; 0 if that is not known
    bookmark: Bookmark = _UNREAD
    dtype: str | None = None  # to cast to, by its name in a layout, or "keep"
    about: str = ""
    undone: int = 0  # when the checkpoint was written that `pulse rollback` has taken the place of


@dataclass(frozen=True)
class _Publishing:
    """What a home of 445bd2f has instead."""

    format: int
    dtype: Annotated[str, Length(16)]


def read_run(home: Home, last: VersionInfo | None) -> ThisRun:
    """A home without the record is in the run of its last version."""
    if run := home.read(NAME, ThisRun):
        return run
    publishing = home.read("publishing", _Publishing)
    return ThisRun(dtype=publishing.dtype if publishing else None, about=last.manifest.about if last else "")
