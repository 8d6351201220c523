"""What the scheduler deals in: bundles, the batches that they run in, and the volunteers that run those."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from pulse_p2p.records.work import Part, Row
from pulse_p2p.rollouts.messages import Task

# A step of the engine costs as much as this many rows in it, and a prompt's token a quarter of a drawn one.
# Measured on a CPU. Without the first, a volunteer with a small batch would look slow and get smaller ones.
_STEP_ROWS, _PROMPT_SHARE = 16, 0.25


@dataclass(frozen=True)
class Versions:
    head: int  # the last that was published
    newest: int  # one more while a step is on its way to becoming a version
    is_known: Callable[[int], bool]  # whether the trainer still has its manifest
    floor: int = 0  # versions before this are of another run, however little stale they seem


@dataclass(eq=False)
class Bundle:
    """Rows that are generated together, by one volunteer on one version."""

    rows: tuple[Row, ...]
    vocabulary: int
    min_version: int
    max_staleness: int | None = None
    alone: bool = False  # no other bundle shares its batch, since that would change the rounding
    streamed: bool = False
    pinned: bool = False  # to `min_version`, which the first tokens of a stream came from
    since: float = 0.0
    copies: list["Batch"] = field(default_factory=list)
    failed_on: list[str] = field(default_factory=list)

    def needs(self, versions: Versions) -> int:
        if self.pinned or self.max_staleness is None:
            return max(self.min_version, 1)
        return max(self.min_version, versions.newest - self.max_staleness, versions.floor, 1)

    def accepts(self, version: int, versions: Versions) -> bool:
        if self.pinned:
            return version == self.min_version
        return self.needs(versions) <= version <= versions.head and versions.is_known(version)

    @property
    def prompt_tokens(self) -> int:
        return sum(map(len, {row.prompt for row in self.rows}))


@dataclass(eq=False)
class Batch:
    worker: "Worker"
    task: Task
    rows: list[Row]
    owners: list[Bundle]  # of each row
    wanted: dict[Bundle, range]  # the rows of each bundle that still waits for this batch
    sent_at: float
    moved_at: float  # when it was sent, or when tokens last came
    digest: bytes
    parts: list[Part]  # all that has come, for each row
    most: float  # its cost if every row runs to `max_tokens`
    ahead: float  # the same of the batch that it waits behind
    version: int = 0

    @property
    def lengths(self) -> list[int]:
        return [len(part.tokens) for part in self.parts]


@dataclass(eq=False)
class Worker:
    """A volunteer. It is remembered after it has left, with its speed and its record."""

    id: str
    name: str
    connected: bool = True
    version: int = 0
    batch_size: int = 0  # as it says
    limit: float = float("inf")  # on top of that, after a failure, which may have been for lack of memory
    batches: list[Batch] = field(default_factory=list)
    given_at: float = -1.0
    free_at: float = 0.0  # when its last batch ended
    speed: float | None = None  # cost a second
    tokens_per_second: float | None = None
    rollouts: int = 0
    failures: int = 0  # in a row
    rests_until: float = 0.0
    set_aside: str | None = None  # why

    @property
    def room(self) -> int:
        return int(min(self.batch_size, self.limit))

    def measured(self, work: float, tokens: int, seconds: float) -> None:
        seconds = max(seconds, 1e-3)
        self.speed = blend(self.speed, work / seconds)
        self.tokens_per_second = blend(self.tokens_per_second, tokens / seconds)


def cost(rows: Iterable[Row], lengths: list[int]) -> float:
    """Roughly in proportion to the time that one engine takes over a batch."""
    return sum(lengths) + _STEP_ROWS * max(lengths) + _PROMPT_SHARE * sum(map(len, {r.prompt for r in rows}))


def blend(old: float | None, new: float) -> float:
    return new if old is None else 0.6 * old + 0.4 * new
