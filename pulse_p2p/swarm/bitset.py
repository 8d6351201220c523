"""Sets of chunks or blocks as the bits of an integer."""

from collections.abc import Iterable, Iterator
from random import Random


def full(count: int) -> int:
    return (1 << count) - 1


def of(members: Iterable[int]) -> int:
    bits = 0
    for member in members:
        bits |= 1 << member
    return bits


def lowest(bits: int) -> int:
    return (bits & -bits).bit_length() - 1


def members(bits: int) -> Iterator[int]:
    while bits:
        yield lowest(bits)
        bits &= bits - 1


def to_bytes(bits: int) -> bytes:
    return bits.to_bytes((bits.bit_length() + 7) // 8, "little")


def from_bytes(data: bytes) -> int:
    return int.from_bytes(data, "little")


def tiers(sets: Iterable[int]) -> tuple[int, ...]:
    """Masks of what is in none of the sets, in at most one, at most two, at most three, and any number."""
    once = twice = thrice = often = 0
    for bits in sets:
        once, twice, thrice, often = (
            once | bits,
            twice | once & bits,
            thrice | twice & bits,
            often | thrice & bits,
        )
    return ~once, ~twice, ~thrice, ~often, -1


def rarest(candidates: int, sets: Iterable[int], random: Random, preferred: int = -1) -> int:
    """One of the candidates that the fewest sets hold: the preferred one, or else any."""
    best = next(candidates & tier for tier in tiers(sets) if candidates & tier)
    if preferred >= 0 and best >> preferred & 1:
        return preferred
    start = random.randrange(best.bit_length())
    return start + lowest(best >> start)


def runs(bits: int) -> Iterator[tuple[int, int]]:
    """The start and stop of each stretch of members."""
    edges = members(bits ^ bits << 1)
    return zip(edges, edges, strict=True)
