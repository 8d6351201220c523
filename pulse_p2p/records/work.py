"""What an engine is asked to generate, and what it returns. Both are token ids, and never text."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import inf
from typing import Annotated

from pulse_p2p import limits
from pulse_p2p.errors import Malformed, PulseError
from pulse_p2p.records import blobs
from pulse_p2p.records.wire import Length

_Stop = Annotated[str, Length(limits.MAX_STOP_CHARS, 1)]


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # 0 for all
    end_tokens: Annotated[tuple[int, ...], Length(limits.MAX_END_TOKENS)] = ()
    stop: Annotated[tuple[_Stop, ...], Length(limits.MAX_STOPS)] = ()
    top_logprobs: int = 0
    scale_logprobs: bool = False  # divide the logits by the temperature before the log-softmax
    continues: bool = True  # the text carries on from the prompt's, which a chat's answer does not

    def __post_init__(self) -> None:
        in_range = self.max_tokens and 0 <= self.temperature < inf and 0 < self.top_p <= 1
        if not in_range or self.top_logprobs > limits.MAX_TOP_LOGPROBS:
            raise Malformed("a sampling setting is out of range")


@dataclass(frozen=True)
class Row:
    """One rollout to generate."""

    prompt: tuple[int, ...]
    seed: int
    sampling: Sampling
    drawn: int = 0  # tokens at the end of `prompt` that this rollout has drawn already

    def after(self, tokens: Sequence[int]) -> "Row":
        """What is left to do once it has drawn these."""
        if not tokens:
            return self
        sampling = replace(self.sampling, max_tokens=self.sampling.max_tokens - len(tokens))
        return Row((*self.prompt, *tokens), self.seed, sampling, self.drawn + len(tokens))

    def anew(self) -> "Row":
        """For an engine that cannot go on with a seed, and would use the same random numbers again."""
        if not self.drawn:
            return self
        return Row(self.prompt, derive_seed(self.seed, self.drawn), replace(self.sampling, continues=True))


@dataclass
class Part:
    """Further tokens of a row. An engine's parts are each of one version."""

    row: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    alternatives: list[list[tuple[int, float]]] = field(default_factory=list)  # for each token, if asked for
    last: bool = False
    version: int = 0
    reread: bool = False  # this version has read all earlier tokens again, so the old cache is gone

    def extend(self, more: "Part") -> None:
        self.tokens += more.tokens
        self.logprobs += more.logprobs
        self.alternatives += more.alternatives
        self.last = more.last


@dataclass(frozen=True)
class Failure:
    """A row has ended without its last token."""

    row: int
    error: PulseError


def derive_seed(*numbers: int) -> int:
    """Neighbouring inputs give unrelated seeds."""
    return int.from_bytes(blobs.hash_of(repr(numbers).encode())[:8], "little") >> 1
