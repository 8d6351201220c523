"""Real GRPO runs, which are the input of every figure."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from pulse_p2p.demo.grpo import Grpo

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Run:
    """A *settled* run starts with each master weight somewhere within its bf16 rounding interval, as a long
    run leaves it. Otherwise weights released in bf16 all start at the centre, and at first few change.
    """

    model: str
    learning_rate: float
    steps: int
    master: bool = True  # keep fp32 weights between steps
    settled: bool = True

    def __str__(self) -> str:
        kind = "no master" if not self.master else "settled" if self.settled else "as released"
        return f"{self.model.partition('/')[2]}, {self.learning_rate:g}, {kind}"

    def masters(self) -> Iterator[Tensors]:
        """The live fp32 weights at the start and after each step."""
        trainer = Grpo(self.model, self.learning_rate, prompts=2, group=6)
        weights = {name: parameter.detach() for name, parameter in trainer.model.named_parameters()}
        generator = torch.Generator().manual_seed(0)
        for tensor in weights.values() if self.master and self.settled else ():
            # The low 16 bits of an fp32 are exactly where it lies between two bf16.
            offsets = torch.randint(-0x7FFF, 0x8000, tensor.shape, dtype=torch.int32, generator=generator)
            tensor.copy_(tensor.bfloat16()).view(torch.int32).add_(offsets * (tensor != 0))
        for step in range(self.steps + 1):
            if step:
                trainer.step()
            for tensor in () if self.master else weights.values():
                tensor.copy_(tensor.bfloat16())
            yield weights


MAIN = Run(SMOL, 3e-6, 16)


def cast(weights: Tensors, dtype: torch.dtype = torch.bfloat16) -> Tensors:
    return {name: tensor.to(dtype, copy=True) for name, tensor in weights.items()}


def copy_name(copy: int, name: str) -> str:
    """Copies of the embedding lose that name, or they would be found to be tied to each other."""
    return f"{copy}.{name.replace('embed', 'table')}"


def repeated(weights: Tensors, times: int) -> Tensors:
    """A larger model, made of real tensors in memory of their own."""
    return {copy_name(n, name): tensor.clone() for n in range(times) for name, tensor in weights.items()}


def last_step(work: Path) -> tuple[Tensors, Tensors]:
    """The main run's fp32 weights before and after its last step. It is trained once, and kept in `work`."""
    paths = {step: work / f"step_{step}.safetensors" for step in (MAIN.steps - 1, MAIN.steps)}
    if not all(path.exists() for path in paths.values()):
        for step, weights in enumerate(MAIN.masters()):
            if step in paths:
                save_file(weights, work / "saving")
                (work / "saving").rename(paths[step])
    old, new = (cast(load_file(path), torch.float32) for path in paths.values())
    return old, new
