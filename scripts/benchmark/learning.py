"""Runs the TRL example on two volunteers, kills and restarts one of them, and plots the reward."""

import contextlib
import runpy
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

import pulse_p2p
from benchmark import plots, table
from pulse_p2p.demo.process import NodeProcess

EXAMPLE = Path(__file__).parents[1] / "examples" / "trl_grpo.py"
LOOPBACK = "127.0.0.1:0"
_KILLED_AT, _RESTARTED_AT = 20, 30  # versions; version 1 is step 0
WINDOW = 10


def report(work: Path) -> None:
    with tempfile.TemporaryDirectory(dir=work) as folder, contextlib.ExitStack() as stack:
        with pulse_p2p.Publisher(f"{folder}/trainer", LOOPBACK) as unstarted:
            invite = unstarted.invite

        def start(name: str) -> NodeProcess:
            where = ["--home", f"{folder}/{name}", "--listen", LOOPBACK, "--name", name]
            node = NodeProcess(name, ["serve", invite, *where], {"OMP_NUM_THREADS": "1"})
            stack.callback(node.stop)
            return node

        steady, unlucky, away = start("A"), start("B"), []

        def disturb() -> None:
            away.append(unlucky.wait("serving", _KILLED_AT, 3600)["version"])
            time.sleep(0.3)  # into its batch
            unlucky.stop(kill=True)
            steady.wait("serving", _RESTARTED_AT, 3600)
            away.append(start("B").wait("serving", _RESTARTED_AT)["version"])

        threading.Thread(target=disturb, daemon=True).start()
        sys.argv = ["", "--home", f"{folder}/trainer", "--listen", LOOPBACK, "--output", f"{folder}/out"]
        sys.argv.append("--fp32")
        started = time.monotonic()
        with contextlib.redirect_stdout(sys.stderr):
            ran: dict[str, Any] = runpy.run_path(str(EXAMPLE))
        seconds = time.monotonic() - started
    rewards = [entry["reward"] for entry in ran["trainer"].state.log_history if "reward" in entry]
    made = sorted(f"{volunteer.name} {volunteer.rollouts}" for volunteer in ran["swarm"].publisher.volunteers)
    table.heading(
        "steps", f"reward, first {WINDOW}", f"last {WINDOW}", "rollouts by", "B away for steps", "time"
    )
    means = (f"{statistics.mean(part):.2f}" for part in (rewards[:WINDOW], rewards[-WINDOW:]))
    table.row(len(rewards), *means, ", ".join(made), f"{away[0]} to {away[1]}", f"{seconds / 60:.0f} min")
    _plot(rewards, away, work / "reward.svg")


def running_means(rewards: list[float]) -> list[float]:
    return [statistics.mean(rewards[max(step - WINDOW, 0) : step]) for step in range(1, len(rewards) + 1)]


def _plot(rewards: list[float], away: list[int], path: Path) -> None:
    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes, steps = figure.subplots(), range(1, len(rewards) + 1)
    axes.axvspan(*away, color="0.9", label="volunteer B is down")
    axes.plot(steps, rewards, ".", color="C0", alpha=0.5, label="each step")
    axes.plot(steps, running_means(rewards), color="C0", label=f"mean of the last {WINDOW}")
    axes.set(xlabel="step", ylabel="share of sums that are right", ylim=(0, 1.02))
    axes.set_title("GRPO in TRL on SmolLM2-135M, from two volunteers' rollouts")
    axes.legend(loc="lower right")
    plots.save(figure, path)
