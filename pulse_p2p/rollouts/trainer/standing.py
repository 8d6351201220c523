"""The one record of how far the trainer trusts a volunteer."""

from dataclasses import dataclass, field, fields

from pulse_p2p.records.account import Member
from pulse_p2p.rollouts.trainer.audit.record import Record

_REMEMBERED_BUNDLES = 50  # over which withholding is averaged


@dataclass
class Standing(Member):
    """`Members` alone writes a `Member`'s fields, and stores them. The rest last while the trainer runs."""

    waits: str | None = None  # why it gets no work, although it is not banned
    replays: bool = True  # whether its engine's tokens can be replayed, as far as is known
    finished: int = 0  # rollouts, accepted or not
    withholding: float = 0.0  # the share of its latest bundles that others had to finish
    record: Record = field(default_factory=Record)

    @property
    def works(self) -> bool:
        return not (self.banned or self.waits)

    def stored(self) -> Member:
        return Member(*(getattr(self, each.name) for each in fields(Member)))

    def finish(self, rollouts: int) -> None:
        self.finished += rollouts
        self.withholding -= self.withholding / _REMEMBERED_BUNDLES

    def withhold(self) -> None:
        """It gets fewer places, and its next rollouts are all audited, as a newcomer's are."""
        self.withholding += (1 - self.withholding) / _REMEMBERED_BUNDLES
        self.record.begin_probation()
