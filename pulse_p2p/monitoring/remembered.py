"""What a monitor keeps between starts: the peers that it can enter through, and the run's history."""

from dataclasses import dataclass
from typing import Annotated

from pulse_p2p.limits import MAX_KNOWN_PEERS
from pulse_p2p.records.account import Period
from pulse_p2p.records.address import Contact
from pulse_p2p.records.journal import ENTRIES, Entry
from pulse_p2p.records.wire import Length

FORMAT = 1
VERSIONS, SAMPLES = 2 * ENTRIES, 360


@dataclass(frozen=True)
class Spread:
    """Of a version that has reached everyone."""

    version: int
    reached: int
    half_seconds: float
    all_seconds: float


@dataclass(frozen=True)
class Remembered:
    format: int = FORMAT
    head: bytes = b""
    peers: Annotated[tuple[Contact, ...], Length(MAX_KNOWN_PEERS)] = ()
    entries: Annotated[tuple[Entry, ...], Length(VERSIONS)] = ()
    spreads: Annotated[tuple[Spread, ...], Length(VERSIONS)] = ()
    periods: Annotated[tuple[Period, ...], Length(SAMPLES)] = ()
