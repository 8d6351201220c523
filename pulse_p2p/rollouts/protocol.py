"""What the trainer and a volunteer say to each other about rollouts: token ids, and never text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from pulse_p2p import limits
from pulse_p2p.errors import Malformed
from pulse_p2p.records import wire
from pulse_p2p.records.wire import Array, Length
from pulse_p2p.records.work import Part, Row, Sampling

_ROWS, _PARTS = Length(limits.MAX_ROWS, 1), Length(limits.MAX_RESULT_TOKENS, 1)
_Ability = Annotated[str, Length(limits.MAX_NAME)]
_Prompt = Annotated[np.ndarray, Array(4, lambda raw: np.frombuffer(raw, "<u4"))]


@dataclass(frozen=True, eq=False)
class Task:
    """Rows to draw on `min_version` or later. It is answered with `Results`, and at last with `Ended`."""

    id: int
    min_version: int
    prompts: Annotated[tuple[_Prompt, ...], _ROWS]  # each is sent once
    # These four have an entry for each row.
    prompt_places: Annotated[tuple[int, ...], _ROWS]
    seeds: Annotated[tuple[int, ...], _ROWS]
    samplings: Annotated[tuple[Sampling, ...], _ROWS]
    drawn: Annotated[tuple[int, ...], _ROWS]
    report_seconds: float  # how long tokens may be kept back, so that many share a message
    streamed: bool = False  # send each token at once
    alone: bool = False  # a fixed batch: the rows begin together, with nothing beside them
    spans: bool = False  # the rows go on across updates
    pinned: bool = False  # to `min_version`, which drew their first tokens

    @classmethod
    def of(cls, id: int, min_version: int, rows: Sequence[Row], seconds: float, **flags: bool) -> "Task":
        places: dict[tuple[int, ...], int] = {}
        of_rows = tuple(places.setdefault(row.prompt, len(places)) for row in rows)
        seeds, samplings, drawn = zip(*((row.seed, row.sampling, row.drawn) for row in rows), strict=True)
        prompts = tuple(np.array(prompt, "<u4") for prompt in places)
        return cls(id, min_version, prompts, of_rows, seeds, samplings, drawn, seconds, **flags)

    def rows(self) -> list[Row]:
        columns = self.prompt_places, self.seeds, self.samplings, self.drawn
        if len(set(map(len, columns))) > 1 or max(self.prompt_places) >= len(self.prompts):
            raise Malformed("a task does not have a prompt, a seed and settings for each row")
        prompts = [tuple(prompt.tolist()) for prompt in self.prompts]
        rows = list(
            map(Row, (prompts[n] for n in self.prompt_places), self.seeds, self.samplings, self.drawn)
        )
        if any(row.drawn >= len(row.prompt) > 0 for row in rows):
            raise Malformed("a task's rows have drawn more than they hold")
        return rows


@dataclass(frozen=True)
class Withdraw:
    """These rows of a task are no longer wanted."""

    task: int
    rows: Annotated[tuple[int, ...], _ROWS]


@dataclass(frozen=True)
class Notice:
    """Tells a volunteer where it stands."""

    tokens: int  # that the trainer has accepted from it, over the life of the swarm
    reason: Annotated[str, Length(limits.MAX_REASON)] = ""  # why it gets no work; its tasks are then void
    is_banned: bool = False  # rather than waiting


@dataclass(frozen=True)
class Ready:
    version: int  # what the engine holds; 0 for none
    places: int
    draining: bool = False  # a newer version waits for rollouts that must end on this one
    abilities: Annotated[tuple[_Ability, ...], Length(limits.MAX_ABILITIES)] = ()
    context: int = limits.MAX_CONTEXT  # the most tokens, prompt and rollout, that a row may reach
    engine: Annotated[str, Length(limits.MAX_NAME)] = ""
    is_resting: bool = False  # it has no version, and is not getting one


@dataclass(frozen=True)
class TurnedAway:
    """The model is too large for this volunteer's machine, so it leaves."""

    fits_with_int8: bool


@dataclass(frozen=True)
class Timing:
    """Of a row that has ended, in milliseconds. What its task took beyond these was spent on the way."""

    task: int
    row: int
    waited: int  # for a place in the engine
    ran: int


@dataclass(frozen=True)
class Results:
    """Each part comes with the task that it is for, and with the signature of its row's `Receipt`."""

    tasks: Annotated[tuple[int, ...], _PARTS]
    parts: Annotated[tuple[Part, ...], _PARTS]
    receipts: Annotated[tuple[Annotated[bytes, Length(64, 64)], ...], _PARTS]
    timings: Annotated[tuple[Timing, ...], Length(limits.MAX_RESULT_TOKENS)] = ()

    def __post_init__(self) -> None:
        if not len(self.tasks) == len(self.parts) == len(self.receipts):
            raise Malformed("a result does not have its task and its signature")


@dataclass(frozen=True)
class PromptExperts:
    """A piece of what its row's first part would have as `experts`, which is too much for one message."""

    task: int
    row: int
    repeated: int  # bytes in front of these, which are as in the task's last prompt; rows often share one
    experts: Annotated[bytes, Length(limits.MAX_SENT_EXPERTS_BYTES)]


@dataclass(frozen=True)
class HandedBack:
    """Nothing is wrong with these rows, but it cannot go on with them. All their tokens have been sent."""

    task: int
    rows: Annotated[tuple[int, ...], _ROWS]


@dataclass(frozen=True)
class Ended:
    task: int
    error: Annotated[str, Length(limits.MAX_REASON)] = ""
    refused: bool = False  # the error is in what the unfinished rows ask for, and would come again


FromVolunteer = Ready | Results | PromptExperts | HandedBack | Ended
Message = Task | Withdraw | Notice | TurnedAway | FromVolunteer
MESSAGES = wire.Messages[Message](
    Task, Withdraw, Notice, Ready, Results, HandedBack, Ended, TurnedAway, PromptExperts
)
