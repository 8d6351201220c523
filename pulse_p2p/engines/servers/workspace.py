"""The folder that a node shares with its engine: the plug-in, a checkpoint as it loads, an adapter, jobs."""

import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from pulse_p2p.checkpoints.checkpoint import ADAPTER, SINGLE
from pulse_p2p.checkpoints.export import SafetensorsWriter, safetensors_places
from pulse_p2p.checkpoints.tensors import to_torch
from pulse_p2p.codec.change import bits_dtype
from pulse_p2p.engines.model_config import ModelConfig
from pulse_p2p.engines.servers import edits
from pulse_p2p.engines.servers.adapter import Adapter, base_of, config_of
from pulse_p2p.errors import EngineError
from pulse_p2p.machine import memory_file
from pulse_p2p.records.files import ADAPTER_CONFIG
from pulse_p2p.records.layout import Block, Layout
from pulse_p2p.text import plain
from pulse_p2p.updates.changes import Changes
from pulse_p2p.updates.snapshot import Snapshot

PLUGIN = "pulse_worker"


class LoaderFailed(EngineError):
    """The weights may be half written, but the engine still works."""


class Workspace:
    def __init__(self, path: Path) -> None:
        self.path, self.key = path.absolute(), secrets.token_hex(24)
        self.model, self.log, self._reports = self.path / "model", self.path / "log", self.path / "reports"
        self.adapter_folder = self.path / "adapter"
        self.adapter: Adapter | None = None  # of the last checkpoint, with the changes since
        self._shown: Adapter | None = None  # its file lasts as long as this object
        shutil.rmtree(path, ignore_errors=True)
        path.mkdir(0o700)
        self.model.mkdir()
        self._reports.mkdir()
        self.adapter_folder.mkdir()
        source = Path(__file__).with_name("worker")
        shutil.copytree(source, path / PLUGIN, ignore=shutil.ignore_patterns("__pycache__"))
        (path / "key").write_text(self.key)

    def write_model(self, snapshot: Snapshot) -> None:
        """Without a tokenizer, and without defaults for sampling."""
        info, config = snapshot.info, config_of(snapshot.info)
        try:
            (self.model / "config.json").write_bytes(ModelConfig.of(info).file)
            self.drop_model()  # an engine may still have the old file mapped
            with (self.model / SINGLE).open("wb") as file:
                SafetensorsWriter({file: base_of(info.served).specs}).write_all(snapshot.weights)
            self.adapter = None if config is None else Adapter(snapshot, config)
        except OSError as error:
            raise EngineError(
                f"The engine's checkpoint cannot be written to {self.path}: {error.strerror}."
            ) from None
        snapshot.release()

    def show_adapter(self) -> bool:
        """Whether there is one. No request may run, since a server may read it again at any step."""
        if self.adapter and self.adapter is not self._shown:
            (self.adapter_folder / ADAPTER_CONFIG).write_bytes(self.adapter.config)
            (link := self.adapter_folder / ADAPTER).unlink(missing_ok=True)
            link.symlink_to(self.adapter.path)
        self._shown = self.adapter
        return self.adapter is not None

    def drop_model(self) -> None:
        (self.model / SINGLE).unlink(missing_ok=True)

    def model_blocks(self, layout: Layout) -> Iterator[tuple[Block, list[torch.Tensor]]]:
        """Each block's copies in the checkpoint. Writing to them changes the file.

        They are mapped one at a time, so that the node's memory does not seem to grow by a model.
        """
        _, places = safetensors_places((layout := base_of(layout)).specs)
        with (self.model / SINGLE).open("r+b") as file:
            for block in layout.blocks:
                spec = block.tensor
                starts = (at + block.start * spec.width for at in places[spec.name])
                copies = (np.memmap(file, bits_dtype(spec.width), "r+", at, block.count) for at in starts)
                yield block, [to_torch(bits, spec.dtype) for bits in copies]

    @contextmanager
    def job(self, layout: Layout, steps: Sequence[Changes]) -> Iterator[None]:
        """The file is in memory, as the changes are, so that a version costs the disk nothing."""
        with open(memory_file(), "w") as file:
            file.write(edits.job(layout, steps))
            file.flush()
            (link := self.path / "job").symlink_to(f"/proc/{os.getpid()}/fd/{file.fileno()}")
            try:
                yield
            finally:
                link.unlink()

    @contextmanager
    def reported_by(self, ranks: int) -> Iterator[None]:
        """Raises unless the plug-in runs meanwhile on every rank, and succeeds."""
        for stale in self._reports.iterdir():
            stale.unlink()
        yield
        reports = [path.read_text(errors="replace") for path in self._reports.iterdir()]
        if any(reports):
            raise LoaderFailed(f"its loader raised {plain(max(reports), 300)}")
        if len(reports) != ranks:
            raise LoaderFailed(f"{len(reports)} of its {ranks} ranks took the update")
