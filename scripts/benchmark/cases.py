"""The swarms that are measured on real sockets, and predicted by the simulator."""

import math
from dataclasses import dataclass, replace

from pulse_p2p.swarm.sim.network import CONE, SYMMETRIC, Link
from pulse_p2p.swarm.sim.swarm import MBIT, bound


def link(up: float, down: float = math.inf, *, latency: float = 0.0, dialable: bool = True) -> Link:
    """In Mbit/s."""
    return Link(up * MBIT, down * MBIT, latency, dialable)


def home(up: float, router: str = CONE) -> Link:
    return replace(link(up, dialable=False), router=router)


@dataclass(frozen=True)
class Case:
    title: str
    trainer: Link
    peers: list[Link]
    slow: list[Link]  # peers that take part, and are not waited for
    real: bool = False  # a real SmolLM2 patch, timed to `synced`; otherwise 20 MB, timed to `fetched`
    seed: Link | None = None  # the entry point, if the trainer is not
    falls_from: float = 0.0  # the Mbit/s of every uplink until all have joined

    @property
    def links(self) -> list[Link]:
        return [self.trainer, *self.peers, *self.slow, *filter(None, [self.seed])]

    def bound(self, patch_bytes: float) -> float:
        return bound(patch_bytes, self.trainer, self.peers)


_MIXED = [link(up) for up in (100, 2, 20, 5, 50, 10, 100, 2, 20, 5, 50, 10, 100, 10, 20, 50)]
_FAR = link(20, latency=0.025)

CASES = {
    "1mbit": Case("8 peers, 1 Mbit/s, real patch", link(1), [link(1)] * 8, [], real=True),
    "20mbit": Case("16 peers, 20 Mbit/s", link(20), [link(20)] * 16, []),
    "mixed": Case("16 peers, 2 to 100 Mbit/s; trainer 20", link(20), _MIXED, []),
    "slow": Case("15 at 20 Mbit/s, beside one at 2 both ways", link(20), [link(20)] * 15, [link(2, 2)]),
    "nat": Case(
        "16 at 20 Mbit/s, half not dialable", link(20), [link(20, dialable=n % 2 == 0) for n in range(16)], []
    ),
    "far": Case("8 at 20 Mbit/s, 100 ms round trip", _FAR, [_FAR] * 8, []),
    "homes8": Case("8 behind port-restricted NATs", link(20), [home(20)] * 8, []),
    "homes16": Case("16 behind port-restricted NATs", link(20), [home(20)] * 16, []),
    "seeded8": Case("8 and the trainer behind NATs, and a seed", home(20), [home(20)] * 8, [], seed=link(20)),
    "seeded16": Case(
        "16 and the trainer behind NATs, and a seed", home(20), [home(20)] * 16, [], seed=link(20)
    ),
    "routers": Case(
        "2 open, 11 port-restricted, 3 symmetric",
        link(20),
        [link(20)] * 2 + [home(20)] * 11 + [home(20, SYMMETRIC)] * 3,
        [],
    ),
    # At 20 Mbit/s, QUIC for 16 peers takes all of two cores.
    "homes16-8mbit": Case("16 behind port-restricted NATs, 8 Mbit/s", link(8), [home(8)] * 16, []),
    "routers-8mbit": Case(
        "2 open, 11 port-restricted, 3 symmetric, 8 Mbit/s",
        link(8),
        [link(8)] * 2 + [home(8)] * 11 + [home(8, SYMMETRIC)] * 3,
        [],
    ),
    "falling": Case(
        "8 that fall from 2 Gbit/s to 1 Mbit/s", link(1), [link(1)] * 8, [], real=True, falls_from=2000
    ),
    "falling-homes": Case(
        "the same, behind port-restricted NATs", link(1), [home(1)] * 8, [], real=True, falls_from=2000
    ),
}
