"""What an engine is asked to generate, and what it returns. Both are token ids, and never text."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from math import inf, isfinite
from typing import Annotated, Any

import numpy as np

from pulse_p2p import limits
from pulse_p2p.errors import Malformed, PulseError
from pulse_p2p.records import blobs
from pulse_p2p.records.wire import Array, Length, appended

_Stop = Annotated[str, Length(limits.MAX_STOP_CHARS, 1)]

# Settings that not every engine follows, each with the value that switches it off. A volunteer declares
# those that it does follow, by these names, as its *abilities*.
SETTINGS: dict[str, object] = {
    "min_p": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "min_tokens": 0,
    "logit_bias": (),
    "prompt_logprobs": None,
}
COUNTS_DRAWN = "counts drawn"  # a further ability: its penalties can tell a row's prompt from `Row.drawn`
ROUTED_EXPERTS = "routed_experts"  # another: it says which experts the model that it has loaded chooses
# So is the noise that its engine draws with. See `pulse_p2p.engines.drawing.noise`.
GUMBEL, MIRRORED_GUMBEL = NOISE_NAMES = "gumbel murmur3", "gumbel murmur3 mirrored"


@dataclass(frozen=True)
class Bias:
    token: int
    nats: float


@dataclass(frozen=True)
class Mixture:
    """The shape of a model's routing. A rollout's *experts* are the bytes of (positions, layers, top_k).

    A position is a token that the model has read, so the last one drawn is none. A dense layer has zeros.
    """

    layers: int
    top_k: int
    experts: int  # in a layer

    def __post_init__(self) -> None:
        if not (0 < self.layers * self.top_k <= limits.MAX_POSITION_EXPERTS and self.experts <= 1 << 16):
            raise Malformed("a model cannot have that many experts")

    @property
    def dtype(self) -> np.dtype:
        return np.dtype("u1" if self.experts <= 256 else "<u2")

    @property
    def position_bytes(self) -> int:
        return self.layers * self.top_k * self.dtype.itemsize

    def array(self, experts: bytes | bytearray) -> np.ndarray:
        return np.frombuffer(experts, self.dtype).reshape(-1, self.layers, self.top_k)

    def first_impossible(self, experts: bytes) -> int | None:
        """The position that names an expert twice, or one that the model lacks."""
        ranked = np.sort(self.array(experts))
        has_twice = (ranked[..., 1:] == ranked[..., :-1]).any(-1) & (ranked[..., -1] > 0)
        is_wrong = (has_twice | (ranked[..., -1] >= self.experts)).any(-1)
        return int(is_wrong.argmax()) if is_wrong.any() else None


@dataclass(frozen=True)
class Sampling:
    """The signatures of saved rollouts cover its bytes, so a field is only ever `appended`."""

    max_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # 0 for all
    end_tokens: Annotated[tuple[int, ...], Length(limits.MAX_END_TOKENS)] = ()
    stop: Annotated[tuple[_Stop, ...], Length(limits.MAX_STOPS)] = ()
    top_logprobs: int = 0
    scale_logprobs: bool = False  # divide the logits by the temperature before the log-softmax
    continues: bool = True  # the text carries on from the prompt's, which a chat's answer does not
    min_p: float = appended(0.0)
    repetition_penalty: float = appended(1.0)
    presence_penalty: float = appended(0.0)
    frequency_penalty: float = appended(0.0)
    min_tokens: int = appended(0)  # of the whole rollout, so `Row.drawn` counts towards it
    early_ends: Annotated[tuple[int, ...], Length(limits.MAX_END_TOKENS)] = appended(())  # barred until then
    logit_bias: Annotated[tuple[Bias, ...], Length(limits.MAX_LOGIT_BIAS)] = appended(())
    prompt_logprobs: int | None = appended(None)  # alternatives for each token of the prompt
    cache_salt: Annotated[bytes, Length(32)] = appended(b"")
    skip_special_tokens: bool = appended(True)  # in its text, where stop strings are looked for too
    routed_experts: Mixture | None = appended(None)  # the model's, if each position's experts are wanted

    def __post_init__(self) -> None:
        in_range = self.max_tokens and 0 <= self.temperature < inf and 0 < self.top_p <= 1
        in_range = in_range and 0 <= self.min_p <= 1 and 0 < self.repetition_penalty < inf
        shifts = [self.presence_penalty, self.frequency_penalty, *(bias.nats for bias in self.logit_bias)]
        ranked = max(self.top_logprobs, self.prompt_logprobs or 0)
        if not (in_range and all(map(isfinite, shifts))) or ranked > limits.MAX_TOP_LOGPROBS:
            raise Malformed("a sampling setting is out of range")

    @property
    def needs(self) -> frozenset[str]:
        """The abilities that it takes."""
        offs = SETTINGS | {ROUTED_EXPERTS: None}
        return frozenset(name for name, off in offs.items() if getattr(self, name) != off)

    @property
    def counts_tokens(self) -> bool:
        """Whether it matters which of a row's tokens it has drawn itself."""
        return bool(self.presence_penalty or self.frequency_penalty)


