"""Rotary frequencies, which no checkpoint holds: each volunteer works them out in fp32, from the config.

`model.bfloat16()` rounds the trainer's along with its weights, and it would then compute another model.
"""

import copy
import logging
from collections.abc import Iterator
from typing import Any

import torch

from pulse_p2p.text import plain

log = logging.getLogger(__name__)

_HALVES = (torch.bfloat16, torch.float16)


def mend(model: object, *, may_change: bool = True) -> str | None:
    """Gives rounded frequencies their exact values back. Returns a complaint if any stay rounded."""
    for path, module, name, owner in _buffers(model) if isinstance(model, torch.nn.Module) else ():
        held = module.get_buffer(name).cpu()
        if not any(torch.equal(held, held.to(half).to(held.dtype)) for half in _HALVES):
            continue
        exact = _exact(module, name, owner)
        if held.dtype not in _HALVES and (exact is None or torch.equal(held.float(), exact)):
            continue  # or else a second cast has widened it again
        if exact is None or not may_change:
            return (
                f"The model's rotary buffer {plain(path)} has been rounded to 16 bits, so volunteers would"
                " compute another model. Keep it in fp32 on every rank: load the model with"
                " from_pretrained(dtype=...), and do not cast it with .to() or .bfloat16()."
            )
        setattr(module, name, exact.to(module.get_buffer(name).device))
        log.warning(
            "The model's rotary buffer %s had been rounded to 16 bits. It is back in fp32, as volunteers have"
            " it. To avoid this, load the model with from_pretrained(dtype=...), and do not cast it.",
            plain(path),
        )
    return None


def _buffers(model: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module, str, Any]]:
    """Each one's full name, its module, its name there, and the transformers model that it is part of."""
    for path, buffer in list(model.named_buffers(remove_duplicate=False)):
        if path.endswith("inv_freq") and not buffer.is_meta:
            *steps, name = path.split(".")
            around = [model.get_submodule(".".join(steps[:depth])) for depth in range(len(steps), -1, -1)]
            if owner := next((each for each in around if hasattr(type(each), "_init_weights")), None):
                yield path, around[0], name, owner


def _exact(module: torch.nn.Module, name: str, owner: Any) -> torch.Tensor | None:
    """As `from_pretrained` fills it in, but in a copy of the module."""
    if next(module.parameters(), None) is not None:  # they would be drawn afresh
        return None
    blank = copy.copy(module)
    blank._buffers = {
        key: None
        if buffer is None
        else torch.full(buffer.shape, torch.nan, dtype=torch.float32, device="cpu")
        for key, buffer in module._buffers.items()
    }
    owner._init_weights(blank)
    exact = blank.get_buffer(name)
    return None if exact.isnan().any() else exact.float()
