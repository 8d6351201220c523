"""What the 8-bit grid costs in learning: the TRL example in bf16 and on it, from equal seeds.

On the grid llama.cpp draws the rollouts. See `benchmark.llama_speed` for its build.

Each run's log is kept in the work folder, so an interrupted benchmark goes on where it was.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import pulse_p2p
from benchmark import table
from benchmark.learning import EXAMPLE, LOOPBACK, WINDOW
from benchmark.llama_speed import llama_build
from pulse_p2p.demo.process import NodeProcess
from pulse_p2p.text import size

_STEPS, _SEEDS = 40, (1, 2, 3)
_KINDS = ("bf16", "int8")
_PREFIX = (sys.executable, "-m", "benchmark.soft_bf16")


def report(work: Path) -> None:
    table.heading(
        "weights", "seed", f"reward, first {WINDOW}", f"last {WINDOW}", "all", "gap, nats a token", "patch"
    )
    for seed in _SEEDS:
        for kind in _KINDS:
            if not (path := work / f"learning-{kind}-{seed}.json").exists():
                _train(kind, seed, path)
            log = [entry for entry in json.loads(path.read_text())["log_history"] if "reward" in entry]
            rewards = [entry["reward"] for entry in log]
            means = (
                f"{statistics.mean(part):.2f}" for part in (rewards[:WINDOW], rewards[-WINDOW:], rewards)
            )
            patch = size(statistics.mean(entry["swarm/patch_bytes"] for entry in log[1:]))
            table.row(
                kind, seed, *means, f"{statistics.mean(each['swarm/logprob_gap'] for each in log):.3f}", patch
            )


def _train(kind: str, seed: int, log: Path) -> None:
    with tempfile.TemporaryDirectory(dir=log.parent) as folder:
        with pulse_p2p.Publisher(f"{folder}/trainer", LOOPBACK) as unstarted:
            invite = unstarted.invite
        where = ["--home", f"{folder}/volunteer", "--listen", LOOPBACK]
        where += ["--engine", "llama.cpp" if kind == "int8" else "transformers"]
        node = NodeProcess(
            "volunteer", ["serve", invite, *where], {"OMP_NUM_THREADS": "1"} | llama_build(), _PREFIX
        )
        options = {"home": f"{folder}/trainer", "listen": LOOPBACK, "output": folder}
        options |= {"steps": str(_STEPS), "seed": str(seed), "quantize": "int8" if kind == "int8" else "none"}
        try:
            given = (f"--{name}={value}" for name, value in options.items())
            subprocess.run([*_PREFIX, sys.executable, EXAMPLE, *given], stdout=sys.stderr, check=True)
        finally:
            node.stop()
        Path(folder, "trainer_state.json").rename(log)
