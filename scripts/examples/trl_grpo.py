"""GRPO in TRL, on volunteers' rollouts. It prints the command that volunteers run."""

import argparse
import re

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from pulse_p2p.integrations.trl import PulseCallback

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--seed", type=int, default=42)
parser.add_argument("--quantize", choices=["int8", "none"])
parser.add_argument("--fp32", action="store_true", help="for a CPU that is slow in bf16")
parser.add_argument("--home", default="trainer-home")
parser.add_argument("--listen")
parser.add_argument("--output", default="grpo-sums")
options = parser.parse_args()

sums = Dataset.from_list(
    [
        {"prompt": f"The sum of {left} and {right} is", "answer": str(left + right)}
        for left in range(2, 30)
        for right in range(2, 30)
    ]
)


def is_right(completions: list[str], answer: list[str], **_: object) -> list[float]:
    numbers = (re.findall(r"[0-9]+", text)[:1] for text in completions)
    return [float(found == [right]) for found, right in zip(numbers, answer, strict=True)]


config = GRPOConfig(
    options.output,
    max_steps=options.steps,
    seed=options.seed,
    learning_rate=1e-5,
    per_device_train_batch_size=32,
    num_generations=8,
    max_completion_length=5,
    bf16=not options.fp32,  # so that the trainer computes with the weights that volunteers get
    vllm_importance_sampling_correction=not options.fp32,
    use_cpu=not torch.cuda.is_available(),
    gradient_checkpointing=False,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
)

swarm = PulseCallback(home=options.home, listen=options.listen, quantize=options.quantize)
trainer = GRPOTrainer(
    options.model, is_right, config, sums, callbacks=[swarm], rollout_func=swarm.rollout_func
)
trainer.train()
trainer.save_state()
swarm.close()
