"""What an engine is asked to generate, and what it returns. Both are token ids, and never text."""

from dataclasses import dataclass, field
from math import inf
from typing import Annotated

from pulse_p2p import limits
from pulse_p2p.errors import Malformed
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


@dataclass
class Part:
    """Further tokens of a row."""

    row: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    alternatives: list[list[tuple[int, float]]] = field(default_factory=list)  # for each token, if asked for
    last: bool = False

    def extend(self, more: "Part") -> None:
        self.tokens += more.tokens
        self.logprobs += more.logprobs
        self.alternatives += more.alternatives
        self.last = more.last


def derive_seed(*numbers: int) -> int:
    """Neighbouring inputs give unrelated seeds."""
    return int.from_bytes(blobs.hash_of(repr(numbers).encode())[:8], "little") >> 1
