"""Sets of chunks or blocks as the bits of an integer."""

from collections.abc import Iterable, Iterator
from random import Random


def full(count: int) -> int:
    return (1 << count) - 1


def of(members: Iterable[int]) -> int:
    """Through bytes, since each `|` would copy the whole number."""
    data = bytearray()
    for member in members:
        if member >> 3 >= len(data):
            data += bytes((member >> 3) + 1 - len(data))
        data[member >> 3] |= 1 << (member & 7)
    return from_bytes(bytes(data))


def lowest(bits: int) -> int:
    return (bits & -bits).bit_length() - 1


def members(bits: int) -> Iterator[int]:
    digits = f"{bits:b}"
    place = len(digits)
    while (place := digits.rfind("1", 0, place)) >= 0:
        yield len(digits) - 1 - place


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


def all_rarest(candidates: int, sets: Iterable[int]) -> int:
    return next(candidates & tier for tier in tiers(sets) if candidates & tier)


def rarest(candidates: int, sets: Iterable[int], random: Random, preferred: int = -1) -> int:
    """One of the candidates that the fewest sets hold: the preferred one, or else any."""
    best = all_rarest(candidates, sets)
    if preferred >= 0 and best >> preferred & 1:
        return preferred
    start = random.randrange(best.bit_length())
    return start + lowest(best >> start)


def runs(bits: int) -> Iterator[tuple[int, int]]:
    """The start and stop of each stretch of members."""
    edges = members(bits ^ bits << 1)
    return zip(edges, edges, strict=True)
