"""What a joiner makes of the checkpoint that it was given to start from.

it is the swarm's version      nothing is fetched
it is version 1, the origin    each block comes as a shortcut: one segment from there to a recent version
it is a recent version         the replica moves back to that version, and takes the patches since
it is none of them             the blocks that match are kept, and the others fetched
"""

from collections.abc import Iterator
from logging import INFO, WARNING

from pulse_p2p.limits import HISTORY, MAX_RECORD_REQUESTS
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.swarm.cache import VersionCache
from pulse_p2p.swarm.commands import Holdings, Say
from pulse_p2p.swarm.messages import Item

_MOST_SPOILED = 16


class Start:
    def __init__(self, cache: VersionCache, patience: float) -> None:
        self.unread = False  # there is a checkpoint, and no Rebase has loaded it yet
        self.is_origin = False  # and so this node can make shortcuts for others
        self.based = 0  # missing blocks that hold the origin's bits
        self.found = 0  # the version to move back to
        self.lacking: dict[Item, int] = {}  # manifests that the search needs; blocks wait for its end
        self._cache, self._patience = cache, patience
        self._search: tuple[bytes, VersionInfo, str] | None = None
        self._given_up = False
        self._spoiled = 0
        self._moved = 0.0
        self._notes: list[Say] = []

    def progressed(self, now: float) -> None:
        self._moved = now

    def spoiled(self) -> None:
        """A shortcut failed its hash. Through a seed nobody can be blamed, so it could happen without end."""
        self._spoiled += 1

    def abandon(self) -> None:
        self.based, self.found, self.lacking, self._search = 0, 0, {}, None

    def starving(self, now: float) -> bool:
        return bool(self.based) and now - self._moved > self._patience / 4

    def moved(self, holdings: Holdings, info: VersionInfo, now: float) -> None:
        self.based = 0 if self._given_up else holdings.based
        if (report := holdings.start) is None:
            return
        self.unread, self.is_origin, self._moved = False, report.is_origin, now
        blocks = len(info.layout.blocks)
        kept = f"keeping the {report.matching} of its {blocks} blocks that match"
        if info.layout.is_on_grid:
            kept = f"on the 8-bit grid only version 1 can be relied on; {kept}"
        if report.is_origin and not holdings.whole and _has_left_origin(info):
            self._notes.append(
                Say(
                    WARNING,
                    "The checkpoint to start from saves little: most tensors have changed their name, shape"
                    " or precision since version 1.",
                )
            )
        elif report.is_origin or report.matching == blocks:
            self._matches(1 if report.is_origin else info.version)
        elif report.digest and not holdings.whole:
            self._search = report.digest, info, kept
        else:
            self._matches_none(kept)

    def poll(self, now: float) -> Iterator[Say]:
        if self._search:
            self._look(*self._search, now)
        elif self.based and (now - self._moved > 2 * self._patience or self._spoiled > _MOST_SPOILED):
            self.based, self._given_up = 0, True
            self._notes.append(
                Say(WARNING, "No peer in reach can send shortcuts from version 1; fetching whole blocks.")
            )
        notes, self._notes = self._notes, []
        yield from notes

    def _look(self, digest: bytes, info: VersionInfo, kept: str, now: float) -> None:
        """Goes back through the manifests, as far as the patches since could be worth fetching."""
        self.lacking, cost = {}, 0
        for version in range(info.version, max(self._cache.ledger.head - HISTORY, 0), -1):
            if len(self.lacking) == MAX_RECORD_REQUESTS or cost > self._cache.cache_bytes:
                break
            if (manifest := self._cache.manifest(version)) is None:
                self.lacking |= self._cache.lacking(version)
            elif manifest.digest == digest:
                self.lacking, self._search, self.found = {}, None, version
                self._matches(version)
                return
            else:
                cost += manifest.patch.size if manifest.patch else manifest.model_bytes
        if not self.lacking or now - self._moved > self._patience:
            self.lacking, self._search = {}, None
            self._matches_none(kept)

    def _matches(self, version: int) -> None:
        self._notes.append(Say(INFO, f"The checkpoint to start from is version {version}."))

    def _matches_none(self, kept: str) -> None:
        based = f", and {self.based.bit_count()} that match version 1" if self.based else ""
        self._notes.append(
            Say(
                WARNING,
                f"The checkpoint to start from matches no version that the swarm still knows; {kept}{based}.",
            )
        )


def _has_left_origin(info: VersionInfo) -> bool:
    origin = info.origin()
    return 2 * sum(block.nbytes for block in info.layout.blocks if block.key in origin) < info.layout.nbytes
