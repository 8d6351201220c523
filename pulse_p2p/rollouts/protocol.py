"""What the trainer and a volunteer say to each other about rollouts: token ids, and never text."""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from math import isfinite, isnan
from typing import Annotated

from pulse_p2p import limits
from pulse_p2p.errors import Malformed
from pulse_p2p.records import blobs, wire
from pulse_p2p.records.keys import Signed
from pulse_p2p.records.wire import Length, appended
from pulse_p2p.records.work import RANKED, Part, PromptScores, Row, Sampling, scored

_Ability = Annotated[str, Length(limits.MAX_NAME)]


@dataclass(frozen=True)
class TaskRow:
    prompt: int  # its place among the task's prompts
    seed: int
    sampling: Sampling


@dataclass(frozen=True)
class Task:
    """A fixed batch. It runs alone on one version, `min_version` or later, and is answered with `Ended`."""

    id: int
    min_version: int
    streamed: bool  # send each token at once
    prompts: Annotated[tuple[bytes, ...], Length(limits.MAX_ROWS)]
    entries: Annotated[tuple[TaskRow, ...], Length(limits.MAX_ROWS, 1)]

    @classmethod
    def of(cls, id: int, min_version: int, streamed: bool, rows: Sequence[Row]) -> "Task":
        places: dict[tuple[int, ...], int] = {}
        entries = tuple(TaskRow(places.setdefault(r.prompt, len(places)), r.seed, r.sampling) for r in rows)
        return cls(id, min_version, streamed, tuple(_pack("I", prompt) for prompt in places), entries)

    def rows(self) -> list[Row]:
        if any(entry.prompt >= len(self.prompts) for entry in self.entries):
            raise Malformed("a task names a prompt that it does not have")
        prompts = [_unpack("I", prompt) for prompt in self.prompts]
        return [Row(prompts[entry.prompt], entry.seed, entry.sampling) for entry in self.entries]

    @property
    def digest(self) -> bytes:
        return blobs.hash_of(wire.pack(self))


@dataclass(frozen=True)
class OpenTask:
    """Rows that run beside whatever else the engine has. Only for a volunteer that is `continuous`."""

    task: Task
    drawn: Annotated[tuple[int, ...], Length(limits.MAX_ROWS)]  # `Row.drawn` of each
    spans: bool  # the rows go on across updates
    pinned: bool  # to `min_version`, which drew their first tokens
    report_seconds: float  # how long tokens may be kept back, so that many share a message

    def rows(self) -> list[Row]:
        rows = self.task.rows()
        if len(rows) != len(self.drawn) or any(
            n >= len(r.prompt) > 0 for n, r in zip(self.drawn, rows, strict=True)
        ):
            raise Malformed("a task's rows have drawn more than they hold")
        return [replace(row, drawn=drawn) for row, drawn in zip(rows, self.drawn, strict=True)]

    @property
    def digest(self) -> bytes:
        """Of the task alone, so that a later release can append fields here."""
        return self.task.digest


@dataclass(frozen=True)
class Withdraw:
    """These rows of a task are no longer wanted."""

    task: int
    rows: Annotated[tuple[int, ...], Length(limits.MAX_ROWS)]


@dataclass(frozen=True)
class Ready:
    version: int  # what the engine holds; 0 for none
    batch_size: int
    continuous: bool = False  # it takes `OpenTask`
    draining: bool = False  # a newer version waits for rollouts that must end on this one
    abilities: Annotated[tuple[_Ability, ...], Length(limits.MAX_ABILITIES)] = ()
    context: int = limits.MAX_CONTEXT  # the most tokens, prompt and rollout, that a row may reach


@dataclass(frozen=True)
class PackedScores:
    logprobs: bytes
    ranks: bytes
    other_tokens: bytes
    other_logprobs: bytes

    @classmethod
    def of(cls, scores: PromptScores) -> "PackedScores":
        return cls(
            _pack("f", scores.logprobs), scores.own["rank"].tobytes(), *_pack_others(scores.alternatives)
        )

    def unpacked(self) -> PromptScores:
        logprobs = list(_unpack("f", self.logprobs))
        others = _unpack_others(self.other_tokens, self.other_logprobs, len(logprobs))
        return PromptScores(
            scored(_unpack("I", self.ranks), logprobs, RANKED), Part.of(0, (), (), others).others
        )

    def check(self, count: int, each: int, vocabulary: int) -> None:
        sizes = map(len, (self.logprobs, self.ranks, self.other_tokens, self.other_logprobs))
        if list(sizes) != [4 * count, 4 * count, 4 * count * each, 4 * count * each]:
            raise Malformed("a result does not have its log-probabilities for each token of the prompt")
        logprobs = _unpack("f", self.logprobs + self.other_logprobs)
        if max(_unpack("I", self.other_tokens), default=0) >= vocabulary:
            raise Malformed("a result has a token that the model does not")
        if isnan(sum(logprobs)) or max(logprobs, default=0) > 0:
            raise Malformed("a result has a log-probability that is positive or not a number")