@dataclass(frozen=True)
class Row:
    """One rollout to generate."""

    prompt: tuple[int, ...]
    seed: int
    sampling: Sampling
    drawn: int = 0  # tokens at the end of `prompt` that this rollout has drawn already
    keeps_stop: bool = False  # in its text. That changes no token, so volunteers are not told.

    def after(self, tokens: Sequence[int]) -> "Row":
        """What is left to do once it has drawn these."""
        if not tokens:
            return self
        left = self.sampling.max_tokens - len(tokens)
        sampling = replace(self.sampling, max_tokens=left, prompt_logprobs=None)
        return Row((*self.prompt, *tokens), self.seed, sampling, self.drawn + len(tokens), self.keeps_stop)

    def anew(self) -> "Row":
        """For an engine that cannot go on with a seed, and would use the same random numbers again."""
        if not self.drawn:
            return self
        least = max(self.sampling.min_tokens - self.drawn, 0)
        sampling = replace(self.sampling, continues=True, min_tokens=least)
        return Row(self.prompt, derive_seed(self.seed, self.drawn), sampling)


SCORED = np.dtype([("token", "<u4"), ("logprob", "<f4")])
RANKED = np.dtype([("rank", "<u4"), ("logprob", "<f4")])  # rank 1 is the likeliest
_NOTHING = np.empty(0, SCORED)
_Scored = Annotated[np.ndarray, Array(8, lambda raw: np.frombuffer(raw, SCORED) if raw else _NOTHING)]
_Ranked = Annotated[np.ndarray, Array(8, lambda raw: np.frombuffer(raw, RANKED))]
Alternatives = list[list[tuple[int, float]]]  # the likeliest tokens at each place, with log-probabilities


def scored(tokens: Any, logprobs: Any, dtype: np.dtype = SCORED) -> np.ndarray:
    """Pairs two lists or arrays of one shape."""
    pairs = np.empty(np.shape(tokens), dtype)
    pairs[(dtype.names or ())[0]], pairs["logprob"] = tokens, logprobs
    return pairs


@dataclass(slots=True, eq=False)
class PromptScores:
    """For each token of a prompt but the first."""

    own: _Ranked = field(default_factory=lambda: np.empty(0, RANKED))
    others: _Scored = field(default_factory=lambda: _NOTHING)  # as a part's

    @property
    def logprobs(self) -> list[float]:
        return self.own["logprob"].tolist()

    @property
    def alternatives(self) -> Alternatives:
        return _by_place(self.others, len(self.own))

    def extend(self, own: np.ndarray, others: np.ndarray) -> None:
        self.own, self.others = _joined([self.own, own], RANKED), _joined([self.others, others], SCORED)


@dataclass(slots=True, eq=False)
class Part:
    """Further tokens of a row, all of one version. Its arrays may be shared, and are never written to."""

    row: int
    drawn: _Scored
    others: _Scored = field(default_factory=lambda: _NOTHING)  # equally many for each token, if asked for
    last: bool = False
    version: int = 0
    reread: bool = False  # this version has read all earlier tokens again, so the old cache is gone
    prompt: PromptScores | None = None  # with a row's first token, if asked for
    # If asked for: of the position that drew each token, and with a rollout's first token, of all its prompt.
    experts: bytes = appended(b"")

    @classmethod
    def of(
        cls,
        row: int,
        tokens: Iterable[int],
        logprobs: Iterable[float],
        alternatives: Iterable[Iterable[tuple[int, float]]] = (),
        **more: Any,
    ) -> "Part":
        others = [other for place in alternatives for other in place]
        drawn = np.array(list(zip(tokens, logprobs, strict=True)), SCORED)
        return cls(row, drawn, np.array(others, SCORED) if others else _NOTHING, **more)

    @classmethod
    def joined(cls, parts: Sequence["Part"]) -> "Part":
        """Of one row, in order."""
        first, drawn = parts[0], _joined([part.drawn for part in parts], SCORED)
        others = _joined([part.others for part in parts], SCORED) if len(first.others) else _NOTHING
        experts = b"".join([part.experts for part in parts])
        return cls(
            first.row, drawn, others, parts[-1].last, first.version, first.reread, first.prompt, experts
        )

    @property
    def tokens(self) -> list[int]:
        return self.drawn["token"].tolist()

    @property
    def logprobs(self) -> list[float]:
        return self.drawn["logprob"].tolist()

    @property
    def alternatives(self) -> Alternatives:
        return _by_place(self.others, len(self.drawn))


@dataclass(frozen=True)
class Failure:
    """A row has ended without its last token."""

    row: int
    error: PulseError


def derive_seed(*numbers: int) -> int:
    """Neighbouring inputs give unrelated seeds."""
    return int.from_bytes(blobs.hash_of(repr(numbers).encode())[:8], "little") >> 1


def _joined(arrays: list[np.ndarray], dtype: np.dtype) -> np.ndarray:
    """`np.concatenate` compares the fields of each array in Python, which takes ten times as long."""
    return np.frombuffer(b"".join([array.tobytes() for array in arrays]), dtype)


def _by_place(others: np.ndarray, count: int) -> Alternatives:
    return others.reshape(count, len(others) // max(count, 1)).tolist()
