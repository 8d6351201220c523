"""The transformers engine."""

import gc
import logging
from collections.abc import Sequence
from contextlib import suppress

import torch

from pulse_p2p.engines.batching.engine import CPU_ROWS, BatchingEngine
from pulse_p2p.engines.cards import hardware_of
from pulse_p2p.engines.hf.batcher import Batcher
from pulse_p2p.engines.hf.decoder import check_decodable
from pulse_p2p.engines.hf.loading import Loaded, load, loaded_bytes
from pulse_p2p.engines.hf.readers import notes_experts
from pulse_p2p.engines.hf.room import confine
from pulse_p2p.engines.loadable import check_family, is_same_model
from pulse_p2p.engines.model_config import mixture_of
from pulse_p2p.errors import EngineError, LayoutChanged, Unloadable
from pulse_p2p.limits import MAX_ROWS
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.records.work import ROUTED_EXPERTS
from pulse_p2p.text import plain
from pulse_p2p.updates.binding import Binding
from pulse_p2p.updates.changes import Changes
from pulse_p2p.updates.snapshot import Snapshot

log = logging.getLogger(__name__)


class TransformersEngine(BatchingEngine):
    name = "transformers"

    def __init__(self, device: torch.device, batch_size: int | None = None) -> None:
        self.device, self._most = device, batch_size or (CPU_ROWS if device.type == "cpu" else MAX_ROWS)
        self.device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        # On recent cards torch prefers cuDNN, which builds a graph for each shape. Every token is a new one.
        torch.backends.cuda.enable_cudnn_sdp(False)
        self.hardware = hardware_of(device)
        self._version, self.takes_changes = 0, False
        self.loaded: Loaded | None = None
        self._binding: Binding | None = None  # while its weights can be written in place
        self._has_built = False  # a module, or a part of one, since it last closed

    def admit(self, info: VersionInfo) -> None:
        check_family(info)
        check_decodable(info.files())
        loaded_bytes(info)  # which refuses a quantiser that it cannot unpack

    def takes_codes(self, info: VersionInfo) -> bool:
        return False

    def load(self, snapshot: Snapshot) -> str:
        info, self._version = snapshot.info, 0
        if self.loaded and self._binding and is_same_model(info, self.loaded.info):
            with suppress(LayoutChanged, RuntimeError):  # a new module may yet take them
                self._copy(self.loaded, snapshot)
                self._version = info.version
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
            self.abilities -= {ROUTED_EXPERTS}
            if mixture_of(loaded.model.config.get_text_config()) and notes_experts(self._batcher.reader):
                self.abilities |= {ROUTED_EXPERTS}
        except Exception as error:  # noqa: BLE001 - transformers has no error class of its own
            if isinstance(error, torch.OutOfMemoryError):
                raise EngineError(
                    f"The model leaves no room on {self.device} to run it. `pulse join` works without."
                ) from None
            raise Unloadable(f"transformers cannot run this model: {plain(repr(error), 300)}.") from None
        self.loaded, self._version = loaded, info.version
        return "start"

    def stage(self, changes: Changes) -> None:
        if binding := self._binding:
            binding.upload(changes, self.device)

    def commit(self, steps: Sequence[Changes]) -> None:
        assert self.loaded and self._binding and self._batcher, "it holds a version, and takes changes"
        self._version = 0
        try:
            if not self._binding.write(self.loaded.model, steps):
                raise EngineError("the weights did not come out right")
        except RuntimeError as error:
            self._binding = None  # the module itself may be at fault, so `load` builds another
            raise EngineError(plain(error)) from None
        self._batcher.note_update()
        self._version = steps[-1].version

    def close(self) -> None:
        self._version, self.takes_changes = 0, False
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
