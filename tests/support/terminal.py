"""A `pulse` command on a terminal of 80 by 24."""

import os
import pty
import re
import signal
import subprocess
import sys
import termios
import threading
from contextlib import AbstractContextManager, suppress

from tests.support import forks
from tests.support.nodes import LONG, eventually

_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class Terminal(AbstractContextManager):
    def __init__(self, *arguments):
        self._ours, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (24, 80))
        self._process = subprocess.Popen(
            [*forks.prefix(), sys.executable, "-m", "pulse_p2p", *map(str, arguments)],
            env=os.environ | {"TERM": "xterm"},
            **dict.fromkeys(["stdin", "stdout", "stderr"], theirs),
        )
        os.close(theirs)
        self._raw, self._reader = b"", threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def expect(self, pattern):
        eventually(lambda: re.search(pattern, _ESCAPE.sub("", self._raw.decode(errors="replace")), re.DOTALL))

    def interrupt(self):
        self._process.send_signal(signal.SIGTERM)
        return self._process.wait(LONG)

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        self._reader.join()
        os.close(self._ours)

    def _read(self):
        with suppress(OSError):  # the other end has closed
            while more := os.read(self._ours, 65536):
                self._raw += more
