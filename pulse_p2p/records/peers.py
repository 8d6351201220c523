"""What a node says about itself. None of it is checked, and none of it decides which weights are accepted."""

from dataclasses import dataclass
from typing import Annotated

from pulse_p2p.limits import MAX_NAME
from pulse_p2p.records.address import Contact
from pulse_p2p.records.wire import Length

FORMAT = 1

TRAINER, FOLLOWER, VOLUNTEER, SEED = "trainer", "follower", "volunteer", "seed"
GONE = "gone"

_Word = Annotated[str, Length(16)]


@dataclass(frozen=True)
class PeerRecord:
    format: int
    contact: Contact
    name: Annotated[str, Length(MAX_NAME)]
    role: _Word
    version: int  # the last whole version that it held; 0 for none
    state: _Word
