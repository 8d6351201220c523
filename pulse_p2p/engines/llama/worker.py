"""The process that llama.cpp runs in. Usage: worker.py SOCKET LOGITS, which are two open descriptors.

It carries out the node's calls of `Worker`, and ends when the socket closes. It imports no torch.
"""

import ctypes
import mmap
import signal
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from pulse_p2p.engines.llama.model import Model
from pulse_p2p.engines.llama.native import ggml, llama
from pulse_p2p.engines.llama.tensors import Edit, Plan, Tensors
from pulse_p2p.errors import EngineError
from pulse_p2p.limits import MAX_ROWS

_GPU, _BUILT_IN = 1, 2  # of ggml's kinds of device


class Worker:
    def __init__(self, logits: int) -> None:
        llama.llama_backend_init()
        self._descriptor = logits
        devices = map(ggml.ggml_backend_dev_get, range(ggml.ggml_backend_dev_count()))
        self._gpus = [each for each in devices if ggml.ggml_backend_dev_type(each) in (_GPU, _BUILT_IN)]

    def gpus(self) -> list[tuple[str, int, int, bool]]:
        """Each one's name, its memory in all and free, and whether that is the host's."""
        found = []
        for device in self._gpus:
            ggml.ggml_backend_dev_memory(device, free := ctypes.c_size_t(), total := ctypes.c_size_t())
            name = ggml.ggml_backend_dev_description(device).decode(errors="replace")
            is_shared = ggml.ggml_backend_dev_type(device) == _BUILT_IN or sys.platform == "darwin"
            found.append((name, total.value, free.value, is_shared))
        return found

    def open(self, plan: Plan, gpu: int | None, copies: bool) -> None:
        self._model = Model(plan, None if gpu is None else self._gpus[gpu], copies=copies)
        self._tensors, self._is_on_gpu = Tensors(plan.slots, self._model), gpu is not None
        self._logits = np.frombuffer(mmap.mmap(self._descriptor, 0), np.float32).reshape(-1, plan.vocabulary)

    def fill(self, number: int, bits: np.ndarray, scales: np.ndarray | None) -> None:
        self._tensors.fill(number, bits, scales)

    def write(self, edits: Sequence[Edit]) -> None:
        self._tensors.write(edits)

    def sums(self) -> Counter[str]:
        return self._tensors.sums()

    def begin(self, cells: int, piece: int, threads: int) -> bool:
        """Makes a cache for this many tokens, which all rows share. False if there is no room for it."""
        options = llama.llama_context_default_params()
        options.n_ctx, options.n_seq_max, options.kv_unified = cells, MAX_ROWS, True
        # It aborts on more than `n_batch` tokens, and after an update several prompts may come at once.
        options.n_batch, options.n_ubatch, options.n_outputs_max = cells, piece, MAX_ROWS
        options.n_threads = options.n_threads_batch = threads
        options.op_offload = self._is_on_gpu
        self._context: Any = llama.llama_init_from_model(self._model.handle, options)
        return bool(self._context)

    def read(self, copies: Sequence[tuple[int, int]], tokens: np.ndarray) -> None:
        """First copies rows of the cache, where -1 as the source empties one.

        `tokens` has four rows: their ids, positions and rows, and whether their logits are wanted.
        """
        memory = llama.llama_get_memory(self._context)
        for source, target in copies:
            llama.llama_memory_seq_rm(memory, target, -1, -1)
            if source >= 0:
                llama.llama_memory_seq_cp(memory, source, target, -1, -1)
        ids, positions, rows, wanted = tokens
        arrays = {
            "token": ids,
            "pos": positions,
            "n_seq_id": np.ones_like(ids),
            "seq_id": rows.ctypes.data + 4 * np.arange(len(rows)),  # a pointer to each
            "logits": wanted.astype("i1"),
        }
        batch = llama.llama_batch(n_tokens=len(ids))
        for name, array in arrays.items():
            setattr(batch, name, array.ctypes.data_as(type(getattr(batch, name))))
        if status := llama.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")  # its cache is now unknown
        if count := np.count_nonzero(wanted):
            ctypes.memmove(
                self._logits.ctypes.data, llama.llama_get_logits(self._context), self._logits[:count].nbytes
            )


def main(socket: int, logits: int) -> None:
    for each in (signal.SIGINT, signal.SIGTERM):  # a terminal or systemd signals both, and the node ends it
        signal.signal(each, signal.SIG_IGN)
    node, worker = Connection(socket), Worker(logits)
    with suppress(EOFError, ConnectionError):
        while True:
            name, arguments = node.recv()
            try:
                node.send(getattr(worker, name)(*arguments))
            except EngineError as error:
                node.send(error)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
