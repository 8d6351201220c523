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


def rarest(candidates: int, offers: Iterable[int], random: Random) -> int:
    """A random one of the candidates that the fewest offers hold. Four offers or more count as the same."""
    once = twice = thrice = often = 0
    for offer in offers:
        once, twice, thrice, often = (
            once | offer,
            twice | once & offer,
            thrice | twice & offer,
            often | thrice & offer,
        )
    best = candidates & ~twice or candidates & ~thrice or candidates & ~often or candidates
    start = random.randrange(best.bit_length())
    return start + lowest(best >> start)
