"""The changes of the versions that an engine has yet to take, within a fixed share of the model's size."""

import logging
import threading
from collections import Counter
from dataclasses import dataclass, field

import torch

import cuda_ops
from pulse_p2p.checkpoints.devices import spare_memory
from pulse_p2p.codec.change import Change
from pulse_p2p.limits import BACKLOG_MODELS, MAX_BACKLOG_VERSIONS, MIB
from pulse_p2p.records.layout import Block, Layout
from pulse_p2p.weights.packing import Packed, Packer, packed_bytes

log = logging.getLogger(__name__)

_DECODING_BYTES = 8 * MIB  # about what the blocks that are being decoded take of the room


@dataclass
class Step:
    """From one whole version to the next."""

    version: int = 0
    changes: list[Packed] = field(default_factory=list)
    checksums: Counter[str] = field(default_factory=Counter)  # what it adds to each tensor's
    nbytes: int = 0
    uploaded: list[cuda_ops.Changes] | None = None  # the same changes, on the engine's GPU

    def upload(self, device: torch.device) -> None:
        """Unless that could leave a running batch short of memory."""
        if 2 * self.nbytes <= spare_memory(device):
            try:
                self.uploaded = [changes.to(device) for changes in self.changes]
            except RuntimeError as error:  # the update itself will try again
                log.debug("Version %d was not uploaded ahead: %s", self.version, error)


class Backlog:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._steps: dict[int, Step] = {}  # by the version that each starts from, oldest first

    def append(self, start: int, step: Step) -> None:
        with self._lock:
            self._steps[start] = step
        self.drop_before(step.version - MAX_BACKLOG_VERSIONS)

    def drop_before(self, version: float) -> None:
        with self._lock:
            self._steps = {start: step for start, step in self._steps.items() if start >= version}

    def shrink_to(self, nbytes: int) -> None:
        with self._lock:
            while self._steps and sum(step.nbytes for step in self._steps.values()) > nbytes:
                del self._steps[next(iter(self._steps))]

    def path(self, start: int, stop: int) -> list[Step] | None:
        """None unless every step is here."""
        path = []
        with self._lock:
            while start != stop and start in self._steps:
                path.append(self._steps[start])
                start = path[-1].version
        return path if start == stop else None


class Intake:
    """A step while it is decoded. Older steps make way as it grows. If it outgrows the room, it is lost."""

    def __init__(self, backlog: Backlog, layout: Layout) -> None:
        self._backlog, self._layout, self._step = backlog, layout, Step()
        room = int(BACKLOG_MODELS * layout.nbytes)
        self._room = max(room - _DECODING_BYTES, min(room, _DECODING_BYTES), MIB)
        self._packer: Packer | None = None
        self._is_lost = False

    def add(self, patched: list[tuple[Block, Change, int]]) -> None:
        """Blocks, each with its change and what that adds to its tensor's checksum."""
        self._step.nbytes += sum(packed_bytes(change) for _, change, _ in patched)
        self._backlog.shrink_to(self._room - self._step.nbytes)
        if self._is_lost or self._step.nbytes > self._room:
            self._packer, self._is_lost = None, True
            return
        try:
            self._packer = self._packer or Packer(self._layout, self._room)
            for block, change, checksum in patched:
                self._packer.add(block, change)
                self._step.checksums[block.tensor.name] += checksum
        except OSError as error:
            log.warning("A version's changes could not be kept for the engine: %s.", error.strerror)
            self._packer, self._is_lost = None, True

    def finish(self, version: int) -> Step | None:
        if self._is_lost:
            return None
        self._step.version, self._step.changes = version, self._packer.finish() if self._packer else []
        return self._step
