"""An engine's process tree, which never outlives the node."""

import logging.handlers
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pulse_p2p.engines.servers import leash
from pulse_p2p.engines.servers.postmortem import Postmortem
from pulse_p2p.limits import KIB, MIB
from pulse_p2p.text import plain

_GRACE_SECONDS = 4.0


class Process:
    def __init__(self, command: list[str], environment: Callable[[Path], dict[str, str]], log: Path) -> None:
        """`environment` is given a temporary folder, which is removed with the process."""
        # Not in the home folder, whose path may be too long for a socket.
        scratch, older = tempfile.mkdtemp(prefix="pulse-"), leash.segments()
        try:
            self._engine = subprocess.Popen(
                command,
                env=environment(Path(scratch)) | {"TMPDIR": scratch},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError:
            shutil.rmtree(scratch)
            raise
        self._leash = subprocess.Popen(
            [sys.executable, "-I", "-S", leash.__file__, str(self._engine.pid), scratch],
            stdin=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        print(*older, file=self._leash.stdin, flush=True)
        self._postmortem, self._last_line = Postmortem(), ""
        self._reader = threading.Thread(target=self._read, args=[log], name="pulse-engine-log", daemon=True)
        self._reader.start()

    @property
    def pid(self) -> int:
        return self._engine.pid

    @property
    def is_running(self) -> bool:
        return self._engine.poll() is None

    def last_words(self) -> str:
        self._reader.join(1)
        if self._postmortem.cause:
            return plain(self._postmortem.cause, 400)
        if (status := self._engine.poll()) is None:
            return "it does not answer"
        if status < 0:
            return f"it was ended by signal {-status}: {signal.strsignal(-status)}"
        return plain(f"it exited with status {status} after the line '{self._last_line}'", 300)

    def forget_errors(self) -> None:
        """Those that it has survived explain nothing."""
        self._postmortem = Postmortem()

    def stop(self) -> None:
        self._engine.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._engine.wait(_GRACE_SECONDS)
        assert self._leash.stdin is not None
        self._leash.stdin.close()
        self._leash.wait()
        self._engine.kill()  # in case the leash itself was killed
        self._engine.wait()

    def _read(self, log: Path) -> None:
        assert self._engine.stdout is not None
        file = logging.handlers.RotatingFileHandler(log, maxBytes=MIB, backupCount=1, encoding="utf-8")
        with self._engine.stdout as output:
            while raw := output.readline(8 * KIB):
                if line := raw.decode(errors="replace").rstrip():
                    self._last_line = line.strip()
                    self._postmortem.read(line)
                    file.emit(logging.makeLogRecord({"msg": plain(line, 8 * KIB)}))
        file.close()
