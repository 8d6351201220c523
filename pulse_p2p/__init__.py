"""Lossless peer-to-peer weight sync from an RL trainer to volunteer inference nodes.

The names below are the whole public surface. Those that need torch are imported when first used.
"""

import importlib
from typing import TYPE_CHECKING

from pulse_p2p.errors import (
    BadCheckpoint,
    BadInvite,
    BadPatch,
    Closed,
    EngineError,
    Halted,
    HomeError,
    InputError,
    LayoutChanged,
    MachineError,
    NeedsUpgrade,
    NetworkError,
    NoRoom,
    PulseError,
    WaitTimeout,
    WrongBase,
)

if TYPE_CHECKING:
    from pulse_p2p.nodes.follower import Follower
    from pulse_p2p.nodes.trainer.publisher import Publisher
    from pulse_p2p.rollouts.rollout import Rollout, VolunteerInfo
    from pulse_p2p.rollouts.trainer.audit.replaying import replay
    from pulse_p2p.swarm.tuning import Tuning
    from pulse_p2p.weights.inplace import apply, diff

__version__ = "0.1.0"
__all__ = [
    "BadCheckpoint",
    "BadInvite",
    "BadPatch",
    "Closed",
    "EngineError",
    "Follower",
    "Halted",
    "HomeError",
    "InputError",
    "LayoutChanged",
    "MachineError",
    "NeedsUpgrade",
    "NetworkError",
    "NoRoom",
    "Publisher",
    "PulseError",
    "Rollout",
    "Tuning",
    "VolunteerInfo",
    "WaitTimeout",
    "WrongBase",
    "apply",
    "diff",
    "replay",
]

_MODULES = {
    "Follower": "nodes.follower",
    "Publisher": "nodes.trainer.publisher",
    "Rollout": "rollouts.rollout",
    "VolunteerInfo": "rollouts.rollout",
    "Tuning": "swarm.tuning",
    "apply": "weights.inplace",
    "diff": "weights.inplace",
    "replay": "rollouts.trainer.audit.replaying",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
