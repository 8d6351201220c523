"""What a mirror keeps: its last two snapshots with the versions since, and older ones while they fit."""

import math
from collections.abc import Mapping
from dataclasses import replace

from pulse_p2p.limits import MAX_SNAPSHOTS, MIRROR_MODELS
from pulse_p2p.records.mirror import Head

_LEAST_SNAPSHOTS = 2  # a joiner may still be reading the one before the newest


def room(head: Head, sizes: Mapping[str, int], model_bytes: int) -> float:
    """The bytes that may be added before a version has to go. `sizes` has every object, by its name."""
    if _count(head) <= _LEAST_SNAPSHOTS:
        return math.inf
    spare = sum(sizes[name] for name in unneeded(head, sizes))
    return MIRROR_MODELS * model_bytes - sum(sizes.values()) + spare


def within_limit(head: Head, sizes: Mapping[str, int], model_bytes: int) -> Head:
    while room(head, sizes, model_bytes) < 0:
        head = _without_oldest(head)
    return head


def within_cap(head: Head) -> Head:
    """With room for one more snapshot."""
    return _without_oldest(head) if _count(head) >= MAX_SNAPSHOTS else head


def unneeded(head: Head, sizes: Mapping[str, int]) -> list[str]:
    chains = {chain.folder: chain for chain in head.chains}
    return [
        name for name in sizes if not ((chain := chains.get(name.partition("/")[0])) and chain.needs(name))
    ]


def _count(head: Head) -> int:
    return sum(len(chain.snapshots) for chain in head.chains)


def _without_oldest(head: Head) -> Head:
    oldest, *others = head.chains
    if not (snapshots := oldest.snapshots[1:]):
        return replace(head, chains=tuple(others), spare=(*head.spare, oldest.folder))
    blobs = tuple(blob for blob in oldest.blobs if blob.until >= snapshots[0])
    return replace(head, chains=(replace(oldest, snapshots=snapshots, blobs=blobs), *others))
