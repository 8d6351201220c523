"""The llama.cpp engine. The node batches and draws; the worker holds the weights and computes logits."""

import logging
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from cuda_ops.checksum import MODULUS
from pulse_p2p.codec import checksum
from pulse_p2p.engines.batching.backend import Backend
from pulse_p2p.engines.batching.batcher import Batcher
from pulse_p2p.engines.batching.engine import CPU_ROWS, BatchingEngine
from pulse_p2p.engines.cards import LEAST_SPARE
from pulse_p2p.engines.interface import Crashed
from pulse_p2p.engines.llama.cells import Cells
from pulse_p2p.engines.llama.device import Device
from pulse_p2p.engines.llama.plan import plan_for
from pulse_p2p.engines.llama.process import Process
from pulse_p2p.engines.llama.tensors import Edit, Plan
from pulse_p2p.engines.loadable import is_same_model
from pulse_p2p.engines.model_config import ModelConfig
from pulse_p2p.errors import Closed, EngineError
from pulse_p2p.machine import free_memory
from pulse_p2p.records.layout import SCALES
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.text import plain
from pulse_p2p.updates.changes import Changes
from pulse_p2p.updates.snapshot import Snapshot

log = logging.getLogger(__name__)

_GPU_ROWS = 64  # the host draws their tokens
_PIECE = 512
_CELLS_STEP, _ROW_CELLS = 256, 64  # llama.cpp rounds its cache up to the first; a place needs the second
_GPU_SHARE, _HOST_SHARE = 0.9, 0.5  # of what is free, for the cache
_HOST_ROW_CELLS = 1024  # for each row, on average: llama.cpp touches all of its cache at once
_MOST_CHANGES = 1 << 23  # in one call, since both processes copy them


