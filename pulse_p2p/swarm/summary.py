"""What other threads may know of a core without asking the network thread, which alone may touch it."""

from dataclasses import dataclass, replace

from pulse_p2p.records.ledger import describe
from pulse_p2p.records.manifest import Announcement
from pulse_p2p.swarm.core import Core, Traffic


@dataclass(frozen=True)
class Facts:
    head: Announcement | None
    epoch: int
    halt: str | None  # why, if there are two manifests for one version
    traffic: Traffic
    rate: int  # bytes a second that the uplink has shown
    goal: int  # a version before this one is only a step on the way from a mirror's snapshot


class Summary:
    """Any thread reads `latest`. The core's own thread replaces it, whole, after each change."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self.refresh()

    def refresh(self) -> None:
        core, ledger = self._core, self._core.cache.ledger
        halt = describe(ledger.conflict) if ledger.conflict else None
        goal = core.mirror.goal if core.mirror else 0
        self.latest = Facts(core.head, ledger.epoch, halt, replace(core.traffic), core.uplink.rate, goal)
