"""How a node shares out its host memory between the weights and their patches."""

from dataclasses import dataclass

from pulse_p2p.limits import BLOCK_BYTES, MIB

UNLIMITED = 1 << 62
LEAST_MEMORY = 64 * MIB  # with less, the floors below would not fit

_BESIDE_WEIGHTS = 0.3  # in models: the least that is worth having for patches, beside weights in memory
_LEAST_CACHE = 16 * MIB  # small models would otherwise keep only a patch or two


@dataclass(frozen=True)
class Budget:
    """All in bytes. Each share is what a model of this size can use, or else a part of the memory."""

    model: int  # as it is stored; a seed holds none of it
    memory: int = UNLIMITED
    holds_weights: bool = True

    @property
    def is_on_disk(self) -> bool:
        return self.holds_weights and (1 + _BESIDE_WEIGHTS) * self.model + LEAST_MEMORY // 2 > self.memory

    @property
    def shelf(self) -> int:
        """For what has changed since the weights on disk were written."""
        return 3 * self.memory // 8 if self.is_on_disk else 0

    @property
    def patch(self) -> int:
        """The largest that it takes. A version with a larger one is fetched as blocks."""
        return max(self._spare // 3, _LEAST_CACHE)

    @property
    def cache(self) -> int:
        """For recent patches."""
        return max(min(self.model // 4, self._spare // 4), _LEAST_CACHE)

    @property
    def undos(self) -> int:
        """For overwritten values: four steps that change 1% of bf16 weights."""
        return max(min(self.model // 8, self._spare // 4), MIB)

    @property
    def backlog(self) -> int:
        """The most for changes that wait for an engine."""
        return 3 * self._spare // 8

    @property
    def blocks(self) -> int:
        """Asked for or arrived, and not in the replica yet: enough for many suppliers."""
        return min(max(min(self.model // 32, self._spare // 8), 4 * BLOCK_BYTES), 32 * BLOCK_BYTES)

    @property
    def total(self) -> int:
        """What the node can come to, above its idle size and without an engine."""
        if not self.holds_weights:
            return self.cache
        weights = min(self.shelf, self.model // 2) if self.is_on_disk else self.model
        return weights + self.cache + self.undos

    @property
    def _spare(self) -> int:
        return self.memory - (self.shelf if self.is_on_disk else self.model * self.holds_weights)
