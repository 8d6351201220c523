"""What `Publisher.generate` takes and returns."""

import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import ValidationError

from pulse_p2p.errors import InputError
from pulse_p2p.limits import MAX_REQUEST_ROLLOUTS
from pulse_p2p.records.work import Bias, Row, Sampling
from pulse_p2p.rollouts.api.bodies import Settings
from pulse_p2p.rollouts.api.fields import refusal
from pulse_p2p.rollouts.receipts import Receipt
from pulse_p2p.rollouts.request import Chat, Prompt, Request
from pulse_p2p.text import plain


@dataclass(frozen=True)
class Rollout:
    text: str  # decoded by the trainer, without the end token or the stop string
    prompt_ids: list[int]
    token_ids: list[int]  # with the end token, if one was drawn
    logprobs: list[float]  # one for each of `token_ids`
    finish_reason: str  # "stop" or "length"
    version: int  # of the weights that drew it; with `span_versions`, the oldest of them
    step: int | None  # the trainer's step at that version
    line: int  # goes up each time that training goes back to an earlier step
    superseded: bool  # training has gone back since that version
    volunteer: str  # the peer id of the one that finished it
    audited: bool  # the trainer has recomputed `logprobs`, and replayed the tokens if it can
    token_versions: list[int] = field(default_factory=list)  # one for each of `token_ids`
    id: int = field(default=0, compare=False)  # by which a `banned` event names it
    seed: int = 0
    # What a replay needs, in types that JSON has.
    sampling: dict[str, Any] = field(default_factory=dict, repr=False)
    stretches: list[dict[str, Any]] = field(default_factory=list, repr=False)
    signatures: list[dict[str, Any]] = field(default_factory=list, repr=False)

    @property
    def policy_version(self) -> int:
        """`version`, by its name in the HTTP API."""
        return self.version

    def row(self) -> Row:
        """As volunteers were given it."""
        given: dict[str, Any] = {k: tuple(v) if _is_list(v) else v for k, v in self.sampling.items()}
        given["logit_bias"] = tuple(Bias(**bias) for bias in given["logit_bias"])
        given["cache_salt"] = bytes.fromhex(given["cache_salt"])
        return Row(tuple(self.prompt_ids), self.seed, Sampling(**given))

    def tokens_by_volunteer(self) -> dict[str, int]:
        counts = Counter[str]()
        for signed, stop in self._stints():
            counts[signed["volunteer"]] += stop - signed["start"]
        return dict(counts)

    def check_signatures(self) -> list[bool]:
        """For each of `signatures`, whether that volunteer has signed exactly its part of this rollout."""
        if not self.signatures or self.signatures[0]["start"]:  # some tokens would go unchecked
            return [False] * max(len(self.signatures), 1)
        found = []
        for signed, stop in self._stints():
            receipt, own = (
                Receipt(self.row().after(self.token_ids[: signed["start"]])),
                slice(signed["start"], stop),
            )
            receipt.add(self.token_ids[own], self.logprobs[own], self.token_versions[own])
            found.append(receipt.is_signed(signed["volunteer"], bytes.fromhex(signed["signature"] or "")))
        return found

    def _stints(self) -> list[tuple[dict[str, Any], int]]:
        stops = [*(signed["start"] for signed in self.signatures[1:]), len(self.token_ids)]
        return list(zip(self.signatures, stops, strict=False))


@dataclass(frozen=True)
class VolunteerInfo:
    id: str
    name: str
    connected: bool
    version: int
    tokens_per_second: float | None  # as the trainer measures it; None before its first batch
    rollouts: int  # since this publisher started
    set_aside: str | None  # why it is banned
    tokens: int = 0  # that were accepted, over the life of the swarm
    approved: bool = False
    waits: str | None = None  # why it gets no work, although it is not banned
    replays: bool = False  # whether its tokens can be replayed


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
