"""What an engine is told, and what it answers. It deals in token ids and numpy, and asks for nothing."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from pulse_p2p.engines.cards import Hardware
from pulse_p2p.errors import EngineError
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.records.work import Failure, Part, Row
from pulse_p2p.updates.changes import Changes
from pulse_p2p.updates.snapshot import Snapshot


class Crashed(EngineError):
    """The engine's process has died or has had to be ended. The next `load` starts another."""


class Updatable(Protocol):
    """All that it takes to keep an engine on the newest version."""

    takes_changes: bool  # of the model that it has loaded; if not, each version takes a `load`

    @property
    def version(self) -> int:
        """0 while it holds no whole version."""

    def admit(self, info: VersionInfo) -> None:
        """From any thread. Raises `Unservable` for a model that it cannot serve. `fit.py` judges the size."""

    def takes_codes(self, info: VersionInfo) -> bool:
        """Whether it computes on this model's codes and scales, and so is given the changes to those."""

    def disk_bytes(self, info: VersionInfo) -> int:
        """What `load` will write to the snapshot's folder."""

    def load(self, snapshot: Snapshot) -> str:
        """It has no rows. Says "reload" if only its weights had to be replaced, and otherwise "start"."""

    def stage(self, changes: Changes) -> None:
        """From any thread, while it generates: brings them near the device, to shorten `commit`.

        It must not keep them alive, since the node drops changes that take too much memory.
        """

    def commit(self, steps: Sequence[Changes]) -> None:
        """Writes the changes of one version after another, staged or not. Its rows go on, on the last.

        After an `EngineError`, `version` is 0 unless nothing was written.
        """

    def checksums(self) -> dict[str, str]:
        """Its own, for `--verify`, of weights that the node cannot check."""

    def close(self) -> None:
        """Frees the device, until the next `load`. It has no rows."""


class Engine(Updatable, Protocol):
    """One thread makes all calls that do not say otherwise, so an update always falls between two steps."""

    name: str
    device_name: str
    hardware: Hardware
    abilities: frozenset[str]  # see `pulse_p2p.records.work.SETTINGS`

    @property
    def places(self) -> int:
        """Rows that it has room for at once. After it has handed one back, no more than it has kept."""

    @property
    def context(self) -> int:
        """The most tokens, prompt and rollout, that a row may reach. It is given no row that could go beyond.

        The trainer groups volunteers by it, so a length that depends on memory should be a round number.
        """

    def add(self, rows: Mapping[int, Row], *, is_fixed: bool = False) -> None:
        """Each waits until there is room for it, and its parts carry its number.

        A fixed batch comes to an empty engine, and has it to itself. Its rows all run at once, or it fails.
        """

    def abort(self, number: int) -> None:
        """Nothing more comes for this row. It may have ended already."""

    def step(self) -> list[Part | Failure]:
        """Returns soon, with whatever has been drawn. If it raises, the caller aborts every row.

        A row whose `Failure` is `Returned` has lost its room to others, and goes on later or elsewhere.
        """

    def interrupt(self) -> None:
        """From any thread, as the node shuts down: ends whatever would keep a call waiting, for good."""
