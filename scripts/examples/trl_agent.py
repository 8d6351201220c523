"""An agent learns to use a tool, with GRPO in TRL. Volunteers generate every turn, and the tool runs here."""

import argparse
from typing import Any

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from pulse_p2p.integrations.trl import PulseCallback

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="Qwen/Qwen3-0.6B", help="one whose chat template has tools")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--home", default="trainer-home")
parser.add_argument("--listen")
options = parser.parse_args()

CODES = {"red": "3", "blue": "7"}


def lookup(colour: str) -> str:
    """Finds a colour's code.

    Args:
        colour: The colour.
    """
    return CODES[colour]


def reports_the_code(completions: list[list[dict[str, Any]]], code: list[str], **_: object) -> list[float]:
    lasts = (episode[-1] for episode in completions)
    return [
        float(last["role"] == "assistant" and right in last["content"])
        for last, right in zip(lasts, code, strict=True)
    ]


tasks = [{"prompt": [{"role": "user", "content": f"Look up {name}"}], "code": CODES[name]} for name in CODES]
config = GRPOConfig(
    "grpo-agent",
    max_steps=options.steps,
    learning_rate=1e-5,
    per_device_train_batch_size=16,
    num_generations=8,
    max_completion_length=400,
    bf16=True,  # so that the trainer computes with the weights that volunteers get
    use_cpu=not torch.cuda.is_available(),
    logging_steps=1,
    save_strategy="no",
    report_to="none",
)

swarm = PulseCallback(home=options.home, listen=options.listen)
trainer = GRPOTrainer(
    options.model,
    reports_the_code,
    config,
    Dataset.from_list(tasks),
    tools=[lookup],
    callbacks=[swarm],
    rollout_func=swarm.rollout_func,
)
trainer.train()
swarm.close()
