"""Writes safetensors files and model folders a block at a time; the library's writer needs whole tensors."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from pulse_p2p.checkpoints import atomic
from pulse_p2p.checkpoints.checkpoint import ADAPTER, SINGLE
from pulse_p2p.checkpoints.names import PEFT_PREFIX, adapted_module
from pulse_p2p.checkpoints.source import Source
from pulse_p2p.codec import pool
from pulse_p2p.errors import InputError
from pulse_p2p.records.files import ADAPTER_CONFIG
from pulse_p2p.records.layout import Block, Layout, TensorSpec


def safetensors_places(specs: Mapping[str, TensorSpec]) -> tuple[bytes, dict[str, list[int]]]:
    """The file's header, and where each stored tensor starts in the file."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offsets: dict[str, list[int]] = defaultdict(list)
    offset = 0
    # Widest first, so that every tensor is aligned.
    for name, spec in sorted(specs.items(), key=lambda item: (-item[1].width, item[0])):
        header[name] = {
            "dtype": spec.file_dtype,
            "shape": spec.shape,
            "data_offsets": [offset, offset + spec.nbytes],
        }
        offsets[spec.name].append(offset)
        offset += spec.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    places = {name: [8 + len(text) + each for each in own] for name, own in offsets.items()}
    return len(text).to_bytes(8, "little") + text, places


def write_at(descriptor: int, array: np.ndarray, position: int) -> None:
    rest = array.data.cast("B")
    while rest:
        written = os.pwrite(descriptor, rest, position)
        rest, position = rest[written:], position + written


class SafetensorsWriter:
    """Takes blocks in any order, from any thread."""

    def __init__(self, files: Mapping[BinaryIO, Mapping[str, TensorSpec]]) -> None:
        """Each file comes with the names that it lists, and the tensor that is written for each."""
        self._places: dict[str, list[tuple[int, int]]] = defaultdict(list)  # descriptors and offsets
        for file, specs in files.items():
            header, places = safetensors_places(specs)
            file.write(header)
            file.flush()
            for name, offsets in places.items():
                self._places[name] += [(file.fileno(), offset) for offset in offsets]

    def write(self, block: Block, bits: np.ndarray) -> None:
        for descriptor, offset in self._places.get(block.tensor.name, ()):
            write_at(descriptor, bits, offset + block.start * block.tensor.width)

    def write_all(self, weights: Source, threads: int | None = None) -> None:
        pool.run(lambda block: self.write(block, weights.read(block)), weights.layout.blocks, threads)


def check_destination(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists and is not an empty folder. Name a new folder.")
    if folder.suffix == ".safetensors":
        raise InputError(
            f"{folder} would be a folder with model.safetensors in it. Name it without the suffix."
        )
    try:
        atomic.scratch_for(folder).rmdir()
    except OSError as error:
        raise InputError(f"{folder} cannot be written: {error.strerror}.") from None


@contextmanager
def model_folder(folder: Path, layout: Layout, files: Mapping[str, bytes]) -> Iterator[SafetensorsWriter]:
    """Yields the writer for every block. The folder appears only if no error comes of it."""
    check_destination(folder)
    adapter = {name for name in layout.specs if ADAPTER_CONFIG in files and adapted_module(name)}
    contents = {
        SINGLE: {name: spec for name, spec in layout.specs.items() if name not in adapter},
        **({ADAPTER: {PEFT_PREFIX + name: layout.specs[name] for name in adapter}} if adapter else {}),
    }
    with atomic.filling(folder) as scratch, ExitStack() as stack:
        for name, content in files.items():
            atomic.write(scratch / name, content)
        yield SafetensorsWriter(
            {stack.enter_context(atomic.replacing(scratch / name)): specs for name, specs in contents.items()}
        )
