"""A small GRPO run that a CPU can do: the model is rewarded for adding two numbers."""

import math
import re
from collections.abc import Callable
from random import Random
from typing import Any

import torch
import transformers

from pulse_p2p.checkpoints.checkpoint import locate
from pulse_p2p.engines.hf.decoder import Decoder
from pulse_p2p.errors import BadCheckpoint
from pulse_p2p.text import plain

_ANSWER_TOKENS = 6
_PADDING = -100  # what cross_entropy ignores

Generate = Callable[[list[int], int, int], list[list[int]]]  # from a prompt, how many and how long


class Grpo:
    """fp32 master weights and AdamW. Each step is on policy, so GRPO's ratio is 1 and needs no clip."""

    def __init__(
        self, model: str, learning_rate: float, *, prompts: int = 1, group: int = 8, seed: int = 0
    ) -> None:
        transformers.logging.disable_progress_bar()
        folder = locate(model)
        try:
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
            self.model: Any = transformers.AutoModelForCausalLM.from_pretrained(
                folder, dtype=torch.float32, use_safetensors=True
            )
        except (OSError, ValueError) as error:
            raise BadCheckpoint(
                f"{model} is not a causal language model with a tokenizer: {plain(error, 200)}"
            ) from None
        self._optimizer = torch.optim.AdamW(
            self.model.parameters(), learning_rate, betas=(0.9, 0.99), weight_decay=0.0, fused=True
        )
        self._prompts, self._group = prompts, group
        self._random, self._generator = Random(seed), torch.Generator().manual_seed(seed)

    def step(self, generate: Generate | None = None) -> float:
        """Takes one optimizer step, and returns the mean reward. Without `generate`, it samples by itself."""
        mean = 0.0
        for _ in range(self._prompts):
            left, right = self._random.randrange(10, 60), self._random.randrange(10, 60)
            prompt = self.tokenizer(f"The sum of {left} and {right} is")["input_ids"]
            drawn = (
                generate(prompt, self._group, _ANSWER_TOKENS) if generate else self._sample(prompt).tolist()
            )
            answers = torch.tensor([ids + [_PADDING] * (_ANSWER_TOKENS - len(ids)) for ids in drawn])
            rewards = torch.tensor(
                [_reward(text, left + right) for text in self.tokenizer.batch_decode(drawn)]
            )
            advantages = (rewards - rewards.mean()) / rewards.std().clamp(min=1e-4)
            rows = torch.cat([torch.tensor([prompt] * self._group), answers[:, :-1].clamp(min=0)], dim=1)
            logits = self.model(input_ids=rows, logits_to_keep=_ANSWER_TOKENS, use_cache=False).logits
            surprise = torch.nn.functional.cross_entropy(logits.transpose(1, 2), answers, reduction="none")
            (advantages @ surprise.mean(dim=1) / (self._group * self._prompts)).backward()
            mean += float(rewards.mean()) / self._prompts
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return mean

    @torch.no_grad()
    def _sample(self, prompt: list[int]) -> torch.Tensor:
        inputs, decoder, drawn = torch.tensor([prompt] * self._group), Decoder(self.model), []
        for _ in range(_ANSWER_TOKENS):
            inputs = torch.multinomial(decoder.next_logits(inputs).softmax(-1), 1, generator=self._generator)
            drawn.append(inputs)
        return torch.cat(drawn, dim=1)


def _reward(text: str, truth: int) -> float:
    """1 if the first number is right, and less the further off it is."""
    number = re.search(r"[0-9]{1,6}", text)
    return math.exp(-abs(int(number[0]) - truth) / 20) if number else 0.0
