"""What a node that is behind need not fetch: patches that outweigh their blocks, and spare chunks."""

from itertools import accumulate

from pulse_p2p.limits import HISTORY
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.swarm import bitset
from pulse_p2p.swarm.cache import VersionCache
from pulse_p2p.swarm.messages import Item

_PACKED = 0.7  # about what is left of bf16 weights on the wire
_TABLES = 16  # the goal's table is fetched to decide only if the patches are this many times its size


def blocks_are_cheaper(cache: VersionCache, info: VersionInfo, goal: int) -> tuple[bool, dict[Item, int]]:
    """The answer so far, and the records that could change it."""
    if cache.ledger.head - info.version >= HISTORY:
        return True, {}
    base, cost = info.manifest.digest, 0
    for version in range(info.version + 1, goal + 1):
        manifest = cache.manifest(version)
        if manifest is None:  # on its way
            return False, {}
        if not (manifest.patch and cache.patch_of(manifest)) or manifest.patch.base != base:
            return True, {}
        base = manifest.digest
        patch = cache.patches.get(version)
        cost += max(manifest.patch.size - (patch.have.bit_count() * patch.info.chunk_size if patch else 0), 0)
    # One patch is never much larger than its blocks, and it is what the others are passing around.
    if goal - info.version < 2:
        return False, {}
    if cost > _PACKED * info.layout.nbytes:
        return True, {}
    if cost < _TABLES * info.manifest.table.size:
        return False, {}
    if (target := cache.info(goal)) is None:
        return False, cache.lacking(goal)
    return cost > _PACKED * cache.differing(info, target), {}


def needless_chunks(cache: VersionCache, info: VersionInfo, version: int, absent: int) -> int:
    """The chunks of a later version that hold segments of `absent` blocks alone."""
    manifest = cache.manifest(version)
    if manifest is None or manifest.patch is None or manifest.layout != info.manifest.layout:
        return 0
    patch, first = manifest.patch, manifest.patch.opening
    # Until its table is here, the segments are taken to be like the last ones, or else all alike.
    sizes = (cache.info(version) or info).table.segment_sizes
    sizes = sizes if len(sizes) == len(info.layout.blocks) and any(sizes) else (1,) * len(info.layout.blocks)
    starts, needless = list(accumulate(sizes, initial=0)), 0
    for run in bitset.runs(absent):
        start, stop = (first + starts[place] * (patch.size - first) // starts[-1] for place in run)
        low, high = (
            -(-start // patch.chunk_size),
            patch.count if stop == patch.size else stop // patch.chunk_size,
        )
        needless |= bitset.full(max(high - low, 0)) << low
    return needless
