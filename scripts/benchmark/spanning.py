"""Runs the torch example with rollouts of uneven length, with and without `span_versions`."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmark import table
from pulse_p2p.demo.process import NodeProcess

_EXAMPLE = Path(__file__).parents[1] / "examples" / "torch_loop.py"
_LOOPBACK = "127.0.0.1:0"
_STEPS, _TOKENS, _WINDOW = 20, 192, 10
_ONE_THREAD = {"OMP_NUM_THREADS": "1"}


def report(work: Path) -> None:
    table.heading("`span_versions`", "steps", "time", f"reward, first {_WINDOW}", f"last {_WINDOW}")
    for flags in [], ["--span-versions"]:
        with tempfile.TemporaryDirectory(dir=work) as folder:
            seconds, rewards = _train(folder, flags)
        means = (f"{statistics.mean(part):.2f}" for part in (rewards[:_WINDOW], rewards[-_WINDOW:]))
        table.row("on" if flags else "off", len(rewards), f"**{seconds:.0f} s**", *means)


def _train(folder: str, flags: list[str]) -> tuple[float, list[float]]:
    """The time runs from when the volunteer serves."""
    command = [sys.executable, str(_EXAMPLE), "--steps", str(_STEPS), "--max-tokens", str(_TOKENS), *flags]
    command += ["--home", f"{folder}/trainer", "--listen", _LOOPBACK]
    with ExitStack() as stack:
        trainer = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | _ONE_THREAD)
        stack.enter_context(trainer)
        stack.callback(trainer.terminate)
        assert trainer.stdout
        where = ["--home", f"{folder}/volunteer", "--listen", _LOOPBACK]
        invite = trainer.stdout.readline().split()[-1]
        stack.callback((volunteer := NodeProcess("volunteer", ["serve", invite, *where], _ONE_THREAD)).stop)
        volunteer.wait("serving")
        started = time.monotonic()
        rewards = [float(re.findall(r"reward ([\d.]+)", trainer.stdout.readline())[0]) for _ in range(_STEPS)]
        return time.monotonic() - started, rewards
