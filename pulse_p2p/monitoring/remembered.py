"""What a monitor keeps between starts: the peers that it can enter through, and all that it last showed."""

from dataclasses import dataclass
from typing import Annotated

from pulse_p2p.limits import MAX_KNOWN_PEERS, MAX_NAME
from pulse_p2p.records.account import Account, Period
from pulse_p2p.records.address import Contact
from pulse_p2p.records.journal import ENTRIES, Entry
from pulse_p2p.records.wire import Length

FORMAT = 1
VERSIONS, SAMPLES = 2 * ENTRIES, 360

_Words = Annotated[str, Length(MAX_NAME)]


@dataclass(frozen=True)
class Spread:
    """Of a version that has reached everyone."""

    version: int
    reached: int
    half_seconds: float
    all_seconds: float


@dataclass(frozen=True)
class Seen:
    """A peer, as it last described itself."""

    id: _Words
    name: _Words
    role: _Words
    version: int
    engine: _Words
    device: _Words
    at: int  # Unix seconds


@dataclass(frozen=True)
class Lag:
    time: int
    median: float | None
    most: int | None


@dataclass(frozen=True)
class Remembered:
    format: int = FORMAT
    head: bytes = b""
    peers: Annotated[tuple[Contact, ...], Length(MAX_KNOWN_PEERS)] = ()
    entries: Annotated[tuple[Entry, ...], Length(VERSIONS)] = ()
    spreads: Annotated[tuple[Spread, ...], Length(VERSIONS)] = ()
    periods: Annotated[tuple[Period, ...], Length(SAMPLES)] = ()
    account: Account | None = None
    seen: Annotated[tuple[Seen, ...], Length(2 * MAX_KNOWN_PEERS)] = ()
    lags: Annotated[tuple[Lag, ...], Length(SAMPLES)] = ()
