"""Keeps each version's changes for those that have yet to take them, within a share of the model's size.

The replica follows the swarm at once, but an engine or a user's module takes a version when it can. Each is a
*holder* of some version, and the feed keeps the changes since. A holder that falls too far behind loses
them, and needs all the weights again.
"""

import logging
import math
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from pulse_p2p.checkpoints.tensors import Weights
from pulse_p2p.limits import BACKLOG_MODELS, MAX_BACKLOG_VERSIONS, MIB
from pulse_p2p.records.budget import UNLIMITED
from pulse_p2p.records.layout import Layout
from pulse_p2p.updates.binding import Binding
from pulse_p2p.updates.changes import Changes, Packer, packed_bytes
from pulse_p2p.updates.snapshot import Served
from pulse_p2p.weights.replica import Replica
from pulse_p2p.weights.transitions import Patched

log = logging.getLogger(__name__)

_DECODING_BYTES = 8 * MIB  # about what the blocks that are being decoded take of the room


class Intake:
    """A version's changes while they are decoded. Older ones make way. If they outgrow the room, all go."""

    def __init__(self, layout: Layout, most: int, shrink_to: Callable[[int], None]) -> None:
        room = min(int(BACKLOG_MODELS * layout.served.nbytes), most)
        self._room, self._shrink_to = max(room - _DECODING_BYTES, min(room, _DECODING_BYTES), MIB), shrink_to
        self.packer: Packer | None = Packer(layout, self._room)

    def add(self, patched: list[Patched]) -> None:
        if not (packer := self.packer):
            return
        left = self._room - packer.nbytes - sum(packed_bytes(change) for _, change, _ in patched)
        self._shrink_to(left)
        self.packer = None
        try:
            if left >= 0:
                for each in patched:
                    packer.add(*each)
                self.packer = packer
        except OSError as error:
            log.warning("A version's changes could not be kept for the engine: %s.", error.strerror)


class Feed:
    def __init__(self) -> None:
        self.stage: Callable[[Changes], None] = lambda _: None  # sees each before any holder can take it
        self.as_stored = False  # for a holder that takes codes and scales, and is then the only one
        self._lock = threading.RLock()
        self._holders = weakref.WeakKeyDictionary[Any, int]()
        self._bindings = weakref.WeakKeyDictionary[Any, Binding]()  # of the holders that are modules
        self._steps: dict[int, Changes] = {}  # by the version that each starts from, oldest first
        self._version, self._layout = 0, Layout.of((), {})

    @property
    def wanted(self) -> bool:
        return len(self._holders) > 0

    def intake(self, layout: Layout, most: int = UNLIMITED) -> Intake | None:
        """For the changes from the last version to the next, if they are of use. `layout` is as stored."""
        self._trim()
        if not (self.wanted and layout == self._layout):
            return None
        return Intake(layout if self.as_stored else layout.served, most, self._shrink_to)

    def add(self, version: int, layout: Layout, intake: Intake | None) -> None:
        """A whole version, with all its changes from the one before if they are known."""
        changes = intake.packer.finish(version) if intake and intake.packer else None
        if changes:
            self.stage(changes)
        with self._lock:
            self._steps = self._steps | {self._version: changes} if changes else {}
            self._version, self._layout = version, layout
            self._trim()

    def clear(self) -> None:
        """Version numbers may be used again, so nobody is known to hold any."""
        with self._lock:
            self._holders.clear()
            self.add(0, Layout.of((), {}), None)

    def follow(self, holder: object, version: int, *, as_stored: bool = False) -> None:
        """Keeps the changes since this version, at which the replica is frozen."""
        with self._lock:
            if as_stored != self.as_stored:
                self.as_stored, self._steps = as_stored, {}
                self._holders.clear()
            self._holders[holder] = version

    def forget(self, holder: object) -> None:
        with self._lock:
            self._holders.pop(holder, None)
            self._bindings.pop(holder, None)
            self._trim()

    def changes(self, holder: object, version: int) -> list[Changes] | None:
        """From the holder's version to this one, unless they are not all here."""
        with self._lock:
            start, path = self._holders.get(holder), []
            while start is not None and start != version and start in self._steps:
                path.append(self._steps[start])
                start = path[-1].version
        return path if start == version else None

    def moved(self, holder: object, version: int) -> None:
        """The changes stay until the next `intake`: freeing a 7B model's would add 0.1 s to a pause."""
        with self._lock:
            if holder in self._holders:  # or the feed has been cleared meanwhile
                self._holders[holder] = version

    def copy(self, model: Weights, replica: Replica, version: int, like: Any | None = None) -> None:
        """Of a replica that is frozen. A module is a holder from then on."""
        binding = Binding(model, weights := Served(replica), like)
        if isinstance(model, torch.nn.Module):
            self.forget(model)
        binding.copy(model, weights)
        if isinstance(model, torch.nn.Module) and binding.takes_changes:
            self._bindings[model] = binding
            self.follow(model, version)

    def scatter(self, model: torch.nn.Module) -> int | None:
        """Brings a module that `copy` has seen to the newest version, or returns None if it needs a copy."""
        steps = self.changes(model, newest := self._version)
        if steps is None or not self._bindings[model].write(model, steps):
            self.forget(model)
            return None
        self.moved(model, newest)
        return newest

    def _trim(self) -> None:
        with self._lock:
            oldest = max(min(self._holders.values(), default=math.inf), self._version - MAX_BACKLOG_VERSIONS)
            self._steps = {start: changes for start, changes in self._steps.items() if start >= oldest}

    def _shrink_to(self, nbytes: int) -> None:
        with self._lock:
            while self._steps and sum(changes.nbytes for changes in self._steps.values()) > nbytes:
                del self._steps[next(iter(self._steps))]
