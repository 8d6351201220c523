"""The trainer's side of a version: what differs from the replica, taken while training waits."""

import logging
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass

import numpy as np

from cuda_ops.checksum import MODULUS
from pulse_p2p.checkpoints.source import Source
from pulse_p2p.checkpoints.tensors import TensorSource
from pulse_p2p.codec import checksum, pool
from pulse_p2p.codec.change import Change, compare
from pulse_p2p.errors import MachineError
from pulse_p2p.records.layout import Block, Layout, TensorSpec
from pulse_p2p.records.manifest import Table
from pulse_p2p.text import plain
from pulse_p2p.weights.grid import GridSource, in_turn
from pulse_p2p.weights.replica import Replica, allocate, block_hash

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Witness:
    """What a device knows of the new weights, by the place of each block."""

    checksums: list[int]
    read: Callable[[int], np.ndarray | None]  # by now it may have other bits, or none


@dataclass
class Capture:
    """New weights as changes to a replica. It is a source of them until it is committed.

    Keeping changes rather than a copy means that a publisher holds one model, not two.
    """

    layout: Layout
    replica: Replica
    changes: MutableMapping[bytes, Change]  # by block key
    fresh: frozenset[bytes]  # blocks that the replica does not hold
    added: dict[TensorSpec, np.ndarray]  # tensors that it does not have; it takes these over
    version: int | None = None  # once it is committed
    witness: Witness | None = None  # where the changes were found without a look at the replica
    signed: Table | None = None  # of the replica's version, where other ranks have found them

    @classmethod
    def take(cls, source: Source, replica: Replica, version: int, threads: int | None = None) -> "Capture":
        """Reads all of `source`, and keeps no reference to it. The replica is at `version`."""
        layout = replica.layout if source.layout == replica.layout else source.layout
        fresh = frozenset(block.key for block in layout.blocks if replica.versions.get(block.key) != version)
        added = {spec: allocate(spec) for spec in set(layout.tensors) - set(replica.layout.tensors)}

        def changes_of(block: Block) -> tuple[bytes, Change]:
            if block.key not in fresh:
                old = replica.read(block)
                change = (
                    source.changes(block, old)
                    if isinstance(source, TensorSource | GridSource)
                    else compare(old, source.read(block))
                )
                return block.key, change.compact(old)
            new = source.read(block)
            copy = (
                added[block.tensor][block.start : block.stop] if block.tensor in added else np.empty_like(new)
            )
            copy[:] = new
            return block.key, Change(None, copy)

        changes = [
            pair for blocks in in_turn(layout.blocks) for pair in pool.run(changes_of, blocks, threads)
        ]
        return cls(layout, replica, dict(changes), fresh, added)

    def mend(self) -> None:
        """Has blocks that the replica would get wrong taken from the witness and sent whole, or raises."""
        witness, signed = self.witness, self.signed
        if not (witness or signed):
            return

        def is_wrong(place: int) -> bool:
            block = self.layout.blocks[place]
            old = self.replica.read(block)
            if not witness:
                return signed is not None and block_hash(old) != signed.hash(place)
            total = checksum.of(old, 0) + checksum.difference(old, self.changes[block.key], 0)
            return total % MODULUS != witness.checksums[place]

        places = range(len(self.layout.blocks))
        for place in [place for place, wrong in enumerate(pool.run(is_wrong, places, None)) if wrong]:
            block, bits = self.layout.blocks[place], witness.read(place) if witness else None
            damage = f"A block of {plain(block.tensor.name)} was damaged in this machine's memory"
            self.fresh |= {block.key}
            if not witness or bits is None or checksum.of(bits, 0) != witness.checksums[place]:
                raise MachineError(f"{damage}. The next step that is published will mend it.")
            log.warning("%s, and has been copied from the GPU again.", damage)
            self.changes[block.key] = Change(None, bits)

    def base(self, block: Block) -> np.ndarray | None:
        return None if block.key in self.fresh else self.replica.read(block)

    def read(self, block: Block) -> np.ndarray:
        change = self.changes[block.key]
        if change.positions is None:
            return change.values
        bits = self.replica.read(block).copy()
        change.write(bits)
        return bits

    def commit(self, version: int) -> None:
        """Moves the replica to the new weights, freeing the changes as it goes."""
        self.replica.reshape(self.layout, self.added)
        for block in self.layout.blocks:
            change, undo = self.changes.pop(block.key), None
            if self.replica.keeps_undos and self.replica.versions.get(block.key) == version - 1:
                old, positions = self.replica.read(block), change.positions
                undo = Change(positions, old.copy() if positions is None else old[positions])
            with self.replica.writing(block, version, undo) as bits:
                change.write(bits)
        self.added, self.version = {}, version
