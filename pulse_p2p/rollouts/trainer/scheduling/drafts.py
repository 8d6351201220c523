"""What the trainer has of a rollout, which several volunteers and versions may have drawn in turn."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pulse_p2p.records.work import SCORED, Part, PromptScores

_LEAST_LIKELY = -40.0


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
    receipt: bytes  # its latest signature


@dataclass(slots=True)
class Draft:
    """Its tokens stay packed, at 8 bytes each, since a swarm has many millions in flight."""

    count: int = 0
    last: bool = False
    stretches: list[Stretch] = field(default_factory=list)
    stints: list[Stint] = field(default_factory=list)
    prompt: PromptScores | None = None
    is_counted: bool = False  # as returned, or as thrown away
    _drawn: bytearray = field(default_factory=bytearray)
    _others: bytearray = field(default_factory=bytearray)
    _experts: bytearray = field(default_factory=bytearray)

    def add(self, part: Part, peer: str, receipt: bytes = b"", *, is_first: bool, noise: str) -> None:
        """`is_first` if it is the first that this volunteer sends, which must have read all before it."""
        before, reread = self.stretches[-1] if self.stretches else None, is_first or part.reread
        # Reading again changes nothing where this version had filled the whole cache anyway.
        if is_first or not before or before.version != part.version or reread > before.reread:
            self.stretches.append(Stretch(self.count, peer, part.version, reread, noise))
        if is_first or not before:
            self.stints.append(Stint(self.count, peer, receipt))
        self.stints[-1].receipt = receipt
        self._drawn += part.drawn.tobytes()
        self._others += part.others.tobytes()
        self._experts += part.experts
        self.count, self.last, self.prompt = (
            self.count + len(part.drawn),
            part.last,
            self.prompt or part.prompt,
        )

    def part(self) -> Part:
        drawn, others = (np.frombuffer(bytes(held), SCORED) for held in (self._drawn, self._others))
        return Part(0, drawn, others, self.last, prompt=self.prompt, experts=bytes(self._experts))

    @property
    def is_outlandish(self) -> bool:
        """Whether it claims a token that no plain draw gives, which would wreck an importance weight."""
        return bool(np.frombuffer(bytes(self._drawn), SCORED)["logprob"].min() < _LEAST_LIKELY)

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
