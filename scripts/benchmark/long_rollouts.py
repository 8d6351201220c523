"""GRPO in TRL with the callback's defaults and rollouts of 200 tokens or more, in bf16 and on the 8-bit grid.

The reward is the share of a rollout's tokens that are among the vocabulary's first thousand, which are its
commonest. Every token counts towards it, so a small model learns it from few rollouts.

    python -m benchmark.long_rollouts [--model MODEL] [--steps N] [--quantize int8|none]
"""

import argparse
import contextlib
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from benchmark import table
from pulse_p2p.demo.process import NodeProcess
from pulse_p2p.integrations.trl import PulseCallback

MODEL, STEPS, GRIDS = "HuggingFaceTB/SmolLM2-360M-Instruct", 20, ("none", "int8")
_LOOPBACK = "127.0.0.1:0"
_LEAST_TOKENS, _MOST_TOKENS, _ROLLOUTS, _COMMON = 200, 208, 8, 1000
_AT_ONCE = 2  # rollouts in a backward pass, which keeps its activations to a quarter
_TOPICS = ("the sea", "a city", "music", "trains", "winter", "bread", "the moon", "a library")


def report(work: Path, model: str = MODEL, steps: int = STEPS, grids: tuple[str, ...] = GRIDS) -> None:
    runs = {grid: _train(work, model, steps, grid) for grid in grids}
    window = max(steps // 4, 1)
    table.heading(
        "weights",
        "tokens a rollout",
        "mean importance weight",
        "lowest to highest step",
        "gap, nats a token",
        f"reward, first {window}",
        f"last {window}",
        "time",
    )
    for grid, (log, seconds) in runs.items():
        weights, rewards = ([entry[key] for entry in log] for key in ("swarm/importance_weight", "reward"))
        table.row(
            "int8" if grid == "int8" else "bf16",
            f"{fmean(entry['completions/mean_length'] for entry in log):.0f}",
            f"{fmean(weights):.3f}",
            f"{min(weights):.3f} to {max(weights):.3f}",
            f"{fmean(entry['swarm/logprob_gap'] for entry in log):.3f}",
            f"{fmean(rewards[:window]):.3f}",
            f"{fmean(rewards[-window:]):.3f}",
            f"{seconds / 60:.1f} min",
        )


def plainness(completion_ids: list[list[int]], **_: object) -> list[float]:
    return [fmean(token < _COMMON for token in ids) for ids in completion_ids]


def _train(work: Path, model: str, steps: int, grid: str) -> tuple[list[dict[str, float]], float]:
    with tempfile.TemporaryDirectory(dir=work) as folder, contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        swarm = PulseCallback(f"{folder}/trainer", _LOOPBACK, quantize=grid)
        stack.callback(swarm.publisher.close, 0)
        # TRL has no setting for a least length.
        swarm.publisher.submit = partial(swarm.publisher.submit, min_tokens=_LEAST_TOKENS)  # type: ignore[method-assign]
        where = ["--home", f"{folder}/volunteer", "--listen", _LOOPBACK]
        stack.callback(NodeProcess("The volunteer", ["serve", swarm.invite, *where]).stop)
        config = GRPOConfig(
            f"{folder}/out",
            max_steps=steps,
            learning_rate=3e-5,
            lr_scheduler_type="constant",
            per_device_train_batch_size=_AT_ONCE,
            gradient_accumulation_steps=_ROLLOUTS // _AT_ONCE,
            num_generations=_ROLLOUTS,
            max_completion_length=_MOST_TOKENS,
            use_cpu=not torch.cuda.is_available(),
            gradient_checkpointing=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        prompts = Dataset.from_list(
            [{"prompt": f"Here is a long essay about {each}.\n\n"} for each in _TOPICS]
        )
        trainer = GRPOTrainer(
            model, plainness, config, prompts, callbacks=[swarm], rollout_func=swarm.rollout_func
        )
        started = time.monotonic()
        trainer.train()
        return [entry for entry in trainer.state.log_history if "reward" in entry], time.monotonic() - started


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--quantize", choices=GRIDS, help="by default, one run of each")
    options = parser.parse_args()
    chosen = (options.quantize,) if options.quantize else GRIDS
    report(Path(tempfile.gettempdir()), options.model, options.steps, chosen)
