"""The manifests that a node accepts."""

from pulse_p2p.errors import PulseError
from pulse_p2p.limits import HISTORY
from pulse_p2p.records.manifest import Announcement


class Conflict(PulseError):
    """The trainer signed two manifests for one version. The peer that passed one on is not at fault."""


class Ledger:
    """Holds one manifest for each recent version. The head never moves back, so a replay changes nothing."""

    def __init__(self, swarm: bytes) -> None:
        self.swarm = swarm
        self.head = 0
        self._announcements: dict[int, Announcement] = {}

    def get(self, version: int) -> Announcement | None:
        return self._announcements.get(version)

    def verify(self, raw: bytes) -> Announcement:
        """Raises a `PeerError` unless this swarm's trainer signed it."""
        head = self.get(self.head)
        return head if head and head.raw == raw else Announcement.verify(raw, self.swarm)

    def add(self, announcement: Announcement) -> bool:
        """Whether it is new."""
        version = announcement.version
        if known := self.get(version):
            if known.id != announcement.id:
                raise Conflict(f"the trainer signed two different manifests for version {version}")
            return False
        self._announcements[version] = announcement
        self.head = max(self.head, version)
        return True

    def prune(self, keep: set[int]) -> None:
        for version in [v for v in self._announcements if v <= self.head - HISTORY and v not in keep]:
            del self._announcements[version]
