"""Messages between the ranks of a torch.distributed run, which trust each other as torch's own calls do.

They go over gloo, from one rank to another. Gloo learns at once that a process has died, where NCCL would
wait for its time-out, and it takes no memory on a GPU.
"""

import mmap
import pickle
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from pulse_p2p.checkpoints.sharded import is_only_rank
from pulse_p2p.errors import MachineError
from pulse_p2p.text import plain

_TAG = 0x70756C
_FIRST_BYTES, _LENGTH_BYTES = 256, 8  # a message's first frame has its length, and as much of it as fits
_LARGE_BYTES = 1 << 16


class RankLost(MachineError):
    """Another rank has died, or has failed at its part."""


class Link:
    """Every rank makes it at the same point."""

    def __init__(self) -> None:
        self._spare: list[mmap.mmap] = []  # that nothing reads any more
        self.size = 1 if is_only_rank() else dist.get_world_size()
        try:
            self._group = None if self.size == 1 or _has_gloo() else dist.new_group(backend="gloo")
        except RuntimeError as error:
            raise RankLost(
                f"The ranks cannot reach each other through gloo: {plain(error, 200)}. On several machines,"
                " set GLOO_SOCKET_IFNAME to the interface that joins them."
            ) from None

    def send(self, rank: int, message: object) -> None:
        """Large arrays go as frames of their own, from where they lie."""
        large: list[memoryview] = []

        def is_inline(buffer: pickle.PickleBuffer) -> bool:
            if is_large := (raw := buffer.raw()).nbytes >= _LARGE_BYTES and not raw.readonly:
                large.append(raw)
            return not is_large

        body = pickle.dumps(message, 5, buffer_callback=is_inline)
        head = pickle.dumps((body, [each.nbytes for each in large]))
        first = len(head).to_bytes(_LENGTH_BYTES, "little") + head
        frames = [
            bytearray(first[:_FIRST_BYTES].ljust(_FIRST_BYTES)),
            bytearray(first[_FIRST_BYTES:]),
            *large,
        ]
        with _watching(rank):
            for frame in filter(len, frames):
                dist.send(torch.frombuffer(frame, dtype=torch.uint8), rank, self._group, _TAG)

    def receive(self, rank: int) -> Any:
        with _watching(rank):
            first = self._frame(rank, _FIRST_BYTES).tobytes()
            rest = _LENGTH_BYTES + int.from_bytes(first[:_LENGTH_BYTES], "little") - _FIRST_BYTES
            body, sizes = pickle.loads(first[_LENGTH_BYTES:] + self._frame(rank, rest).tobytes())
            return pickle.loads(body, buffers=[self._frame(rank, size) for size in sizes])

    def release(self) -> None:
        """Frees the memory that this step has not needed."""
        self._spare.clear()

    def _frame(self, rank: int, length: int) -> np.ndarray:
        if len(frame := self._room(length) if length >= _LARGE_BYTES else np.empty(max(length, 0), np.uint8)):
            dist.recv(torch.from_numpy(frame), rank, self._group, _TAG)
        return frame

    def _room(self, length: int) -> np.ndarray:
        """It is used again once nothing refers to it. To touch new pages takes longer than to fill them."""
        fitting = (each for each in self._spare if length <= len(each) <= 2 * length)
        if (room := min(fitting, key=len, default=None)) is None:
            room = mmap.mmap(-1, length + length // 4, mmap.MAP_PRIVATE)
        else:
            self._spare.remove(room)
        weakref.finalize(frame := np.frombuffer(room, np.uint8, length), self._spare.append, room)
        return frame


def _has_gloo() -> bool:
    return "cpu:gloo" in dist.get_backend_config()


@contextmanager
def _watching(rank: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        is_late = "Timed out" in str(error)
        what = "has not answered in time. Call publish on every rank" if is_late else "has died. See its log"
        raise RankLost(f"Rank {rank} {what}.") from None
