"""A forked program cannot be told from a new one by what the other tests look at."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support import forks
from tests.support.nodes import LONG, eventually

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not forks.prefix(), reason="nothing is forked here")]

TELLS = """
import atexit, os, sys, tempfile, threading
print(sys.argv, os.getcwd(), sys.stdin.read(), os.environ["WORD"], tempfile.gettempdir())
atexit.register(print, "handler", file=sys.stderr)
sys.stdout.flush()
threading.Thread(target=lambda: threading.main_thread().join() or print("thread")).start()
"""


def python(code, *arguments, prefix=None):
    return [*(forks.prefix("torch") if prefix is None else prefix), sys.executable, "-c", code, *arguments]


@pytest.mark.parametrize("ending", ["", "sys.exit(3)", "sys.exit('why')", "os.kill(os.getpid(), 15)"])
def test_it_inherits_and_ends_as_a_new_one(tmp_path, ending):
    def run(prefix):
        environment = os.environ | {"WORD": "word", "TMPDIR": str(tmp_path)}
        code = TELLS + ending
        options = {"env": environment, "cwd": tmp_path, "input": b"typed", "capture_output": True}
        done = subprocess.run(python(code, "a b", prefix=prefix), **options)
        return done.returncode, done.stdout, done.stderr

    assert run(None) == run([])


@pytest.mark.parametrize(
    ("imports", "changed", "loaded"),
    [
        ("everything", {}, "torch numba huggingface_hub"),
        ("everything", {"NUMBA_BOUNDSCHECK": "1"}, ""),
        ("torch", {"NUMBA_BOUNDSCHECK": "1", "HF_HUB_OFFLINE": "1"}, "torch"),
        ("torch", {"OMP_NUM_THREADS": "7"}, ""),
    ],
)
def test_it_is_not_forked_with_a_variable_that_is_read_too_early(imports, changed, loaded):
    code = "import sys; print(*filter(sys.modules.get, ['torch', 'numba', 'huggingface_hub']))"
    command = python(code, prefix=forks.prefix(imports))
    assert subprocess.check_output(command, env=os.environ | changed, text=True) == f"{loaded}\n"


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 7), (signal.SIGKILL, -signal.SIGKILL)])
def test_signals_reach_it(number, status):
    code = "import signal, time; signal.signal(15, lambda *_: exit(7)); print(flush=True); time.sleep(600)"
    with subprocess.Popen(python(code), stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        program = psutil.Process(forks.real_pid(process))
        process.send_signal(number)
        assert process.wait(LONG) == status
        eventually(lambda: not program.is_running())
        eventually(lambda: forks.real_pid(process) == process.pid)  # for the next to have that number
