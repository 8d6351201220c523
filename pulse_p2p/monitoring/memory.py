"""Keeps what a monitor remembers in a home folder."""

from contextlib import suppress

from pulse_p2p.errors import HomeError
from pulse_p2p.monitoring.remembered import Remembered
from pulse_p2p.store.home import Home


class Memory:
    """It takes no lock, so a monitor can share a node's home."""

    def __init__(self, home: Home, swarm: bytes) -> None:
        self._home, self._name, self.last = home, f"monitor-{swarm.hex()[:16]}", Remembered()
        with suppress(HomeError):  # the swarm will tell most of it again
            self.last = home.read(self._name, Remembered) or self.last

    def keep(self, remembered: Remembered) -> None:
        if remembered != self.last:
            with suppress(OSError):  # the write says what is wrong
                self._home.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._home.write_if_room(self._name, remembered)
            self.last = remembered
