"""What the scheduler asks its driver to do."""

from dataclasses import dataclass

from pulse_p2p.records.work import Part
from pulse_p2p.rollouts.protocol import Task, Withdraw
from pulse_p2p.rollouts.trainer.scheduling.bundles import Bundle


@dataclass(frozen=True)
class Tell:
    peer: str
    message: Task | Withdraw


@dataclass(frozen=True)
class More:
    """Further tokens of a streamed bundle's row. If that has ended, its draft will not change any more."""

    bundle: Bundle
    place: int
    peer: str
    part: Part


@dataclass(frozen=True)
class Answer:
    """All of the bundle's drafts are whole, and the scheduler has let go of it."""

    bundle: Bundle
    peer: str  # that finished it


@dataclass(frozen=True)
class Withheld:
    """Another volunteer has finished rollouts that this one left undone."""

    peer: str
    rollouts: int


@dataclass(frozen=True)
class GaveUp:
    bundle: Bundle
    reason: str
    refused: bool = False


Output = Tell | Withheld | More | Answer | GaveUp
