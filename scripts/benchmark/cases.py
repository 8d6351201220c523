"""The swarms that are measured on real sockets, and predicted by the simulator."""

import math
from dataclasses import dataclass

from pulse_p2p.swarm.sim.network import Link
from pulse_p2p.swarm.sim.swarm import MBIT, bound


def link(up: float, down: float = math.inf, *, latency: float = 0.0, dialable: bool = True) -> Link:
    """In Mbit/s."""
    return Link(up * MBIT, down * MBIT, latency, dialable)


@dataclass(frozen=True)
class Case:
    title: str
    trainer: Link
    peers: list[Link]
    slow: list[Link]  # peers that take part, and are not waited for
    real: bool = False  # a real SmolLM2 patch, timed to `synced`; otherwise 20 MB, timed to `fetched`
    direct: bool = False  # also time everyone downloading from the trainer, which no other link would change

    @property
    def links(self) -> list[Link]:
        return [self.trainer, *self.peers, *self.slow]

    def bound(self, patch_bytes: float) -> float:
        return bound(patch_bytes, self.trainer, self.peers)


_MIXED = [link(up) for up in (100, 2, 20, 5, 50, 10, 100, 2, 20, 5, 50, 10, 100, 10, 20, 50)]
_FAR = link(20, latency=0.025)

CASES = {
    "1mbit": Case("8 peers, 1 Mbit/s, real patch", link(1), [link(1)] * 8, [], real=True, direct=True),
    "20mbit": Case("16 peers, 20 Mbit/s", link(20), [link(20)] * 16, [], direct=True),
    "mixed": Case("16 peers, 2 to 100 Mbit/s; trainer 20", link(20), _MIXED, []),
    "slow": Case("15 at 20 Mbit/s, beside one at 2 both ways", link(20), [link(20)] * 15, [link(2, 2)]),
    "nat": Case(
        "16 at 20 Mbit/s, half not dialable", link(20), [link(20, dialable=n % 2 == 0) for n in range(16)], []
    ),
    "far": Case("8 at 20 Mbit/s, 100 ms round trip", _FAR, [_FAR] * 8, []),
}
