"""The first release's manual named this module."""

from pulse_p2p.swarm.tuning import Tuning

__all__ = ["Tuning"]
