"""Rows on their way to a volunteer's engine, from its own API or from the trainer, and what comes back."""

from collections.abc import Callable
from dataclasses import dataclass, field

from pulse_p2p.errors import PulseError
from pulse_p2p.limits import MAX_ROWS
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.records.work import Part, Row
from pulse_p2p.rollouts.text.language import Language


@dataclass(frozen=True)
class NoRoomFor:
    """These rows have left the engine unfinished. Only the trainer's orders hear of it."""

    rows: tuple[int, ...]


Report = list[Part] | NoRoomFor | PulseError | None  # an error or None is the last


@dataclass(eq=False)
class Order:
    """Both functions are called on the engine's thread."""

    make_rows: Callable[[Language], list[Row]]
    min_version: int
    report: Callable[[Report], None]
    is_fixed: bool = False  # it runs alone, as one batch
    spans: bool = False  # it goes on across updates
    pinned: bool = False  # to `min_version`
    hands_back: bool = False  # the trainer's: it finds another place for a row that has no room here
    min_step: int | None = None
    dropped: set[int] = field(default_factory=set)  # any thread may add to it
    placed_at: dict[int, float] = field(default_factory=dict)  # when the engine had a place for each row
    info: VersionInfo = field(init=False)  # these three once it has started
    language: Language = field(init=False)
    rows: list[Row] = field(init=False)
    error: PulseError | None = None

    @property
    def is_shared(self) -> bool:
        """Then it can be returned unstarted, and a row that fails leaves the others be."""
        return self.hands_back and not self.is_fixed

    @property
    def is_abandoned(self) -> bool:
        return len(self.dropped) >= MAX_ROWS

    def abandon(self) -> None:
        self.dropped.update(range(MAX_ROWS))

    def fail(self, error: PulseError, row: int | None = None) -> None:
        """The error is reported once no row runs."""
        self.error = self.error or error
        if row is not None and self.is_shared:
            self.dropped.add(row)
        else:
            self.abandon()
