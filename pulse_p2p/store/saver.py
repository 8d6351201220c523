"""Writes versions to disk on a thread of its own, while the replica moves on."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from pulse_p2p.checkpoints.source import Source
from pulse_p2p.codec.change import bits_dtype
from pulse_p2p.records.layout import Block
from pulse_p2p.weights.replica import Forgotten, Replica


class _AsItWas:
    def __init__(self, replica: Replica, version: int) -> None:
        self.layout, self._replica, self._version = replica.layout, replica, version

    def read(self, block: Block) -> np.ndarray:
        with suppress(Forgotten):
            return self._replica.read_at(block, self._version)
        return np.zeros(block.count, bits_dtype(block.tensor.width))  # it was damaged, and will fail its hash


class Saver:
    """In order. Before any change to the replica but a patch, its writer calls `finish`."""

    def __init__(self, replica: Replica) -> None:
        self._replica, self._thread = replica, ThreadPoolExecutor(1, "pulse-saver")
        self._pending: list[tuple[int, Future[None]]] = []

    def submit(self, version: int, save: Callable[[Source], None]) -> None:
        """The replica is whole at `version`."""
        self._replica.hold(weights := _AsItWas(self._replica, version), version)

        def run() -> None:
            try:
                save(weights)
            finally:
                self._replica.release(weights)

        self._pending.append((version, self._thread.submit(run)))

    def keep_up(self) -> None:
        """Waits if the disk is so far behind that the way back to its version takes too much memory."""
        while self._pending and self._pending[0][1].done():
            self._pending.pop(0)[1].result()
        if self._pending and self._replica.undo_bytes(self._pending[0][0]) > self._replica.budget.undos:
            self.finish()

    def finish(self) -> None:
        while self._pending:
            self._pending.pop(0)[1].result()

    def close(self) -> None:
        self._thread.shutdown()
