"""Writes that either happen whole or leave things as they were."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

TEMPORARY = ".pulse-tmp-"


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is on disk."""
    temporary = path.with_name(TEMPORARY + secrets.token_hex(6))
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
        _sync(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


def write(path: Path, data: bytes, mode: int = 0o666) -> None:
    with replacing(path, mode) as file:
        file.write(data)


def duplicate(source: Path, path: Path) -> None:
    """Gives a file that is never written again a second name, or copies it where that cannot be done."""
    path.unlink(missing_ok=True)
    try:
        os.link(source, path)
    except OSError:
        with source.open("rb") as original, replacing(path) as file:
            shutil.copyfileobj(original, file)


def scratch_for(folder: Path) -> Path:
    """Makes a folder on the file system where `folder` is, or will be."""
    folder = folder.resolve()
    scratch = next(path for path in (folder, *folder.parents) if path.exists()) / (
        TEMPORARY + secrets.token_hex(6)
    )
    scratch.mkdir()
    return scratch


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """A scratch folder whose files end up in `folder`, which is absent or empty, if all goes well."""
    folder, scratch = folder.resolve(), scratch_for(folder)
    try:
        yield scratch
        if scratch.parent == folder:  # it may be a mount point or someone's working directory, so it stays
            for file in sorted(scratch.iterdir(), key=lambda file: file.suffix == ".safetensors"):
                file.rename(folder / file.name)
        else:
            folder.parent.mkdir(parents=True, exist_ok=True)
            scratch.rename(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
