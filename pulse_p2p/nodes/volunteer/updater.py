"""Keeps an engine on the newest whole version. For every engine, this alone chooses how.

It gives the engine only the changes if it can. If they were not kept, the model is another, or writing them
fails, the engine loads all the weights. One that crashes loads again, a few times. A version that cannot be
loaded is passed over, and the last good one is served.
"""

import logging
import math
import time
from collections.abc import Callable
from contextlib import ExitStack

from pulse_p2p.engines.interface import Crashed, Updatable
from pulse_p2p.engines.loadable import check_version, is_same_model
from pulse_p2p.errors import EngineError, Unloadable, WaitTimeout
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.rollouts.text.language import Language
from pulse_p2p.updates.changes import Changes
from pulse_p2p.updates.snapshot import Served, Snapshot
from pulse_p2p.versions.replica_writer import ReplicaWriter

log = logging.getLogger(__name__)

_MOST_CRASHES = 3  # in a row, with no rollout or sparse update that worked in between
_RETRY_SECONDS = 120.0  # after a load that this machine failed at, since a game may let go of the card


class Updater:
    """For the engine's thread. `make_way` is called before a load, and must take all rows off the engine."""

    def __init__(
        self,
        engine: Updatable,
        writer: ReplicaWriter,
        make_way: Callable[[], None],
        goal: Callable[[], int] = lambda: 0,
    ) -> None:
        """The first load waits for the version `goal`, since one before it may have been rolled back."""
        self._engine, self._writer, self._make_way, self._goal = engine, writer, make_way, goal
        self.info: VersionInfo | None = None  # the version that the engine took last
        self.refusal, self._refused = "", 0  # why the last version was passed over, and which
        self._refused_until = math.inf
        self.crashes, self._voids = 0, writer.voids
        writer.feed.stage = self._stage

    @property
    def version(self) -> int:
        return self._engine.version

    @property
    def due(self) -> VersionInfo | None:
        newest, refused = self._writer.synced, self._refused if time.monotonic() < self._refused_until else 0
        if newest and not self.info and newest.version < self._goal():
            return None
        return newest if newest and newest.version > max(self.version, refused) else None

    @property
    def is_taken_back(self) -> bool:
        """Whether the swarm's owner has voided the engine's version. Only `unload` clears that."""
        return self._voids != self._writer.voids

    def update(self) -> dict[str, object] | None:
        """Takes the version that is due, and returns the fields of its `serving` event if it could."""
        while info := self.due:
            try:
                via = "sparse" if self._commit(info) else self._load()
                serving: dict[str, object] = {"version": self.info and self.info.version, "via": via}
                if self._writer.verify and (checksums := self._engine.checksums()):
                    serving["checksums"] = checksums
            except WaitTimeout:
                return None  # a load is needed, and the replica is between versions again
            except Crashed as error:
                self.crashes += 1
                if self.crashes > _MOST_CRASHES:
                    raise EngineError(f"{error} It has failed {self.crashes} times in a row.") from None
                log.warning("%s It will be started again.", error)
            except EngineError as error:
                # Once it has served on this machine, the fault is more likely the version's.
                if not (self.info or isinstance(error, Unloadable)):
                    raise
                self._pass_over(info.version, error)
            else:
                self.refusal, self._refused = "", 0
                return serving
        if not self.version:  # here the error's traceback has let go of what a failed load had built
            self._engine.close()
        return None

    def unload(self) -> None:
        """Frees the device, and the changes that waited for it."""
        self.refusal, self._refused, self._voids = "", 0, self._writer.voids
        self._writer.feed.forget(self)
        self._engine.close()

    def _stage(self, changes: Changes) -> None:
        """On the replica's thread, so that the engine need not stop for it."""
        try:
            self._engine.stage(changes)
        except (EngineError, RuntimeError) as error:  # `commit` does what is left
            log.debug("Version %d was not staged: %s", changes.version, error)

    def _commit(self, info: VersionInfo) -> bool:
        """Whether the changes were enough."""
        self._check(info)
        feed, engine = self._writer.feed, self._engine
        steps = feed.changes(self, info.version) if engine.version else None
        if not (steps and self.info and is_same_model(info, self.info)):
            return False
        try:
            engine.commit(steps)
        except Crashed:
            raise
        except EngineError as error:
            feed.forget(self)
            if engine.version:
                log.info("Version %d takes a dense reload, since %s.", info.version, error)
            else:
                log.warning("The update to version %d failed: %s. Reloading it.", info.version, error)
            return False
        feed.moved(self, info.version)
        self.info, self.crashes = info, 0
        return True

    def _load(self) -> str:
        writer, engine = self._writer, self._engine
        if not engine.version:
            self._make_way()  # already, since freezing hashes the whole replica
        with ExitStack() as frozen:
            self._check(info := frozen.enter_context(writer.frozen(timeout=0)))
            self._make_way()
            folder = writer.lend(nbytes) if (nbytes := engine.disk_bytes(info)) else None
            writer.feed.follow(self, info.version, as_stored=engine.takes_codes(info))
            weights = Served(writer.replica)
            try:
                via = engine.load(Snapshot(info, weights, folder, frozen.close))
            finally:
                if not (engine.version and engine.takes_changes):
                    writer.feed.forget(self)
        self.info = info
        return via

    def _check(self, info: VersionInfo) -> None:
        """Before anything is written, so that the engine keeps the version that it has."""
        new, old = info.manifest, self.info and self.info.manifest
        if old and (old.layout, old.files) == (new.layout, new.files):
            return
        self._engine.admit(info)
        try:
            Language.of(info)
        except EngineError as error:
            raise Unloadable(str(error)) from None
        check_version(info)

    def _pass_over(self, version: int, error: EngineError) -> None:
        self._refused_until = math.inf if isinstance(error, Unloadable) else time.monotonic() + _RETRY_SECONDS
        if (reason := str(error)) != self.refusal:
            meanwhile = f"serves version {self.version}" if self.version else "only passes weights on"
            log.warning(
                "Version %d cannot be served. %s Until one can, this node %s.", version, reason, meanwhile
            )
        self.refusal, self._refused = reason, version
