"""The transformers engine."""

import gc
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress

import torch

from pulse_p2p.checkpoints.cast import main_dtype
from pulse_p2p.engines.cards import hardware_of
from pulse_p2p.engines.hf.batcher import Batcher
from pulse_p2p.engines.hf.decoder import check_decodable
from pulse_p2p.engines.hf.loading import Loaded, load, loaded_bytes
from pulse_p2p.engines.hf.room import confine
from pulse_p2p.engines.loadable import check_family, is_same_model
from pulse_p2p.errors import EngineError, LayoutChanged, Unloadable
from pulse_p2p.limits import MAX_ROWS
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.records.work import COUNTS_DRAWN, GUMBEL, SETTINGS, Failure, Part, Row
from pulse_p2p.text import plain
from pulse_p2p.updates.binding import Binding
from pulse_p2p.updates.changes import Changes
from pulse_p2p.updates.snapshot import Snapshot

log = logging.getLogger(__name__)

_CPU_ROWS = 32  # more gain little there


class TransformersEngine:
    name = "transformers"
    abilities = frozenset({*SETTINGS, COUNTS_DRAWN, GUMBEL})

    def __init__(self, device: torch.device, batch_size: int | None = None) -> None:
        self.device, self._most = device, batch_size or (_CPU_ROWS if device.type == "cpu" else MAX_ROWS)
        self.device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        # On recent cards torch prefers cuDNN, which builds a graph for each shape. Every token is a new one.
        torch.backends.cuda.enable_cudnn_sdp(False)
        self.hardware = hardware_of(device)
        self.version, self.takes_changes = 0, False
        self.loaded: Loaded | None = None
        self._batcher: Batcher | None = None
        self._binding: Binding | None = None  # while its weights can be written in place
        self._has_built = False  # a module, or a part of one, since it last closed

    @property
    def places(self) -> int:
        return self._batcher.places if self._batcher else 0

    @property
    def context(self) -> int:
        return self._batcher.context if self._batcher else 0

    def admit(self, info: VersionInfo, *, has_served: bool = False) -> None:
        check_family(info)
        check_decodable(info.files())
        self.hardware.check(loaded_bytes(info), main_dtype(info.served), has_served=has_served)

    def disk_bytes(self, info: VersionInfo) -> int:
        return 0

    def load(self, snapshot: Snapshot) -> str:
        info, self.version = snapshot.info, 0
        if self.loaded and self._binding and is_same_model(info, self.loaded.info):
            with suppress(LayoutChanged, RuntimeError):  # a new module may yet take them
                self._copy(self.loaded, snapshot)
                self.version = info.version
                return "reload"
        self.close()
        confine(self.device)
        self._has_built = True
        loaded = load(info, snapshot.weights.in_torch, self.device)
        if loaded.sparse:
            self._copy(loaded, snapshot)
        else:
            log.info("This model's tensors are rearranged or unpacked, so each version is loaded in full.")
        try:
            self._batcher = Batcher(loaded.model, self._most)
        except Exception as error:  # noqa: BLE001 - transformers has no error class of its own
            if isinstance(error, torch.OutOfMemoryError):
                raise EngineError(
                    f"The model leaves no room on {self.device} to run it. `pulse join` works without."
                ) from None
            raise Unloadable(f"transformers cannot run this model: {plain(repr(error), 300)}.") from None
        self.loaded, self.version = loaded, info.version
        return "start"

    def stage(self, changes: Changes) -> None:
        if binding := self._binding:
            binding.upload(changes, self.device)

    def commit(self, steps: Sequence[Changes]) -> None:
        assert self.loaded and self._binding and self._batcher, "it holds a version, and takes changes"
        self.version = 0
        try:
            if not self._binding.write(self.loaded.model, steps):
                raise EngineError("the weights did not come out right")
        except RuntimeError as error:
            self._binding = None  # the module itself may be at fault, so `load` builds another
            raise EngineError(plain(error)) from None
        self._batcher.note_update()
        self.version = steps[-1].version

    def checksums(self) -> dict[str, str]:
        """None, since each update compares them with the replica's."""
        return {}

    def add(self, rows: Mapping[int, Row], *, is_fixed: bool = False) -> None:
        for number, row in rows.items():
            self._whole().add(number, row, is_fixed=is_fixed)

    def abort(self, number: int) -> None:
        if self._batcher:
            self._batcher.abort(number)

    def step(self) -> list[Part | Failure]:
        news = self._whole().step()
        for part in news:
            if isinstance(part, Part):
                part.version = self.version
        return news

    def close(self) -> None:
        self.version, self.takes_changes = 0, False
        self.loaded = self._batcher = self._binding = None
        if self._has_built:
            gc.collect()  # a module has cycles
            self._has_built = False
        if self.device.type != "cpu":
            torch.accelerator.empty_cache()

    def interrupt(self) -> None:
        """It waits for nothing."""

    def _copy(self, loaded: Loaded, snapshot: Snapshot) -> None:
        self._binding = Binding(loaded.model, snapshot.weights)
        self._binding.copy(loaded.model, snapshot.weights)
        self.takes_changes = self._binding.takes_changes

    def _whole(self) -> Batcher:
        if not (self._batcher and self.version):
            raise EngineError("The engine holds no whole version.")
        return self._batcher
