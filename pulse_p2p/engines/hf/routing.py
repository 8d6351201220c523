"""Watches and steers the routers of a mixture of experts, whatever its family.

Families differ in how they score experts, but each chooses with `topk`, inside the module that has the
`experts`. So those calls are handed to a *tap*, and the family's own code does the rest.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from pulse_p2p.engines.model_config import mixture_of

# Gets the layer, the scores and their top k. Returns the indices to take in place of those.
Tap = Callable[[int, torch.Tensor, torch.Tensor], torch.Tensor]

_LAYER = re.compile(r"(?:^|\.)(\d+)(?:\.|$)")
_tap: ContextVar[Tap | None] = ContextVar("tap", default=None)  # the audit has passes in several greenlets


class Routers:
    def __init__(self, model: Any) -> None:
        self.mixture = mixture_of(model.config.get_text_config())
        blocks = (
            (_LAYER.search(name), module)
            for name, module in model.named_modules()
            if self.mixture and "experts" in module._modules
        )
        self.blocks = {int(layer[1]): module for layer, module in blocks if layer}

    @property
    def is_tapped(self) -> bool:
        return _tap.get() is not None

    def is_choice(self, scores: torch.Tensor, top: torch.Tensor) -> bool:
        """Of experts, rather than of groups of them."""
        assert self.mixture
        return (scores.shape[1:], top.shape[1:]) == ((self.mixture.experts,), (self.mixture.top_k,))

    @contextmanager
    def tapped(self, tap: Tap) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(_tap.reset, _tap.set(tap))
            for layer, block in self.blocks.items():
                mode = _Tapping(tap, layer)
                stack.enter_context(block.register_forward_pre_hook(mode.begin))
                stack.enter_context(block.register_forward_hook(mode.end, always_call=True))
                stack.callback(mode.end)
            yield

    @contextmanager
    def noting(self, positions: int) -> Iterator[np.ndarray]:
        """Around passes over that many tokens. Their experts are in the array once it ends."""
        if not (mixture := self.mixture) or not self.blocks or max(self.blocks) >= mixture.layers:
            raise NotImplementedError("its experts are not where they are looked for")
        chosen = defaultdict[int, list[torch.Tensor]](list)
        found = np.zeros((positions, mixture.layers, mixture.top_k), mixture.dtype)
        with self.tapped(partial(self._note, chosen)):
            yield found
        if any(sum(map(len, chosen[layer])) != positions for layer in self.blocks):
            raise NotImplementedError("its routers choose in their own way")
        layers = torch.stack([torch.cat(chosen[layer]) for layer in self.blocks], 1)
        found[:, list(self.blocks)] = layers.numpy(force=True)

    def _note(
        self, chosen: dict[int, list[torch.Tensor]], layer: int, scores: torch.Tensor, top: torch.Tensor
    ) -> torch.Tensor:
        if self.is_choice(scores, top):
            chosen[layer].append(top)
        return top


class _Tapping(TorchFunctionMode):
    def __init__(self, tap: Tap, layer: int) -> None:
        super().__init__()
        self._tap, self._layer, self._is_on = tap, layer, False

    def begin(self, *_: object) -> None:
        if _tap.get() is self._tap:
            self._is_on = bool(self.__enter__())

    def end(self, *_: object) -> None:
        if _tap.get() is self._tap and self._is_on:
            self._is_on = False
            self.__exit__(None, None, None)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found = function(*args, **kwargs or {})
        if function not in (torch.topk, torch.Tensor.topk):
            return found
        indices = self._tap(self._layer, args[0], found.indices)
        return found if indices is found.indices else type(found)((args[0].gather(-1, indices), indices))
