"""An engine's process tree, which never outlives the node."""

import logging.handlers
import os
import re
import signal
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

from pulse_p2p.limits import KIB, MIB
from pulse_p2p.text import plain

_GRACE_SECONDS = 4.0
_ERROR = re.compile(r"\b\w*(Error|Exception|error): ")
# Its input ends when the node does, even by SIGKILL.
_LEASH = 'read -r _; kill -s KILL -- "-$0"'


class Process:
    def __init__(self, command: list[str], environment: dict[str, str], log: Path) -> None:
        self._engine = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._leash = subprocess.Popen(
            ["/bin/sh", "-c", _LEASH, str(self._engine.pid)],
            stdin=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._first_error = self._last_line = ""
        self._reader = threading.Thread(target=self._read, args=[log], name="pulse-engine-log", daemon=True)
        self._reader.start()

    @property
    def pid(self) -> int:
        return self._engine.pid

    @property
    def is_running(self) -> bool:
        return self._engine.poll() is None

    def last_words(self) -> str:
        """An engine's first error is the cause, and the rest its consequences."""
        self._reader.join(1)
        if self._first_error:
            return plain(self._first_error, 300)
        if (status := self._engine.poll()) is None:
            return "it does not answer"
        if status < 0:
            return f"it was ended by signal {-status}: {signal.strsignal(-status)}"
        return plain(f"it exited with status {status} after the line '{self._last_line}'", 300)

    def forget_errors(self) -> None:
        """Those that it has survived explain nothing."""
        self._first_error = ""

    def stop(self) -> None:
        self._engine.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._engine.wait(_GRACE_SECONDS)
        if self._leash.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self._engine.pid, signal.SIGKILL)
            self._leash.kill()
        self._leash.communicate()
        self._engine.wait()

    def _read(self, log: Path) -> None:
        assert self._engine.stdout is not None
        file = logging.handlers.RotatingFileHandler(log, maxBytes=MIB, backupCount=1, encoding="utf-8")
        with self._engine.stdout as output:
            while raw := output.readline(8 * KIB):
                if line := raw.decode(errors="replace").strip():
                    self._last_line = line
                    if not self._first_error and "WARNING" not in line and (error := _ERROR.search(line)):
                        self._first_error = line[error.start() :]
                    file.emit(logging.makeLogRecord({"msg": plain(line, 8 * KIB)}))
        file.close()
