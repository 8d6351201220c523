"""What an engine is asked, what it answers, and where it gets its weights. It deals in token ids alone."""

from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol, runtime_checkable

import torch

from pulse_p2p.checkpoints.tensors import Weights
from pulse_p2p.engines.cards import Hardware
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.records.work import Failure, Part, Row
from pulse_p2p.weights.packing import Packed
from pulse_p2p.weights.replica import Replica


class Supply(Protocol):
    """A follower, as an engine sees it. Its calls raise `WaitTimeout` rather than wait for a resync."""

    @property
    def newest(self) -> VersionInfo | None: ...

    def frozen(self) -> AbstractContextManager[tuple[VersionInfo, Replica]]: ...

    def update(self, model: Weights) -> int: ...

    def scatter(self, model: torch.nn.Module) -> int | None:
        """As `update`, but returns None rather than copy all the weights."""

    def upload_ahead(self, device: torch.device | None) -> None:
        """Has each version's changes sent to this device as they arrive, while the engine is still busy."""

    def is_sound(self, model: torch.nn.Module) -> bool:
        """Whether a module that `update` failed on still holds the version that it had."""

    def follow(self, holder: object, version: int | None) -> None:
        """Has the changes since this version kept for `holder`, or none. Begin while it is frozen."""

    def changes(self, holder: object) -> tuple[VersionInfo, list[Packed]] | None:
        """The newest whole version, and the way to it in order, if that has been kept."""

    def folder(self, nbytes: int) -> Path:
        """Where this much may be written, within the disk quota. Call it while frozen."""

    def withdraw(self) -> None:
        """Tells the trainer to send no work until `sync` has returned."""


class Engine(Protocol):
    """Only one thread calls it, but for `close`, so an update always falls between two steps."""

    name: str
    device_name: str
    hardware: Hardware
    version: int  # 0 while it holds no whole version
    built_from: VersionInfo | None  # a version with the same config and tokenizer as the one that it holds
    abilities: frozenset[str]  # see `pulse_p2p.records.work.SETTINGS`

    @property
    def batch_size(self) -> int:
        """Rows that it has room for at once. After it has handed one back, no more than it has kept."""

    @property
    def context(self) -> int:
        """The most tokens, prompt and rollout, that a row may reach. It is given no row that could go beyond.

        The trainer groups volunteers by it, so a length that depends on memory should be a round number.
        """

    def admit(self, info: VersionInfo) -> None:
        """Raises `Unservable` for a model that it, or its cards, cannot serve. Any thread may call it.

        Until it has served one, it raises `EngineError` if other programs hold the memory that it needs.
        """

    def sync(self, supply: Supply) -> Mapping[str, object] | None:
        """Takes on the newest whole version, and may return further fields for the `serving` event.

        After an error, `version` is 0 unless nothing was written. Only `Unloadable` lets the node go on.
        """

    def generate(self, rows: Sequence[Row], dropped: Container[int]) -> Iterator[list[Part]]:
        """Runs a fixed batch: these rows together, and nothing else, so that their rounding repeats.

        Yields tokens as they are drawn, until each row has ended or is in `dropped`.
        """

    def release(self, supply: Supply) -> None:
        """Frees the device, until the next `sync`. No row is running."""

    def close(self) -> None:
        """Cuts short whatever would keep the calling thread waiting."""


@runtime_checkable
class ContinuousEngine(Engine, Protocol):
    """One whose rows come and go by themselves. They go on after a `sync`, on the new version."""

    def add(self, number: int, row: Row) -> None:
        """The row waits until there is room for it. Its parts carry `number`."""

    def abort(self, number: int) -> None:
        """Nothing more comes for this row. It may have ended already."""

    def step(self) -> list[Part | Failure]:
        """Returns soon, with whatever has been drawn. If it raises, the caller aborts every row.

        A row whose `Failure` is `Returned` has lost its room to others, and goes on later or elsewhere.
        """
