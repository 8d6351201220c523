"""What the trainer has accepted from its volunteers: as it stores it, and as it signs it for monitors."""

from dataclasses import dataclass
from typing import Annotated

from pulse_p2p.limits import MAX_ACCOUNTED, MAX_NAME
from pulse_p2p.records.figures import STAGES
from pulse_p2p.records.wire import Length

PERIODS, REASON_CHARS, ADVICE_CHARS = 60, 120, 300
BANNED, UNAPPROVED, UNREPLAYABLE = "banned", "unapproved", "unreplayable"  # why a volunteer gets no work


@dataclass
class Member:
    """A volunteer in the roster."""

    id: str
    name: str = ""
    tokens: int = 0  # that were accepted
    rollouts: int = 0  # that it finished
    audits: int = 0
    withheld: int = 0  # rollouts that it left undone, and another then finished
    last_contact: float | None = None  # Unix seconds
    approved: bool = False
    banned: str | None = None  # why


@dataclass(frozen=True)
class Period:
    end: int  # Unix seconds
    milliseconds: int
    rollouts: int
    tokens: int
    behind: int  # the versions by which each of those rollouts was stale, added up


@dataclass(frozen=True)
class Total:
    """Of one volunteer, over the life of the swarm."""

    id: Annotated[str, Length(MAX_NAME)]
    name: Annotated[str, Length(MAX_NAME)]
    tokens: int
    rollouts: int
    last_contact: int  # Unix seconds, or 0
    banned: Annotated[str, Length(REASON_CHARS)]  # why, or empty
    share: int = 0  # of the latest tokens, in millionths
    waits: Annotated[str, Length(16)] = ""  # UNAPPROVED, UNREPLAYABLE, or empty
    is_connected: bool = False


@dataclass(frozen=True)
class Lately:
    """Of the latest rollouts."""

    milliseconds: Annotated[tuple[int, ...], Length(len(STAGES))]  # in each stage; empty if there are none
    queue: int  # its mean depth, in thousandths
    waiting: int
    running: int
    advice: Annotated[str, Length(ADVICE_CHARS)]
    remedy: Annotated[str, Length(MAX_NAME)]


@dataclass(frozen=True)
class Account:
    epoch: int
    expiry: float  # as in a journal
    periods: Annotated[tuple[Period, ...], Length(PERIODS)]
    totals: Annotated[tuple[Total, ...], Length(MAX_ACCOUNTED)]
    volunteers: int  # in the whole roster
    lately: Lately | None = None
