"""Makes a request from the arguments of `Publisher.generate`."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from pulse_p2p.errors import InputError
from pulse_p2p.limits import MAX_REQUEST_ROLLOUTS
from pulse_p2p.rollouts.api.bodies import Settings
from pulse_p2p.rollouts.api.fields import refusal
from pulse_p2p.rollouts.request import Chat, Prompt, Request
from pulse_p2p.text import plain


def make_request(prompts: Any, seed: Any, tools: Any, variables: Any, **settings: Any) -> Request:
    """Holds Python's arguments to the rules of the HTTP API."""
    seed, most = _plain(seed), _plain(settings.pop("max_tokens", None))
    try:
        lengths = [Settings(max_tokens=each).max_tokens for each in (most if _is_list(most) else [most])]
        body = Settings(**settings, seed=None if _is_list(seed) else seed)
    except ValidationError as error:
        raise refusal(error) from None
    listed = _listed(prompts)
    if (count := len(listed) * body.n) > MAX_REQUEST_ROLLOUTS:
        raise InputError(
            f"One call may ask for {MAX_REQUEST_ROLLOUTS:,} rollouts at most, not {count:,}. Split it up."
        )
    given = [_prompt(_plain(each)) for each in listed]
    if tools or variables:
        if not all(isinstance(prompt, Chat) for prompt in given):
            raise InputError("tools and chat_template_kwargs need every prompt to be chat messages.")
        if not (_is_list(tools or []) and isinstance(variables or {}, Mapping)):
            raise InputError("tools must be a list, and chat_template_kwargs a dict.")
        given = [
            Chat(p.messages, list(tools or ()), dict(variables or {})) for p in given if isinstance(p, Chat)
        ]
    if _is_list(most) and len(lengths) != len(given):
        raise InputError(f"max_tokens must be a whole number, or one for each of the {len(given)} prompts.")
    request = body.about(given, max_tokens=tuple(lengths) if _is_list(most) else lengths[0])
    if not _is_list(seed):
        return request
    if len(seed) != count or not all(map(_is_number, seed)):
        raise InputError(f"seed must be a whole number, or one for each of the {count} rollouts.")
    return replace(request, seed=tuple(map(operator.index, seed)))


def check_fixed(span_versions: bool, batch_size: int | None) -> None:
    if span_versions and batch_size is not None:
        raise InputError(
            "batch_size makes rollouts repeat exactly, and they cannot if an update may fall between any two"
            " tokens. Leave out either batch_size or span_versions."
        )


def _listed(given: Any) -> Sequence[Any]:
    """One prompt or several, not yet looked into."""
    if getattr(given, "ndim", 0) > 1:
        return given
    if not _is_list(given := _plain(given)):
        return [given]
    return [given] if given and (_is_number(given[0]) or isinstance(given[0], Mapping)) else given


def _prompt(given: Any) -> Prompt:
    if isinstance(given, str):
        try:
            given.encode()
        except UnicodeError:
            raise InputError("A prompt holds a lone surrogate, which is not text.") from None
        return given
    if _is_list(given) and all(map(_is_number, given)):
        return list(map(operator.index, given))
    if _is_list(given) and all(isinstance(each, Mapping) and "role" in each for each in given):
        return Chat([dict(message) for message in given])
    raise InputError(f"A prompt must be text, token ids or chat messages, not {plain(repr(given), 80)}.")


def _plain(value: Any) -> Any:
    """Tensors and arrays as lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _is_number(value: Any) -> bool:
    return hasattr(value, "__index__") and not getattr(value, "ndim", 0)
