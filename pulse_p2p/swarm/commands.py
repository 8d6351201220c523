"""What the core asks its driver to do, and the answers that come back."""

from dataclasses import dataclass

from pulse_p2p.codec.chunks import Segments
from pulse_p2p.errors import PulseError
from pulse_p2p.records.address import Endpoint
from pulse_p2p.records.layout import Block
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.swarm.messages import Item, Message


@dataclass(frozen=True)
class Send:
    peer: str
    message: Message


@dataclass(frozen=True)
class Drop:
    """Close the stream. The core has already forgotten the peer."""

    peer: str
    reason: str
    dishonest: bool


@dataclass(frozen=True)
class Meet:
    """Connect to a peer that has been introduced, and is doing the same from its side.

    TCP goes first if either side can dial the other. Failing that, both dial over UDP to punch a hole.
    """

    peer: str
    tcp: tuple[Endpoint, ...]
    udp: Endpoint | None
    awaits_tcp: bool  # the peer can dial this node
    opens: bool  # the stream. Exactly one side does.


@dataclass(frozen=True)
class Leave:
    """Close the stream to make room at the other end. The core has already forgotten the peer."""

    peer: str


@dataclass(frozen=True)
class Say:
    """To the node's user, at one of logging's levels."""

    level: int
    text: str


@dataclass(frozen=True)
class Fail:
    """Stop the node."""

    error: PulseError


@dataclass(frozen=True)
class Remember:
    """Store these announcements, so that a restart neither goes back to an old epoch nor ends a halt."""

    announcements: tuple[bytes, ...]


@dataclass(frozen=True)
class Fetched:
    """Every chunk of this version's patch is here."""

    version: int


@dataclass(frozen=True)
class Fetch:
    """From the mirror, each with its size. A block is named by its snapshot's version and its place too."""

    items: tuple[tuple[Item, int], ...]


@dataclass(frozen=True)
class ReadBlock:
    """Answered with `BlockRead`, in any order."""

    peer: str
    request: int
    item: Item


@dataclass(frozen=True)
class BlockRead:
    command: ReadBlock
    reply: bytes | None
    damaged: bool = False  # the replica no longer holds what it should


# The five commands below change the replica. They run one at a time, in order.


@dataclass(frozen=True)
class Advance:
    """Patch the blocks that are one version behind `info`, as far as there are segments. Gives `Holdings`."""

    info: VersionInfo
    segments: Segments


@dataclass(frozen=True)
class Prepare:
    """Begin the `Advance` to `info` with the segments that are here, unseen by anyone. Gives itself."""

    info: VersionInfo
    segments: Segments


@dataclass(frozen=True)
class Rebase:
    """Move to `info` without a patch, keeping the blocks that match its table. Gives `Holdings`."""

    info: VersionInfo


@dataclass(frozen=True)
class Install:
    """Check a block against `info`, roll it forward with `segments`, and keep it. Gives `Installed`."""

    peer: str
    block: Block
    packed: memoryview
    info: VersionInfo
    segments: tuple[bytes, ...]
    shortcut: bool = False  # `packed` is a segment from the origin's bits, which the replica holds


@dataclass(frozen=True)
class Void:
    """Keep the replica's bits, but vouch for none: their versions may be void. Gives itself."""


@dataclass(frozen=True)
class StartReport:
    """What the checkpoint to start from turned out to be."""

    digest: bytes | None  # None if it lacks some of the tensors
    matching: int  # blocks that are as in the replica's version
    is_origin: bool


@dataclass(frozen=True)
class Holdings:
    missing: int  # a bit for each block that is absent or behind
    whole: bool  # none is missing, and none is ahead
    based: int = 0  # the missing blocks that hold the origin's bits
    start: StartReport | None = None  # from the Rebase that loaded it


@dataclass(frozen=True)
class Installed:
    peer: str
    key: bytes
    honest: bool
    kept: bool
    whole: bool
    shortcut: bool = False


ReplicaWrite = Advance | Prepare | Rebase | Install | Void
Command = Send | Drop | Meet | Leave | Say | Fail | Remember | Fetched | Fetch | ReadBlock | ReplicaWrite
Result = BlockRead | Holdings | Installed | Prepare | Void