class LlamaEngine(BatchingEngine):
    name = "llama.cpp"
    copies = False  # for tests: reach the CPU's tensors as those of a card

    def __init__(self, device: Device, batch_size: int | None = None) -> None:
        self.device_name, self.hardware, self._gpu = device.name, device.hardware, device.gpu
        self._most = batch_size or (CPU_ROWS if device.gpu is None else _GPU_ROWS)
        self.takes_changes = True
        self.process: Process | None = None
        self._info: VersionInfo | None = None
        self._planned: tuple[VersionInfo, Plan] | None = None
        self._sums = Counter[str]()  # that its tensors should have
        self._starting, self._is_interrupted = threading.Lock(), False

    @property
    def version(self) -> int:
        return self._version if (process := self.process) and process.is_running else 0

    def admit(self, info: VersionInfo) -> None:
        self._plan(info)

    def takes_codes(self, info: VersionInfo) -> bool:
        return bool(info.layout.group)

    def load(self, snapshot: Snapshot) -> str:
        info, self._version = snapshot.info, 0
        with self._watched():
            if self.process and not self.process.is_running:
                raise self.process.crash()
            is_reloaded = bool(self._batcher and self._info and is_same_model(info, self._info))
            plan = self._plan(info)
            try:
                if not is_reloaded:
                    self._start(plan)
                self._fill(plan, snapshot)
                snapshot.release()
                self._check()
                self._batcher = self._batcher or self._begin(plan, ModelConfig.of(info).context)
            except Crashed:
                raise
            except EngineError as error:
                self.close()
                raise EngineError(
                    f"llama.cpp cannot load this model on {self.device_name}: {error}."
                ) from None
        self._info, self._version = info, info.version
        return "reload" if is_reloaded else "start"

    def stage(self, changes: Changes) -> None:
        """They are few, and the worker is busy."""

    def commit(self, steps: Sequence[Changes]) -> None:
        assert self._batcher, "it holds a version"
        self._version = 0
        with self._watched():
            for edits in _in_calls(steps):
                self._call("write", edits)
            for changes in steps:
                self._sums.update(changes.checksums)
            self._check()
        self._batcher.note_update()
        self._version = steps[-1].version

    def close(self) -> None:
        if process := self.process:
            process.stop()
        self._version, self._batcher, self.process = 0, None, None

    def interrupt(self) -> None:
        with self._starting:
            self._is_interrupted = True
            if process := self.process:
                process.stop()

    @contextmanager
    def _watched(self) -> Iterator[None]:
        try:
            yield
        except Crashed:
            self.close()
            if self._is_interrupted:
                raise Closed("The node is shutting down.") from None
            raise

    def _plan(self, info: VersionInfo) -> Plan:
        if not ((last := self._planned) and is_same_model(info, last[0])):
            self._planned = last = info, plan_for(info)
        return last[1]

    def _start(self, plan: Plan) -> None:
        self.close()
        with self._starting:
            if self._is_interrupted:
                raise Closed("The node is shutting down.")
            self.process = Process(plan.vocabulary)
        self._call("open", plan, self._gpu, self.copies)

    def _fill(self, plan: Plan, snapshot: Snapshot) -> None:
        weights = snapshot.weights.source if self.takes_codes(snapshot.info) else snapshot.weights
        self._sums, seen = Counter(), set()
        for number, slot in enumerate(plan.slots):
            source = slot.source
            bits, is_codes = weights.read(source), source.tensor.is_codes
            scales = weights.read(weights.layout.scales_of(source)) if is_codes else None
            self._call("fill", number, bits, scales)
            if source not in seen:  # a tied embedding is held twice
                seen.add(source)
                sum_of = checksum.of_codes if is_codes else checksum.of
                self._sums[source.tensor.name] += sum_of(bits, source.start)
                self._sums[SCALES] += 0 if scales is None else checksum.of(scales, slot.first_scale)

    def _check(self) -> None:
        for name, found in self._call("sums").items():
            if (found - self._sums[name]) % MODULUS:
                raise EngineError(f"its {plain(name)} differs from the trainer's")

    def _begin(self, plan: Plan, longest: int) -> Batcher:
        assert self.process
        steps = max(self._cache_steps(plan, longest), 1)
        while not self._call("begin", steps * _CELLS_STEP, _PIECE, torch.get_num_threads()):
            if not (steps := steps * 2 // 3):
                raise EngineError("the weights leave no room to run it")
        cells = Cells(self.process, steps * _CELLS_STEP)
        log.info("llama.cpp has room for %s tokens, which its rollouts share.", f"{cells.spare():,}")
        backend = Backend(reader=cells, score=cells.score, longest=longest, piece=_PIECE, row_cost=_ROW_CELLS)
        return Batcher(backend, self._most)

    def _cache_steps(self, plan: Plan, longest: int) -> int:
        """As many as the rows could use, or as fit."""
        rooms, wanted = [], self._most * longest
        if self._gpu is not None:
            _, _, free, _ = self._call("gpus")[self._gpu]
            rooms.append(_GPU_SHARE * free - LEAST_SPARE)
        if self._gpu is None or self.hardware.is_shared:
            rooms.append(_HOST_SHARE * free_memory())
            wanted = min(wanted, max(longest, self._most * _HOST_ROW_CELLS))
        return min(int(min(rooms)) // plan.token_bytes // _CELLS_STEP, -(-wanted // _CELLS_STEP))

    def _call(self, name: str, *arguments: object) -> Any:
        assert self.process
        return self.process.call(name, *arguments)


def _in_calls(steps: Sequence[Changes]) -> Iterator[list[Edit]]:
    """A step on the grid usually takes one, in which a card's tensors cross to the host only once."""
    edits, count = list[Edit](), 0
    for changes in steps:
        for edit in _edits(changes):
            edits.append(edit)
            if (count := count + len(edit[1])) >= _MOST_CHANGES:
                yield edits
                edits, count = [], 0
    yield edits


def _edits(changes: Changes) -> Iterator[Edit]:
    for packed in changes.packs:
        indices, values = changes.arrays(packed)
        for name, runs in packed.runs.items():
            positions = np.concatenate([indices[run.start : run.stop] + np.int64(run.offset) for run in runs])
            yield name, positions, np.concatenate([values[run.start : run.stop] for run in runs])
