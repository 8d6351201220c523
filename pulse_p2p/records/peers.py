"""What a node says about itself. None of it is checked, and none of it decides which weights are accepted."""

from dataclasses import dataclass
from typing import Annotated

from pulse_p2p.limits import MAX_NAME
from pulse_p2p.records.address import Contact
from pulse_p2p.records.wire import Length

TRAINER, FOLLOWER, VOLUNTEER, SEED = "trainer", "follower", "volunteer", "seed"
GONE = "gone"
PAUSED, FINISHED = "paused", "finished"  # why a volunteer rests
# How others reach a node: by dialling it, through holes that both sides punch, or only when it dials them.
OPEN, PUNCHED, CLOSED, UNKNOWN = "open", "punched", "closed", "unknown"

PIECES, ARRIVALS, DEVICE_CHARS = 64, 8, 40

_Word = Annotated[str, Length(16)]


@dataclass(frozen=True)
class Arrived:
    """Clocks may be seconds apart, so the node measures the time that a version took itself."""

    version: int
    milliseconds: int  # from hearing of it to holding it
    at: int  # Unix seconds


@dataclass(frozen=True)
class Report:
    """For monitors."""

    serving: int = 0  # the engine's version
    engine: _Word = ""
    device: Annotated[str, Length(DEVICE_CHARS)] = ""
    target: int = 0  # the version that the next three are about
    done: int = 0
    total: int = 0
    pieces: Annotated[bytes, Length(PIECES // 8)] = b""  # a bit for each 64th of the transfer that is here
    up: int = 0  # bytes a second
    down: int = 0
    tokens: float = 0.0  # a second
    arrivals: Annotated[tuple[Arrived, ...], Length(ARRIVALS)] = ()
    rests: _Word = ""
    takes_prompts: bool = True  # from the trainer


@dataclass(frozen=True)
class PeerRecord:
    contact: Contact
    name: Annotated[str, Length(MAX_NAME)]
    role: _Word
    version: int  # the last whole version that it held; 0 for none
    state: _Word
    report: Report | None = None  # only on the DHT
    reach: _Word = ""  # empty from a node that takes no part in introductions

    @property
    def is_closed(self) -> bool:
        return self.reach in (PUNCHED, CLOSED)
