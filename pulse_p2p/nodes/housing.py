"""How much memory a node takes, and so whether its weights lie in memory or on disk."""

from pulse_p2p.errors import MachineError, NoRoom
from pulse_p2p.machine import more_memory
from pulse_p2p.records.budget import LEAST_MEMORY, Budget
from pulse_p2p.records.manifest import Manifest
from pulse_p2p.store.archive import written_for
from pulse_p2p.store.follower_store import JOIN_MODELS, SHELF_MODELS
from pulse_p2p.text import size

# Of the memory that is free, by default. An engine on the host takes half of that for its cache.
_SHARE, _SHARE_BESIDE_ENGINE = 0.75, 0.4
_RESTING_MODELS = 0.125
_USUAL_PATCH, _USUAL_PATCH_ON_GRID = 0.004, 0.0005  # in models, until the swarm has published one
_VERSIONS_A_DAY = 24 * 60


class Housing:
    """`free` is the machine's memory before the node began, and `most` is `--max-memory`."""

    def __init__(self, free: int, most: int | None, *, holds_weights: bool = True) -> None:
        self.is_resting = False
        self._free, self._most, self._holds_weights = free, most, holds_weights
        self.room = 0  # for the weights on disk, when it last began to rest
        self._engine = self._first_room = 0  # the engine's memory, and the room when it met the model

    def plan(self, model: int) -> Budget:
        spare = self._free - self._engine
        share = _SHARE_BESIDE_ENGINE if self._engine > self._free // 8 else _SHARE
        memory = min(self._most, spare) if self._most else int(share * spare)
        if not self._most and Budget(model, memory).is_on_disk and self._first_room < SHELF_MODELS * model:
            memory = spare  # which may yet do without the disk
        if self.is_resting and self.room >= SHELF_MODELS * model:
            memory = min(memory, int(_RESTING_MODELS * model))
        return Budget(model, max(memory, LEAST_MEMORY), self._holds_weights)

    def prepare(self, manifest: Manifest, engine: int, room: int) -> Budget:
        """For this model, an engine that takes that much host memory, and that much disk."""
        self._engine, self._first_room, self.room = engine, room, room
        if self._free < engine + LEAST_MEMORY:
            needed = engine + LEAST_MEMORY
            raise MachineError(
                f"This node needs {size(needed)} of memory, and {size(self._free)} is free."
                f" {more_memory(needed) or 'Use a larger machine'}."
            )
        budget = self.plan(manifest.model_bytes)
        if budget.is_on_disk and room < (needed := int(SHELF_MODELS * budget.model)):
            raise NoRoom(
                f"The weights ({size(budget.model)}) do not fit in {size(budget.memory)} of memory."
                f" On disk they need {size(needed)}, and there is room for {size(max(room, 0))}."
                " Free some space, raise --max-disk if you gave it, or put --home on a larger disk."
            )
        return budget


def disk_needed(manifest: Manifest, budget: Budget) -> int:
    """At the most, which is during the first join."""
    stored = manifest.model_bytes + (manifest.files.size if manifest.files else 0)
    return int((JOIN_MODELS + budget.is_on_disk) * stored)


def daily_writes(manifest: Manifest, budget: Budget) -> str:
    usual = (_USUAL_PATCH_ON_GRID if manifest.served_bytes else _USUAL_PATCH) * manifest.model_bytes
    is_step = manifest.patch and manifest.patch.opening  # rather than one that brings another model
    each = written_for(manifest.patch.size if manifest.patch and is_step else int(usual), budget)
    return f"With a version a minute, it will write about {size(_VERSIONS_A_DAY * each)} to disk a day."
