"""Carries the ledger's verdicts into the rest of a core: a halt, a new epoch, and versions that are void."""

from collections.abc import Iterator
from logging import INFO, WARNING

from pulse_p2p.records.ledger import describe
from pulse_p2p.records.manifest import Announcement
from pulse_p2p.swarm.cache import VersionCache
from pulse_p2p.swarm.commands import Command, Drop, Remember, Say, Send
from pulse_p2p.swarm.messages import Announce
from pulse_p2p.swarm.neighbour import Neighbour
from pulse_p2p.swarm.sync.planner import Planner


class Trust:
    def __init__(self, cache: VersionCache, planner: Planner, *, is_trainer: bool) -> None:
        self._cache, self._ledger, self._planner = cache, cache.ledger, planner
        self._is_trainer = is_trainer

    def add(self, announcement: Announcement, neighbours: list[Neighbour]) -> Iterator[Command]:
        ledger = self._ledger
        epoch, voided, conflict = ledger.epoch, ledger.voided, ledger.conflict
        ledger.add(announcement)
        if ledger.conflict and not conflict:
            yield Say(WARNING, describe(ledger.conflict))
            yield Remember(tuple(each.raw for each in ledger.conflict))
        if (ledger.epoch, ledger.voided) == (epoch, voided):
            return
        if ledger.epoch > max(epoch, 1):
            yield Remember((announcement.raw,))
            yield from [Say(INFO, f"The swarm's owner has granted epoch {ledger.epoch}.")] if epoch else []
        # What they have claimed, offered and asked for may be of void versions. They will connect again.
        for neighbour in neighbours:
            if epoch or self.is_elsewhere(neighbour):
                yield Drop(neighbour.id, "the epoch has changed", dishonest=False)
        if ledger.voided > voided:
            self._cache.forget_void()
            if not self._is_trainer:
                yield from self._planner.void()

    def is_elsewhere(self, neighbour: Neighbour) -> bool:
        """Whether it is in another epoch, where version numbers may mean other weights."""
        return 0 != neighbour.epoch != self._ledger.epoch != 0

    def compare(self, neighbour: Neighbour, version: int, tag: bytes) -> Iterator[Send]:
        """A neighbour that means another manifest by this number is shown ours, and so gets the proof."""
        if (
            tag
            and (own := self._ledger.get(version))
            and not own.id.startswith(tag)
            and not self._ledger.conflict
        ):
            yield Send(neighbour.id, Announce(own.raw))
