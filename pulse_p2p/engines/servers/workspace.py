"""The folder that a node shares with its engine: the plug-in, a checkpoint while one loads, and jobs."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from pulse_p2p.codec import pool
from pulse_p2p.codec.change import bits_dtype
from pulse_p2p.engines.language import Language
from pulse_p2p.engines.servers import edits
from pulse_p2p.errors import EngineError
from pulse_p2p.records.layout import Layout
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.text import plain
from pulse_p2p.weights.checkpoint import SINGLE
from pulse_p2p.weights.export import SafetensorsWriter, safetensors_places
from pulse_p2p.weights.replica import Replica
from pulse_p2p.weights.tensors import TORCH_DTYPES, to_torch

PLUGIN = "pulse_worker"


class LoaderFailed(EngineError):
    """The weights may be half written, but the engine still works."""


class Workspace:
    def __init__(self, path: Path) -> None:
        self.path, self.key = path.absolute(), secrets.token_hex(24)
        self.model, self.log, self._reports = self.path / "model", self.path / "log", self.path / "reports"
        shutil.rmtree(path, ignore_errors=True)
        path.mkdir(0o700)
        self.model.mkdir()
        self._reports.mkdir()
        source = Path(__file__).with_name("worker")
        shutil.copytree(source, path / PLUGIN, ignore=shutil.ignore_patterns("__pycache__"))
        (path / "key").write_text(self.key)

    def write_model(self, info: VersionInfo, replica: Replica) -> None:
        """Without a tokenizer, and without defaults for sampling."""
        (self.model / "config.json").write_bytes(Language.of(info).config_file)
        self.drop_model()  # an engine may still have the old file mapped
        with (self.model / SINGLE).open("wb") as file:
            writer = SafetensorsWriter(file, info.layout.specs)
            pool.run(lambda block: writer.write(block, replica.read(block)), info.layout.blocks, None)

    def drop_model(self) -> None:
        (self.model / SINGLE).unlink(missing_ok=True)

    def model_tensors(self, layout: Layout) -> Iterator[tuple[str, list[torch.Tensor]]]:
        """Each stored tensor's copies in the checkpoint, flat. Writing to them changes the file."""
        _, places = safetensors_places(layout.specs)
        file = np.memmap(self.model / SINGLE, np.uint8, "r+")
        for spec in layout.tensors:
            copies = (file[at : at + spec.nbytes].view(bits_dtype(spec.width)) for at in places[spec.name])
            yield spec.name, [to_torch(bits, spec.dtype) for bits in copies]

    @contextmanager
    def job(self, layout: Layout, changes: edits.Edits) -> Iterator[None]:
        """The file is in memory, so that a version costs the disk nothing."""
        tensors = {}
        for spec in filter(edits.is_sparse, layout.tensors):
            nothing = torch.empty(0, dtype=torch.int32), torch.empty(0, dtype=TORCH_DTYPES[spec.dtype])
            tensors[f"indices:{spec.name}"], tensors[f"values:{spec.name}"] = changes.get(spec.name, nothing)
        calls = [
            [(name, layout.specs[name].name, layout.specs[name].shape) for name in names]
            for names in edits.calls(layout)
        ]
        with open(os.memfd_create("pulse-job"), "wb") as file:
            file.write(safetensors.torch.save(tensors, {"calls": json.dumps(calls)}))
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
