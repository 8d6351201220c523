"""The manifests that a node accepts. All rules of trust beyond the signatures are here.

Within an epoch the head never moves back, so a replay changes nothing, and two manifests for one version halt
the ledger. A higher epoch ends a halt, and voids what its grant does not keep. The keys of earlier epochs may
have been stolen, so their manifests count only where a hash leads to them from the present one.
"""

from pulse_p2p.limits import HISTORY
from pulse_p2p.records.manifest import Announcement, Grant

TAG_BYTES = 8


class Ledger:
    def __init__(self, swarm: bytes) -> None:
        self.swarm = swarm
        self.head = 0
        self.conflict: tuple[Announcement, Announcement] | None = None  # the proof, while it is halted
        self.voided = 0  # how many manifests it has taken back so far
        self._grant: Grant | None = None
        self._announcements: dict[int, Announcement] = {}

    @property
    def epoch(self) -> int:
        """0 until it has a manifest."""
        return self._grant.epoch if self._grant else 0

    def get(self, version: int) -> Announcement | None:
        return self._announcements.get(version)

    def holds(self, announcement: Announcement) -> bool:
        return (known := self.get(announcement.version)) is not None and known.id == announcement.id

    def tag(self, version: int) -> bytes:
        """Lets neighbours notice that they mean different manifests by one number."""
        return known.id[:TAG_BYTES] if (known := self.get(version)) else b""

    def path_to(self, version: int) -> list[int]:
        """The manifests to ask for, in order. An earlier epoch's counts only after its successors."""
        last = min(self._grant.last_version if self._grant else 0, version + HISTORY)
        return [*(later for later in range(last, version, -1) if not self.get(later)), version]

    def verify(self, raw: bytes) -> Announcement:
        """Raises a `PeerError` unless a trainer of this swarm signed it."""
        head = self.get(self.head)
        return head if head and head.raw == raw else Announcement.verify(raw, self.swarm)

    def add(self, announcement: Announcement) -> bool:
        """Whether it is new, and accepted."""
        version, epoch = announcement.version, announcement.manifest.epoch
        if epoch > self.epoch:
            self._open(announcement.grant)
        if self.conflict or self.holds(announcement):
            return False
        if epoch < self.epoch:
            if not self._is_ancestor(announcement):
                return False
            if self.get(version):
                self._keep({v for v in self._announcements if v > version})
        elif known := self.get(version):
            self.conflict = known, announcement
            return False
        self._announcements[version] = announcement
        self.head = max(self.head, version)
        return True

    def prune(self, keep: set[int]) -> None:
        for version in [v for v in self._announcements if v <= self.head - HISTORY and v not in keep]:
            del self._announcements[version]

    def _open(self, grant: Grant) -> None:
        """A node that has missed a grant cannot tell what that one kept."""
        last = self.get(grant.last_version)
        is_successor = grant.epoch == self.epoch + 1 and (last is None or last.id == grant.last_id)
        self._keep({v for v in self._announcements if is_successor and v <= grant.last_version})
        self._grant, self.conflict = grant, None

    def _keep(self, versions: set[int]) -> None:
        self.voided += len(self._announcements) - len(versions)
        self._announcements = {version: self._announcements[version] for version in versions}
        self.head = max(versions, default=0)

    def _is_ancestor(self, announcement: Announcement) -> bool:
        assert self._grant is not None
        parents = (known.manifest.parent for known in self._announcements.values())
        is_named = announcement.id == self._grant.last_id or announcement.id in parents
        return is_named and announcement.version < self._grant.first_version


def describe(conflict: tuple[Announcement, Announcement]) -> str:
    both = " and ".join(
        f"{each.id.hex()[:16]} (weights {each.manifest.digest.hex()[:12]})" for each in conflict
    )
    return (
        f"The trainer's key has signed two manifests for version {conflict[0].version}: {both}."
        " The swarm stays where it is until the first version of a new epoch, which `pulse handover` grants."
    )
