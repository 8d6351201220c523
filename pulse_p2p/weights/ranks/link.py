"""Messages between the ranks of a torch.distributed run, which trust each other as torch's own calls do.

They go over gloo, from one rank to another. Gloo learns at once that a process has died, where NCCL would
wait for its time-out, and it takes no memory on a GPU.
"""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from pulse_p2p.errors import MachineError
from pulse_p2p.text import plain

_TAG = 0x70756C
_FIRST_BYTES, _LENGTH_BYTES = 256, 8  # a message's first frame has its length, and all of it if it fits


class RankLost(MachineError):
    """Another rank has died, or has failed at its part."""


class Link:
    """Every rank makes it at the same point."""

    def __init__(self) -> None:
        self.size = dist.get_world_size()
        try:
            self._group = None if _has_gloo() else dist.new_group(backend="gloo")
        except RuntimeError as error:
            raise RankLost(
                f"The ranks cannot reach each other through gloo: {plain(error, 200)}. On several machines,"
                " set GLOO_SOCKET_IFNAME to the interface that joins them."
            ) from None

    def send(self, rank: int, message: object) -> None:
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        first = len(body).to_bytes(_LENGTH_BYTES, "little")
        is_short = len(body) <= _FIRST_BYTES - _LENGTH_BYTES
        frames = [(first + body * is_short).ljust(_FIRST_BYTES), *[body] * (not is_short)]
        with _watching(rank):
            for frame in frames:
                dist.send(torch.from_numpy(_writable(frame)), rank, self._group, _TAG)

    def receive(self, rank: int) -> Any:
        with _watching(rank):
            first = self._frame(rank, _FIRST_BYTES)
            length, body = int.from_bytes(first[:_LENGTH_BYTES], "little"), first[_LENGTH_BYTES:]
            body = body if length <= len(body) else self._frame(rank, length)
        return pickle.loads(body)

    def _frame(self, rank: int, length: int) -> memoryview:
        dist.recv(torch.from_numpy(frame := np.empty(length, np.uint8)), rank, self._group, _TAG)
        return frame.data


def _has_gloo() -> bool:
    return "cpu:gloo" in dist.get_backend_config()


def _writable(frame: bytes) -> np.ndarray:
    """Torch warns of any other."""
    return np.frombuffer(bytearray(frame), np.uint8)


@contextmanager
def _watching(rank: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        is_late = "Timed out" in str(error)
        what = "has not answered in time. Call publish on every rank" if is_late else "has died. See its log"
        raise RankLost(f"Rank {rank} {what}.") from None
