"""While it loads a model, transformers changes settings of the whole process. A trainer must not notice."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_LOADING = threading.Lock()


@contextmanager
def loading_alone(*, is_unnoticed: bool) -> Iterator[None]:
    """If it `is_unnoticed`, a few small tensors may come out in fp32, where a plain load rounds them."""
    from transformers import initialization, logging, modeling_utils
    from transformers.integrations import deepspeed

    loader = threading.current_thread()
    with _LOADING, ExitStack() as stack:

        def swap(owner: Any, name: str, value: Any) -> None:
            stack.callback(setattr, owner, name, vars(owner)[name])
            setattr(owner, name, value)

        def on_this_thread(owner: Any, name: str, own: Callable[..., Any]) -> None:
            shared = vars(owner)[name]

            def either(*given: Any, **named: Any) -> Any:
                return (own if threading.current_thread() is loader else shared)(*given, **named)

            swap(owner, name, either)

        swap(deepspeed, "_hf_deepspeed_config_weak_ref", None)  # ZeRO-3 would spread it over the ranks
        swap(logging, "_tqdm_active", False)
        if is_unnoticed:
            on_this_thread(modeling_utils, "local_torch_dtype", _Making)  # in place of torch's default dtype
            on_this_thread(initialization, "no_tie_weights", nullcontext)
        yield


class _Making(TorchFunctionMode):
    """Gives new tensors a dtype."""

    def __init__(self, dtype: torch.dtype, *_: object) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (torch.empty, torch.zeros, torch.ones, torch.randn) and kwargs.get("dtype") is None:
            kwargs = kwargs | {"dtype": self._dtype}
        return function(*args, **kwargs)
