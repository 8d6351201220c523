"""A running engine, as its HTTP routes. A subclass says what they are called, and nothing else."""

import json
import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar

import httpx2
import numpy as np

from pulse_p2p.engines.cards import Card
from pulse_p2p.engines.drawing.sampling import NOT_FINITE
from pulse_p2p.engines.model_config import ModelConfig
from pulse_p2p.engines.servers.arguments import Arguments
from pulse_p2p.engines.servers.ranks import Ranks
from pulse_p2p.engines.servers.workspace import Workspace
from pulse_p2p.errors import EngineError
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.records.work import Part, PromptScores, Row, Sampling
from pulse_p2p.text import plain

# Guesses. The longer one is for whatever reads all weights, perhaps from a slow disk.
CALL_SECONDS, LONG_CALL_SECONDS = 120, 1800
QUANTISING = "--quantization", "-q", "--quantization-config", "--torchao-config"
SPECULATES = "speculative decoding does not draw the tokens that a rollout's seed calls for"
TOKENS_AT_ONCE = 8  # in one event of a stream, which spares both ends; a guess


class NotFinite(EngineError):
    pass


def part_of(row: Row, token: int, logprob: float | None, others: list[tuple[int, float | None]]) -> Part:
    """A server writes None for what is not finite, and may round to above 0."""
    if logprob is None or not math.isfinite(logprob):
        raise NotFinite(NOT_FINITE)
    top = [(other, -math.inf if value is None else min(value, 0.0)) for other, value in others]
    top.sort(key=lambda other: -other[1])
    return Part.of(0, [token], [min(logprob, 0.0)], [top[: row.sampling.top_logprobs]])


class Server(Ranks):
    title: ClassVar[str]
    package: ClassVar[str]
    release: ClassVar[str]  # that `scripts/check-engines.sh` runs
    reserved: ClassVar[frozenset[str]]  # flags that are not the user's to give
    speculative: ClassVar[tuple[str, ...]] = ()  # flags that switch on speculative decoding
    context_flags: ClassVar[tuple[str, ...]] = ()
    splitting: ClassVar[tuple[tuple[str, ...], ...]] = ()  # the names of each flag that multiplies its cards
    on_cpu: ClassVar[tuple[str, ...]] = ()
    modest: ClassVar[tuple[str, ...]] = ()  # for the demo, where it shares a machine and should start soon
    environment: ClassVar[dict[str, str]]
    generate_route: ClassVar[str]
    keeps_streams: ClassVar[bool] = False  # through an update; see `hold`, `label` and `version_at`
    # The node sees to these itself. A subclass adds those that mean to its engine what they mean to vLLM.
    abilities: ClassVar[frozenset[str]] = frozenset()
    context: int  # the most tokens that a request may come to

    def __init__(self, workspace: Workspace, port: int) -> None:
        self.workspace, self.port = workspace, port
        self.noise: str | None = None  # that it has been seen to draw with
        self.has_experts = False  # it reports them; see `experts`
        self.client_options: dict[str, Any] = {
            "base_url": f"http://127.0.0.1:{port}",
            "headers": {"Authorization": f"Bearer {workspace.key}"},
            "trust_env": False,  # no proxies
            "verify": False,  # there is no TLS, and loading certificates is slow
        }

    def call(
        self, route: str, body: dict[str, Any] | None = None, seconds: float = CALL_SECONDS, **query: object
    ) -> Any:
        """A POST, or without a body a GET. A failure raises, also if it is inside a reply of 200."""
        try:
            with httpx2.Client(**self.client_options, timeout=seconds) as client:
                parameters = {name: str(value) for name, value in query.items()}
                reply = client.request("GET" if body is None else "POST", route, json=body, params=parameters)
            content = reply.json() if "json" in reply.headers.get("content-type", "") else {}
        except (httpx2.HTTPError, ValueError) as error:
            raise EngineError(f"{route} failed with {plain(repr(error), 200)}") from None
        if reply.is_error or content.get("success") is False or content.get("error"):
            raise EngineError(f"{route} answered {reply.status_code} {reason_in(reply.text)}")
        return content

    def is_up(self) -> bool:
        try:
            self.call("/health")
        except EngineError:
            return False
        return True

    def variables(self, scratch: Path) -> dict[str, str]:
        """For its environment. `scratch` is a folder that lasts as long as its process."""
        return self.environment

    @classmethod
    def defaults(cls, info: VersionInfo, cards: Sequence[Card], given: Arguments) -> list[str]:
        """Flags that suit this model and these cards, except those that the user has given."""
        return []

    @abstractmethod
    def command(self, dtype: str, extra: list[str]) -> list[str]:
        """What follows `python`."""

    @abstractmethod
    def meet(self) -> None:
        """Learns `ranks` and `context`, which are known only once it is up. Raises at unusable settings."""

    @contextmanager
    def emptied(self) -> Iterator[None]:
        self.pause()
        yield
        self.resume()

    def hold(self) -> AbstractContextManager[None]:
        """Stops all requests between two tokens, and keeps their caches. Without an error, they go on."""
        raise NotImplementedError

    def label(self, version: int) -> None:  # only a server that keeps streams needs it
        """Tells it which version it has, while no request runs."""

    def version_at(self, event: Any, place: int) -> int:
        """The label under which a token of this event was drawn. `place` counts from the stream's first."""
        raise NotImplementedError

    @abstractmethod
    def scale_logprobs(self, is_scaled: bool) -> None:
        """Both engines have one setting for all requests, which the plug-in changes."""

    def steady_noise(self, *, is_sparse: bool) -> bool:
        """Makes a token's noise independent of the rest of the batch, and says whether it is."""
        return True

    def refusal(self, sampling: Sampling, *, is_sparse: bool) -> str | None:
        """What it cannot do of this."""
        return None

    @abstractmethod
    def request(self, row: Row, salt: str) -> dict[str, Any]:
        """The body that streams a rollout. Requests share a prefix cache only if they have the same salt."""

    def scoring(self, row: Row, salt: str) -> dict[str, Any]:
        """With the ability `prompt_logprobs`, the body that gets them in one reply."""
        raise NotImplementedError

    def scores(self, row: Row, reply: Any) -> PromptScores:
        raise NotImplementedError

    @abstractmethod
    def read(self, event: Any, row: Row) -> Iterator[Part]:
        """Each new token in an event of that stream, as `part_of` makes it."""

    def experts(self, event: Any) -> np.ndarray:
        """With `has_experts`: of the positions that it has read since the event before."""
        raise NotImplementedError

    @abstractmethod
    def is_full(self, event: Any) -> bool:
        """Whether the event says that the rollout has ended for its length."""


def is_quantised(info: VersionInfo, given: Arguments) -> bool:
    return given.has(*QUANTISING) or "quantization_config" in json.loads(ModelConfig.of(info).file)


def reason_in(reply: str) -> str:
    """The words in a failure's body, which engines and their web framework each nest in their own way."""
    reason: Any = reply
    with suppress(ValueError):
        reason = json.loads(reply)
    while isinstance(reason, dict | list):
        if isinstance(reason, list):
            reason = reason[0] if reason else None
        else:
            reason = next(filter(None, map(reason.get, ("error", "message", "detail", "msg"))), None)
    return plain(reason or "with no reason", 300)


def is_scaled(sampling: Sampling) -> bool:
    """Whether its log-probabilities differ from the raw ones."""
    return sampling.scale_logprobs and sampling.temperature not in (0, 1)
