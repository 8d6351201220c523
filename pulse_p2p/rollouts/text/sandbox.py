"""Renders chat templates in a process of its own, which has a limit on its time and its memory.

A template is the trainer's program. One expression of it, such as a huge power or a long padding, can take
minutes or gigabytes inside Python's own C code, where nothing in the same process can end it.
"""

import atexit
import json
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

from pulse_p2p.errors import InputError, MachineError
from pulse_p2p.limits import MAX_REASON, MAX_RENDERED_CHARS, MIB, TEMPLATE_BYTES, TEMPLATE_SECONDS


class OverLimit(InputError):
    """The template has used up its time."""


class Sandbox:
    """For any thread. Its process starts with the first chat, and again after a template has ended it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        atexit.register(self._stop)

    def render(self, template: str, messages: list[Any], variables: dict[str, Any]) -> str:
        """As transformers does. Raises an `InputError` with the template's own complaint."""
        job = pickle.dumps((TEMPLATE_SECONDS, template, pickle.dumps((messages, variables))))
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._start()
            process, reply = self._process, b""
            assert process and process.stdin and process.stdout
            try:
                with suppress(BrokenPipeError):
                    process.stdin.write(job)
                    process.stdin.flush()
                    reply = process.stdout.readline()
            finally:
                if not reply.endswith(b"\n"):  # or the next chat would get this one's text
                    self._stop()
        if process.returncode == -signal.SIGPROF:
            raise OverLimit(f"it ran past the limit of {TEMPLATE_SECONDS:g} s")
        if process.returncode is not None:
            raise MachineError(f"the process that runs it ended with status {process.returncode}. Try again.")
        text, complaint = json.loads(reply)
        if text is None:
            raise InputError(complaint)
        return text

    def _start(self) -> None:
        self._stop()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OMP_NUM_THREADS": "1"},
            start_new_session=True,  # it ends with its input, and not at Ctrl-C
        )

    def _stop(self) -> None:
        if self._process:
            with suppress(BrokenPipeError), self._process as process:
                process.kill()
            self._process.wait()
            self._process = None


def _serve() -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers would spend seconds on it
    replies, sys.stdout = sys.stdout, sys.stderr
    import psutil
    from transformers.utils.chat_template_utils import render_jinja_template

    with suppress(ValueError):  # a lower limit holds already, or the system has none
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + TEMPLATE_BYTES,) * 2)
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        seconds, template, chat = pickle.load(sys.stdin.buffer)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends the process
        try:
            messages, variables = pickle.loads(chat)  # it may hold a class that only the caller has
            ((text,), _) = render_jinja_template([messages], chat_template=template, **variables)
            if len(text) > MAX_RENDERED_CHARS:
                raise ValueError(f"it wrote more than the limit of {MAX_RENDERED_CHARS:,} characters")
            reply = json.dumps([text, None])
        except MemoryError:
            reply = json.dumps([None, f"it needs more than the limit of {TEMPLATE_BYTES // MIB} MiB"])
        except Exception as error:  # noqa: BLE001 - a template fails in any way
            reply = json.dumps([None, str(error)[:MAX_REASON]])
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(reply, file=replies, flush=True)


if __name__ == "__main__":
    _serve()
