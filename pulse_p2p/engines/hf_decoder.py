"""Runs a transformers model one token at a time."""

import inspect
from typing import Any

import torch


class Decoder:
    """Holds the attention cache of one batch. It must not outlive the weights that filled it."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._cache: Any = None
        # transformers 5 renamed the argument along the way.
        self._name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    def next_logits(self, tokens: torch.Tensor) -> torch.Tensor:
        """`tokens` has a row for each sequence, with what has been added since the last call."""
        output = self._model(input_ids=tokens, use_cache=True, logits_to_keep=1, **{self._name: self._cache})
        self._cache = getattr(output, self._name)
        return output.logits[:, -1]
