"""The trainer as a peer of its swarm. It seeds, and makes sure that nobody else signs in its place."""

import math
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from pulse_p2p.errors import Halted, PulseError
from pulse_p2p.nodes.node import Node
from pulse_p2p.nodes.options import WeightsOptions
from pulse_p2p.nodes.trainer.resume import Resumed
from pulse_p2p.records.manifest import Announcement, Manifest
from pulse_p2p.records.peers import TRAINER
from pulse_p2p.swarm.summary import Summary

if TYPE_CHECKING:
    from pulse_p2p.nodes.trainer.mirroring import Mirroring


class TrainerNode(Node):
    def __init__(self, own: Resumed, options: WeightsOptions) -> None:
        self._core, self._author, self._tuning = own.core, own.author, own.core.tuning
        self._inherited = math.inf  # the newest version from before this start, once that is known
        self.mirror: Mirroring | None = None
        if options.mirror:
            from pulse_p2p.nodes.trainer import mirroring

            self.mirror = mirroring.Mirroring(own, options.mirror, is_only=options.mirror_only)
        super().__init__(
            own.core,
            Summary(own.core),
            own.home,
            own.invite.with_contacts(*options.contacts),
            options,
            role=TRAINER,
            work=own.work,
            on_head=self._suspect,
            trainer=own.signer,
            mirror=self.mirror,
            has_peers=not options.mirror_only,
        )
        self.telemetry.mirrored = lambda: self.mirror.last if self.mirror else None
        own.archive.on_renewed = self.wake_mirror

    def wake_mirror(self) -> None:
        if self.mirror:
            self.post(self.mirror.wake)

    @property
    def last_heard(self) -> int:
        """The newest version in the swarm that this trainer's key has signed."""
        facts = self.summary.latest
        return facts.head.version if facts.head and facts.epoch == self._author.grant.epoch else 0

    def hear_the_swarm(self) -> None:
        """In case this home is from a backup: a number that the swarm has seen must not be signed again."""

        def has_heard() -> bool:
            heads = [n.head for n in self._core.neighbours.values() if n.epoch]
            return bool(heads) and max(heads) <= self._core.cache.ledger.head

        if self.mirror:
            self.mirror.claim()
        known = self.setup.remembered or (self._author.last and self.setup.invite.contacts)
        deadline = time.monotonic() + self._tuning.hearing
        while known and self.setup.has_peers and time.monotonic() < deadline and not self.call(has_heard):
            time.sleep(0.05)
        if self.call(has_heard):
            self._inherited = self.last_heard

    def head_to_follow(self) -> Announcement | None:
        """Before a version is signed. From here on, any later one must be this trainer's own."""
        seen = self.call(lambda: self._core.head)
        self._inherited = min(self._inherited, seen.version if seen else 0)
        return seen

    def check(self) -> None:
        """Raises if this trainer has stopped, or may sign no more."""
        if self.error:
            raise self.error
        facts, epoch = self.summary.latest, self._author.grant.epoch
        if facts.epoch > epoch:
            raise Halted(f"The swarm's owner has granted epoch {facts.epoch} to another trainer key.")
        if facts.epoch == epoch and facts.halt:
            raise Halted(facts.halt)

    def swarm_is_behind(self) -> bool:
        with suppress(PulseError):  # a node that has stopped has nobody to wait for
            return self.call(lambda: self._core.swarm_is_behind(self.driver.now()))
        return False

    def flush(self, seconds: float = 60.0) -> None:
        if self.mirror:
            self.mirror.flush(seconds, lambda: self.error)

    def linger(self, seconds: float) -> None:
        """Until the mirror and the neighbours have the last version, or stop taking it."""
        self.flush(seconds)
        core, sent, moved_at, deadline = self._core, -1, 0.0, time.monotonic() + seconds
        version = self._author.last.version if self._author.last else 0
        while (now := time.monotonic()) < deadline:
            if self.call(lambda: all(n.whole and n.version >= version for n in core.neighbours.values())):
                return
            if (so_far := self.summary.latest.traffic.sent) != sent:
                sent, moved_at = so_far, now
            elif now - moved_at > 2 * self._tuning.patience:
                return
            time.sleep(0.05)

    def _suspect(self, head: Manifest) -> None:
        """On the network thread, where an error stops the node."""
        own = self._author.last.version if self._author.last else 0
        if head.epoch == self._author.grant.epoch and head.version > max(own, self._inherited):
            raise Halted(
                f"The swarm has version {head.version}, signed with this trainer's key, but not by this"
                " trainer. If another runs on a copy of this home, keep only one. If this home is from a"
                " backup, start again. If neither, the key is stolen: run `pulse handover`."
            )
