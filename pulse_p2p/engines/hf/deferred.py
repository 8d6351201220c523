"""A tensor that has a shape and no memory, and knows how its values are made.

transformers loads a model from such tensors as from any others. Whatever it does to them on the way, such as
fusing experts, is recorded, and is done again each time that the values are wanted.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

_ATEN = torch.ops.aten


class Deferred(torch.Tensor):
    make: Callable[[], torch.Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, make: Callable[[], torch.Tensor], like: torch.Tensor, device: Any = "cpu") -> "Deferred":
        self = cls._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=like.dtype, device=device)
        self.make = make
        return self

    @classmethod
    def __torch_dispatch__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """The values are made only in a forward pass, or when they meet a real tensor."""
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled():
            return _call(function, args, kwargs, lambda each: each.make())
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        others = [each for each in tensors if not isinstance(each, cls)]
        if function._schema.is_mutable and isinstance(args[0], cls):
            return args[0]  # some families initialise even weights that they have loaded
        if function is _ATEN.detach.default:
            return cls(args[0].make, args[0], args[0].device)
        if function is _ATEN.equal.default and not others and args[0].make is args[1].make:
            return True  # as transformers asks of tied weights
        if not all(each.is_meta for each in others) or torch.Tag.data_dependent_output in function.tags:
            return _call(function, args, kwargs, lambda each: each.make())
        likes = _call(function, args, kwargs | {"device": "meta"} if "device" in kwargs else kwargs, _like)
        if others:
            return likes
        make = partial(_call, function, args, kwargs, lambda each: each.make())
        device = kwargs.get("device") or tensors[0].device
        if isinstance(likes, torch.Tensor):
            return cls(make, likes, device)
        return [cls(partial(lambda n: make()[n], n), like, device) for n, like in enumerate(likes)]


def _like(tensor: Deferred) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _call(function: Any, args: Any, kwargs: Any, replace: Callable[[Deferred], torch.Tensor]) -> Any:
    args, kwargs = tree_map_only(Deferred, replace, (args, kwargs))
    return function(*args, **kwargs)
