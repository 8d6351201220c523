"""What the trainer has of a rollout, which several volunteers and versions may have drawn in turn."""

import struct
from dataclasses import dataclass, field
from typing import NamedTuple

from pulse_p2p.records.work import Part
from pulse_p2p.rollouts.protocol import PackedPart, PackedScores


class Stretch(NamedTuple):
    """Tokens that one volunteer drew on one version. It lasts until the next one starts."""

    start: int
    peer: str
    version: int
    reread: bool  # this version read all earlier tokens; otherwise their cache was kept
    noise: str = ""  # that the volunteer has declared


@dataclass(slots=True)
class Stint:
    """One volunteer's part of a rollout, over any versions."""

    start: int
    peer: str
    receipt: bytes | None  # its latest signature; None from a released volunteer, which makes none


@dataclass(slots=True)
class Draft:
    """Its tokens stay packed, at 8 bytes each, since a swarm has many millions in flight."""

    count: int = 0
    last: bool = False
    stretches: list[Stretch] = field(default_factory=list)
    stints: list[Stint] = field(default_factory=list)
    packed: tuple[bytearray, ...] = ()
    prompt: PackedScores | None = None

    def add(
        self,
        part: PackedPart,
        peer: str,
        version: int,
        *,
        is_first: bool,
        noise: str = "",
        signs: bool = False,
    ) -> None:
        """`is_first` if it is the first that this volunteer sends, which must have read all before it."""
        before, reread = self.stretches[-1] if self.stretches else None, is_first or part.reread
        # Reading again changes nothing where this version had filled the whole cache anyway.
        if (
            not before
            or (before.peer, before.version) != (peer, version)
            or reread > before.reread
            or is_first
        ):
            self.stretches.append(Stretch(self.count, peer, version, reread, noise))
        if is_first:
            self.stints.append(Stint(self.count, peer, None))
        if signs:
            self.stints[-1].receipt = part.receipt
        self.packed = self.packed or tuple(bytearray() for _ in range(4))
        more = part.tokens, part.logprobs, part.other_tokens, part.other_logprobs
        for held, new in zip(self.packed, more, strict=True):
            held.extend(new)
        self.count, self.last, self.prompt = self.count + part.count, part.last, self.prompt or part.prompt

    def tokens(self) -> tuple[int, ...]:
        return struct.unpack(f"<{self.count}I", self.packed[0]) if self.count else ()

    def part(self, row: int = 0) -> Part:
        if not self.count:
            return Part.of(row, (), ())
        tokens, logprobs, others, other_logprobs = map(bytes, self.packed)
        return PackedPart(
            row, tokens, logprobs, others, other_logprobs, self.last, False, self.prompt
        ).unpacked()

    def versions(self) -> list[int]:
        return [
            each.version
            for each, stop in with_ends(self.stretches, self.count)
            for _ in range(each.start, stop)
        ]

    def peer_at(self, place: int) -> str:
        return next(each.peer for each in reversed(self.stretches) if each.start <= place)


def with_ends(stretches: list[Stretch], count: int) -> list[tuple[Stretch, int]]:
    return list(zip(stretches, [*(each.start for each in stretches[1:]), count], strict=True))
