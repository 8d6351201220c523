"""What a trainer takes up from its home: its keys, its last version, and the numbers that it has used."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from random import Random

from pulse_p2p.checkpoints.checkpoint import Checkpoint
from pulse_p2p.errors import BadCheckpoint
from pulse_p2p.nodes.trainer.options import PublisherOptions
from pulse_p2p.records.address import parse_announce
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.store.archive import Archive
from pulse_p2p.store.home import FORMAT, Home, LastStart
from pulse_p2p.store.numbers import Numbers
from pulse_p2p.store.past import Past
from pulse_p2p.store.restore import restore
from pulse_p2p.store.stored import Stored
from pulse_p2p.swarm import bitset
from pulse_p2p.swarm.commands import Holdings, ReadBlock, ReplicaWrite, Result
from pulse_p2p.swarm.core import Core
from pulse_p2p.swarm.tuning import Tuning
from pulse_p2p.text import plain
from pulse_p2p.versions.author import Author
from pulse_p2p.versions.supplier import OriginWeights, read_block

log = logging.getLogger(__name__)


class Resumed:
    """The author and the core, both at the home's last version. A home with no swarm gets a new one."""

    def __init__(self, home: Home, options: PublisherOptions, stack: ExitStack) -> None:
        self.home = home
        self.invite, credentials, key = home.found(options.name)
        self.signer, swarm = (credentials, key), self.invite.swarm
        self.archive = Archive(home.path / "weights", swarm, keeps_origin=True, quota=options.quota)
        self.invite = replace(self.invite, mirror=options.public_mirror or "")
        self.stored, self.past = Stored(home.path, swarm), Past(home.path, swarm)
        stack.callback(self.past.close)
        self.archive.past = self.past
        self._origin: OriginWeights | None = None
        self._open_files = stack.enter_context(ExitStack())
        self.author = Author(credentials, key, self.archive, options.gpu_copy)
        stack.callback(self.author.close)
        self.core = Core(swarm, options.tuning or Tuning(), Random(), is_trainer=True)
        versions = restore(self.archive, replica := self.author.replica).versions
        for info, chunks in versions:
            self.core.cache.add(info, chunks)
        if versions:
            self.author.last = info = versions[-1][0]
            blocks = enumerate(info.layout.blocks)
            self.open_origin(info)
            self.hold(info, (), 0.0, bitset.of(n for n, block in blocks if block.key not in replica.versions))
        self.numbers = Numbers(home, self.archive.newest)
        self.author.used = used = self.numbers.used
        if self.numbers.is_copy:
            log.warning(
                "This home is a copy. So that no number is signed twice, versions go on from %d.", used + 1
            )

    def remember(self, options: PublisherOptions) -> None:
        """Once this start has got past all that could refuse it."""
        if (before := self.home.last_start().url) and not options.mirror:
            log.warning("This start has no --mirror, so %s gets no further version.", plain(before))
        name, announce = self.home.name(options.name), tuple(map(str, parse_announce(options.announce)))
        start = LastStart(FORMAT, options.mirror or "", options.mirror_only, options.quota, name, announce)
        self.home.remember_start(start, self.invite.mirror)

    def hold(self, info: VersionInfo, chunks: Sequence[bytes], now: float, missing: int = 0) -> None:
        """Has the core offer this version. Once the node runs, it is for the network thread."""
        self.core.planner.start.is_origin = self._origin is not None
        self.core.hold(info, chunks, Holdings(missing, not missing), now)

    def open_origin(self, info: VersionInfo) -> None:
        if not self.archive.origin.exists():  # there was no room for it, or this trainer took over later
            return
        try:
            source = self._open_files.enter_context(Checkpoint(self.archive.origin))
        except BadCheckpoint as error:
            log.warning("Joiners cannot take shortcuts from this trainer: %s", error)
        else:
            self._origin = OriginWeights(source, info.origin())

    def work(self, command: ReplicaWrite | ReadBlock) -> Result:
        assert isinstance(command, ReadBlock), "a trainer's core has no planner at work"
        return read_block(self.author.replica, self.author.last, command, self._origin)
