"""The node's end of a worker: calls go over a socket, and logits come back in shared memory."""

import mmap
import os
import signal
import subprocess
import sys
import threading
from collections import deque
from multiprocessing import Pipe
from typing import Any

import numpy as np

from pulse_p2p.engines.interface import Crashed
from pulse_p2p.errors import EngineError
from pulse_p2p.limits import KIB, MAX_ROWS
from pulse_p2p.machine import memory_file
from pulse_p2p.text import plain

COMMAND = [sys.executable, "-P", "-m", "pulse_p2p.engines.llama.worker"]
_CAUSES = ("Error", "error", "GGML_ASSERT", "failed")


class Process:
    def __init__(self, vocabulary: int = 1) -> None:
        self._socket, theirs = Pipe()
        with theirs, open(memory_file(), "r+b") as shared:
            shared.truncate(MAX_ROWS * vocabulary * 4)
            self.logits = np.frombuffer(mmap.mmap(shared.fileno(), 0), np.float32).reshape(-1, vocabulary)
            descriptors = theirs.fileno(), shared.fileno()
            self._worker = subprocess.Popen(
                [*COMMAND, *map(str, descriptors)],
                env={"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} | dict(os.environ),  # as nvidia-smi counts
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=descriptors,
            )
        self._causes = deque[str](maxlen=2)
        self._reader = threading.Thread(target=self._read, name="pulse-engine-log", daemon=True)
        self._reader.start()

    @property
    def pid(self) -> int:
        return self._worker.pid

    @property
    def is_running(self) -> bool:
        return self._worker.poll() is None

    def call(self, name: str, *arguments: object) -> Any:
        """A method of `Worker`."""
        try:
            self._socket.send((name, arguments))
            result = self._socket.recv()
        except (EOFError, OSError):
            raise self.crash() from None
        if isinstance(result, EngineError):
            raise result
        return result

    def crash(self) -> Crashed:
        """Once it has ended, or is ending."""
        status = self._worker.wait()
        self._reader.join(1)
        how = f"was ended by signal {-status} ({signal.strsignal(-status)})" if status < 0 else "stopped"
        said = f": {plain(' '.join(self._causes), 300).rstrip('.')}" if self._causes else ""
        return Crashed(f"llama.cpp {how}{said}.")

    def stop(self) -> None:
        """From any thread. It has nothing to save."""
        self._worker.kill()
        self._worker.wait()

    def _read(self) -> None:
        assert self._worker.stdout
        with self._worker.stdout as output:
            while line := output.readline(8 * KIB).decode(errors="replace"):
                if any(word in line for word in _CAUSES):
                    self._causes.append(line.strip())
