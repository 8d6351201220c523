"""An engine's process: why it is said to have failed, and that it leaves nothing behind."""

import json
import os
import signal
import subprocess
import sys
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import pytest

from pulse_p2p.engines.servers.process import Process
from pulse_p2p.engines.servers.server import reason_in
from tests.support.nodes import LONG, eventually

pytestmark = pytest.mark.slow

HARMLESS = """\
An optional decoder did not import
Traceback (most recent call last):
  File "optional.py", line 1, in look
ModuleNotFoundError: No module named 'decoder'
"""
WORK = "(APIServer pid=1) INFO 01-01 00:00:00 [start.py:1] Loading\n" * 10
RANK = "(Worker_TP{} pid=2) ERROR 01-01 00:00:00 [rank.py:1] "
ECHOES = f"""\
{RANK.format(0)}RuntimeError: Connection closed by peer [127.0.0.1]:1234
(EngineCore pid=3) INFO 01-01 00:00:00 [ranks.py:1] Waiting for the ranks to exit
Exception: A rank failed. See stack trace for root cause.
Exception ignored in: <function Ring.__del__>
Traceback (most recent call last):
AttributeError: 'NoneType' object has no attribute 'close'
"""
OUT_OF_MEMORY = "".join(
    f"{RANK.format(1)}{line}\n"
    for line in (
        "KeyError: 'cached'",
        "",
        "While handling that:",
        "torch.OutOfMemoryError: The card is full.",
    )
)


@pytest.mark.parametrize(
    ("log", "end", "words"),
    [
        (HARMLESS + "ValueError: No room for the cache.\n", "exit 1", "ValueError: No room for the cache."),
        (
            HARMLESS + "main.py: error: unrecognized arguments: --x\n",
            "exit 2",
            "error: unrecognized arguments: --x",
        ),
        (HARMLESS + WORK + OUT_OF_MEMORY + ECHOES, "exit 1", "OutOfMemoryError: The card is full."),
        (
            "ERROR:    [Errno 98] address already in use\n",
            "exit 1",
            "ERROR:    [Errno 98] address already in use",
        ),
        (OUT_OF_MEMORY, "kill -9 $$", "OutOfMemoryError: The card is full."),
        (HARMLESS + WORK, "kill -9 $$", "it was ended by signal 9: Killed"),
        (HARMLESS + WORK + "Goodbye\n", "exit 3", "it exited with status 3 after the line 'Goodbye'"),
        (
            HARMLESS + "pydantic_core.ValidationError: 1 validation error for ModelConfig\n"
            "  Value error, The context is too long. [type=value_error, input_value=9]\n    See the manual\n",
            "exit 1",
            "ValidationError: 1 validation error for ModelConfig: The context is too long.",
        ),
        (
            "ValidationError: 2 validation errors for Cache\nsize\n  Input should be above 0 [type=above]\n",
            "exit 1",
            "ValidationError: 2 validation errors for Cache: size: Input should be above 0",
        ),
    ],
)
def test_a_failure_is_blamed_on_its_cause(tmp_path, log, end, words):
    process = Process(["/bin/sh", "-c", f'printf %s "$0"; {end}', log], lambda _: {}, tmp_path / "log")
    eventually(lambda: not process.is_running)
    process.stop()
    assert process.last_words() == words


@pytest.mark.parametrize(
    "reply",
    [
        {"error": {"message": "Too long.", "type": "BadRequestError", "param": None, "code": 400}},
        {"object": "error", "message": "Too long.", "code": 400},
        {"error": "Too long."},
        {"detail": [{"loc": ["body"], "msg": "Too long."}]},
    ],
)
def test_a_refusal_is_shown_as_its_words(reply):
    assert reason_in(json.dumps(reply)) == reason_in("Too long.") == "Too long."


UNTIDY = """
import json, multiprocessing, os, signal, socket, sys, tempfile, time
from multiprocessing import resource_tracker, shared_memory
signal.signal(signal.SIGTERM, signal.SIG_IGN)
resource_tracker.register = lambda *_: None
foreign, own = shared_memory.SharedMemory(sys.argv[1]), shared_memory.SharedMemory(create=True, size=100)
lock = multiprocessing.get_context("spawn").Lock()
socket.socket(socket.AF_UNIX).bind(address := os.path.join(tempfile.gettempdir(), "socket"))
if rank := os.fork():
    paths = [f"/dev/shm/{own.name}", f"/dev/shm/sem.{lock._semlock.name[1:]}", address, f"/proc/{rank}/cwd"]
    print(json.dumps(paths), flush=True)
time.sleep(600)
"""
NODE = """
import os, pathlib, sys
from pulse_p2p.engines.servers.process import Process
command = [sys.executable, "-c", *sys.argv[2:]]
process = Process(command, lambda _: dict(os.environ), pathlib.Path(sys.argv[1]))
sys.stdin.read()
process.stop()
"""


@pytest.mark.parametrize("is_killed", [False, True])
def test_an_untidy_engine_leaves_no_process_memory_or_socket(tmp_path, is_killed):
    log, foreign = tmp_path / "log", SharedMemory(create=True, size=100)
    command = [sys.executable, "-c", NODE, log, UNTIDY, foreign.name]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as node:
        paths = list(map(Path, json.loads(eventually(lambda: log.exists() and log.read_text()))))
        assert all(path.exists() for path in paths)
        os.kill(node.pid, signal.SIGKILL) if is_killed else node.communicate(timeout=LONG)
    eventually(lambda: not any(map(os.path.exists, [*paths, paths[2].parent])), 20)
    foreign.close()
    foreign.unlink()  # which raises if it is gone
