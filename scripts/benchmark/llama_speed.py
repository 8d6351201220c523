"""llama.cpp through the swarm, against llama-batched-bench on the same build, shape and batch.

`scripts/check-llama.sh` builds both. The two take turns on one core, with the trainer on another.
"""

import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers

import pulse_p2p
from benchmark import table
from benchmark.converter import BUILD, converted
from benchmark.runs import SMOL
from pulse_p2p.demo.process import NodeProcess
from pulse_p2p.text import size

_LOOPBACK = "127.0.0.1:0"
_ROWS, _PROMPT, _ROUNDS = 32, 16, 3
_WIDE = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 8}
# Each with the tokens of a rollout.
_SHAPES: list[tuple[dict[str, int], int]] = [({}, 128), (_WIDE | {"num_hidden_layers": 10}, 16)]


def llama_build() -> dict[str, str]:
    """The variable that makes a node use it."""
    if not (BUILD / "fast" / "bin").exists():
        raise SystemExit("This needs an optimised llama.cpp. Run scripts/check-llama.sh first.")
    return {"LLAMA_CPP_LIB_PATH": str(BUILD / "fast" / "bin")}


def report(work: Path) -> None:
    transformers.logging.disable_progress_bar()
    table.heading("model in bf16", "tokens", "llama-batched-bench", "through the swarm", "of the benchmark's")
    for shape, length in _SHAPES:
        config = transformers.AutoConfig.from_pretrained(SMOL, **shape)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        with tempfile.TemporaryDirectory(dir=work) as folder:
            own, through = _rates(model, Path(folder), length)
        rates = (f"{each:.1f}" for each in (own, through))
        table.row(size(2 * model.num_parameters()), length, *rates, f"**{through / own:.0%}**")


def _rates(model: Any, folder: Path, length: int) -> tuple[float, float]:
    """Tokens drawn a second, with the time for their prompts. Each is a median."""
    model.save_pretrained(folder / "model")
    file = converted(folder / "model", model, "MOSTLY_Q8_0")
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    pinned, own, through = ["taskset", "-c", str(max(os.sched_getaffinity(0)))], [], []
    with pulse_p2p.Publisher(
        folder / "trainer", _LOOPBACK, files=tokenizer, quantize="int8", audit=0
    ) as publisher:
        publisher.publish(model)
        arguments = ["serve", publisher.invite, "--home", f"{folder}/v", "--listen", _LOOPBACK]
        environment = llama_build() | {"OMP_NUM_THREADS": "1"}
        node = NodeProcess("volunteer", [*arguments, "--engine", "llama.cpp"], environment, pinned)
        try:
            node.wait("serving", 1, 1200)
            publisher.generate([1, 2, 3], n=_ROWS, max_tokens=2)
            prompts = [[*range(100 * row, 100 * row + _PROMPT)] for row in range(1, _ROWS + 1)]
            for _ in range(_ROUNDS):
                own.append(_bench(pinned, file, length))
                began = time.monotonic()
                # The first token comes with the prompt.
                rollouts = publisher.generate(prompts, max_tokens=length + 1, ignore_eos=True)
                through.append(sum(len(each.token_ids) - 1 for each in rollouts) / (time.monotonic() - began))
        finally:
            node.stop()
    return statistics.median(own), statistics.median(through)


def _bench(prefix: list[str], model: Path, length: int) -> float:
    sizes = {"-c": _ROWS * 256, "-npp": _PROMPT, "-ntg": length, "-npl": _ROWS, "-t": 1, "-tb": 1}
    command = [*prefix, f"{BUILD}/fast/bin/llama-batched-bench", "-m", str(model), "--output-format", "jsonl"]
    command += [str(word) for pair in sizes.items() for word in pair]
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    return _ROWS * length / json.loads(next(line for line in lines if line.startswith("{")))["t"]
