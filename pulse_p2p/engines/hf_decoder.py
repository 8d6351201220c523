"""Runs a transformers model one token at a time."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch


class Decoder:
    """Holds the attention cache of one batch. It must not outlive the weights that filled it."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._cache: Any = None
        self._mask: torch.Tensor | None = None  # only if the prompts differ in length
        self._parameters = inspect.signature(model.forward).parameters
        # transformers 5 renamed the argument along the way.
        self._name = "cache" if "cache" in self._parameters else "past_key_values"

    def start(self, prompts: Sequence[tuple[int, ...]]) -> torch.Tensor:
        """The logits that follow each prompt. One that is repeated is read once."""
        places: dict[tuple[int, ...], int] = {}
        rows = [places.setdefault(prompt, len(places)) for prompt in prompts]
        longest, device = max(map(len, places)), self._model.device
        tokens = torch.tensor([(0,) * (longest - len(prompt)) + prompt for prompt in places], device=device)
        if any(len(prompt) < longest for prompt in places):
            self._mask = torch.tensor(
                [[0] * (longest - len(p)) + [1] * len(p) for p in places], device=device
            )
        logits = self._forward(tokens)
        if len(places) < len(rows):
            self.keep(rows)
        return logits[rows]

    def keep(self, rows: list[int]) -> None:
        """Goes on with these rows, in this order."""
        self._cache.reorder_cache(torch.tensor(rows, device=self._model.device))
        self._mask = None if self._mask is None else self._mask[rows]

    def next_logits(self, tokens: torch.Tensor) -> torch.Tensor:
        """`tokens` has a row for each sequence, with what has been added since the last call."""
        if self._mask is not None:
            self._mask = torch.cat([self._mask, torch.ones_like(tokens)], dim=1)
        return self._forward(tokens)

    def _forward(self, tokens: torch.Tensor) -> torch.Tensor:
        more = {self._name: self._cache}
        if self._mask is not None:
            more["attention_mask"] = self._mask
            if "position_ids" in self._parameters:
                more["position_ids"] = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        output = self._model(input_ids=tokens, use_cache=True, logits_to_keep=1, **more)
        self._cache = getattr(output, self._name)
        return output.logits[:, -1]


def logits_along(model: Any, prompt: Sequence[int], tokens: Sequence[int]) -> torch.Tensor:
    """The logits that each of `tokens` was drawn from, in one pass."""
    ids = torch.tensor([[*prompt, *tokens[:-1]]], device=model.device)
    return model(input_ids=ids, use_cache=False, logits_to_keep=len(tokens)).logits[0, -len(tokens) :]