@dataclass(frozen=True)
class PackedPart:
    row: int
    tokens: bytes
    logprobs: bytes
    other_tokens: bytes
    other_logprobs: bytes
    last: bool
    reread: bool = False
    prompt: PackedScores | None = appended(None)
    receipt: Annotated[bytes, Length(64)] = appended(b"")  # the signature of `receipts.Receipt`

    @classmethod
    def of(cls, part: Part, receipt: bytes = b"") -> "PackedPart":
        return cls(
            part.row,
            _pack("I", part.tokens),
            _pack("f", part.logprobs),
            *_pack_others(part.alternatives),
            part.last,
            part.reread,
            PackedScores.of(part.prompt) if part.prompt else None,
            receipt,
        )

    @property
    def count(self) -> int:
        return len(self.tokens) // 4

    def unpacked(self) -> Part:
        alternatives = _unpack_others(self.other_tokens, self.other_logprobs, self.count)
        tokens, logprobs = _unpack("I", self.tokens), _unpack("f", self.logprobs)
        scores = self.prompt.unpacked() if self.prompt else None
        return Part.of(self.row, tokens, logprobs, alternatives, last=self.last, prompt=scores)

    def check(self, row: Row, vocabulary: int, before: int) -> None:
        """`before` is how many tokens the row has already. Whether a stop string was met is not checked."""
        sampling = row.sampling
        if (self.prompt is None) != (sampling.prompt_logprobs is None or before > 0):
            raise Malformed("a result has the prompt's log-probabilities in the wrong place")
        if self.prompt:
            self.prompt.check(len(row.prompt) - 1, min(sampling.prompt_logprobs or 0, vocabulary), vocabulary)
        tokens, logprobs = _unpack("I", self.tokens), _unpack("f", self.logprobs)
        other_tokens, other_logprobs = _unpack("I", self.other_tokens), _unpack("f", self.other_logprobs)
        count, each = len(tokens), min(sampling.top_logprobs, vocabulary)
        if (
            not count
            or len(logprobs) != count
            or not len(other_tokens) == len(other_logprobs) == count * each
        ):
            raise Malformed("a result does not have its log-probabilities for each token")
        if max(tokens + other_tokens) >= vocabulary:
            raise Malformed("a result has a token that the model does not")
        if not isfinite(sum(logprobs)) or isnan(sum(other_logprobs)) or max(logprobs + other_logprobs) > 0:
            raise Malformed("a result has a log-probability that is positive or not a number")
        if before + count > sampling.max_tokens or not set(sampling.end_tokens).isdisjoint(tokens[:-1]):
            raise Malformed("a result goes on past its end")
        if not set(sampling.early_ends).isdisjoint(tokens[: max(sampling.min_tokens - before, 0)]):
            raise Malformed("a result ends before min_tokens")
        has_ended = before + count == sampling.max_tokens or tokens[-1] in sampling.end_tokens
        if self.last != has_ended and (has_ended or not sampling.stop):
            raise Malformed("a result ends in the wrong place")


@dataclass(frozen=True)
class Result:
    """The digest ties it to the prompts and settings. For a fixed batch, it is sent as `Signed`."""

    task: int
    digest: wire.Hash
    version: int
    parts: Annotated[tuple[PackedPart, ...], Length(limits.MAX_ROWS, 1)]


@dataclass(frozen=True)
class Results:
    """Of open tasks."""

    results: Annotated[tuple[Result, ...], Length(limits.MAX_OPEN_ROWS, 1)]


RESULT = "result"  # what its signature is for


@dataclass(frozen=True)
class Ended:
    task: int
    error: Annotated[str, Length(limits.MAX_REASON)] = ""
    refused: bool = False  # the error is in what the unfinished rows ask for, and would come again
    returned: bool = False  # it has not begun, and would have to wait for an update


@dataclass(frozen=True)
class HandedBack:
    """The engine has no room to go on with these rows. All their tokens have been sent."""

    task: int
    rows: Annotated[tuple[int, ...], Length(limits.MAX_ROWS, 1)]


@dataclass(frozen=True)
class Dismissed:
    """The trainer gives this volunteer no work."""

    reason: Annotated[str, Length(limits.MAX_REASON)]
    waits: bool = False  # rather than being banned


@dataclass(frozen=True)
class Standing:
    """What the trainer has accepted from this volunteer, over the life of the swarm."""

    tokens: int
    rollouts: int
    works: bool


Message = Task | Withdraw | Ready | Signed | Ended | Dismissed | OpenTask | Results | Standing | HandedBack

# Append only.
MESSAGES = wire.Messages[Message](
    Task, Withdraw, Ready, Signed, Ended, Dismissed, OpenTask, Results, Standing, HandedBack
)


def _pack_others(alternatives: list[list[tuple[int, float]]]) -> tuple[bytes, bytes]:
    others = list(chain.from_iterable(alternatives))
    return _pack("I", [token for token, _ in others]), _pack("f", [logprob for _, logprob in others])


def _unpack_others(tokens: bytes, logprobs: bytes, count: int) -> list[list[tuple[int, float]]]:
    others = list(zip(_unpack("I", tokens), _unpack("f", logprobs), strict=True))
    each = len(others) // max(count, 1)
    return [others[start : start + each] for start in range(0, len(others), each or 1)]


def _pack(code: str, values: Iterable[float]) -> bytes:
    values = tuple(values)
    return struct.pack(f"<{len(values)}{code}", *values)


def _unpack(code: str, raw: bytes) -> tuple:
    if len(raw) % 4:
        raise Malformed("a list of numbers is cut short")
    return struct.unpack(f"<{len(raw) // 4}{code}", raw)
