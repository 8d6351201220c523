"""What of a home folder is ours: keeps it private and out of git, and removes it and nothing else."""

import shutil
import stat
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from pulse_p2p.checkpoints import atomic

IGNORE, MONITORS = ".gitignore", "monitor-" + 16 * "?"
_TEMPORARY = f"{atomic.TEMPORARY}*"
# A start that was cut short, or a monitor, leaves no more than these.
_EARLY = ("lock", "owner.key", "trainer.key", "identity.key", "network", MONITORS, _TEMPORARY)
_ARCHIVE = "[0-9]*.safetensors", "origin.safetensors", "*.version", "*.blob", "*.block", _TEMPORARY
_FOLDERS = {  # with what a node puts into each
    "weights": _ARCHIVE,
    "joining": _ARCHIVE,
    "past": (*_ARCHIVE, "*.back", "1.record"),
    "engine": ("key", "keys.yaml", "log", "job", "model", "reports", "pulse_worker", _TEMPORARY),
    "p2pd-*": ("*",),
}
_OWN = (
    *_EARLY,
    *(
        "swarm",
        "trust",
        "this-run",
        "publishing",
        "signed",
        "signed-[0-9]*",
        "volunteers.sqlite*",
        "uploaded",
    ),
    *("pause", "finish", "declined", "watching.lock", "serving.lock", "working.lock"),
    *("last-start", "rollback.wish", "rollback.answer", "training.lock", "asking.lock"),
    *_FOLDERS,
)
_HARMLESS = (IGNORE, "lost+found", ".DS_Store")
_HEADING = "# pulse-p2p keeps keys and weights here."


def strangers(folder: Path) -> list[str]:
    """What stands in the way of making a home of it."""
    return sorted(path.name for path in folder.iterdir() if not _is_among(path, (*_EARLY, *_HARMLESS)))


def make_private(folder: Path) -> None:
    if stat.S_IMODE((status := folder.stat()).st_mode) & 0o077:
        folder.chmod(status.st_mode & ~0o077)


def hide_from_git(folder: Path) -> None:
    """By name, since a home that an earlier release made may be a project's own folder."""
    path = folder / IGNORE
    lines = path.read_bytes().splitlines() if path.exists() else []
    wanted = _ignored() if not lines or lines[0] == _HEADING.encode() else _ignored()[:-1]
    if lacking := [line for line in wanted if line not in lines]:
        atomic.write(path, b"\n".join([*lines, *lacking, b""]))


def remove(folder: Path) -> list[str]:
    """Returns the names of what is left, which is not ours."""
    # The swarm's file goes last, so that a folder that is half removed is still known as a home.
    for path in sorted(folder.iterdir(), key=lambda path: path.name == "swarm"):
        if path.is_dir() and not path.is_symlink():
            for name, inside in _FOLDERS.items():
                if fnmatch(path.name, name):
                    _empty(path, inside)
        elif _is_among(path, _OWN):
            path.unlink()
    with suppress(FileNotFoundError):
        if set((folder / IGNORE).read_bytes().splitlines()) <= set(_ignored()):
            (folder / IGNORE).unlink()
    with suppress(OSError):  # it is not empty, or is a link or a mount point
        folder.rmdir()
        return []
    return sorted(path.name for path in folder.iterdir())


def _empty(folder: Path, patterns: tuple[str, ...]) -> None:
    for path in [path for path in folder.iterdir() if _is_among(path, patterns)]:
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    with suppress(OSError):  # it holds something else
        folder.rmdir()


def _ignored() -> list[bytes]:
    return [line.encode() for line in (_HEADING, *(f"/{name}" for name in (*_OWN, IGNORE)))]


def _is_among(path: Path, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(path.name, pattern) for pattern in patterns)
