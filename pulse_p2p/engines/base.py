"""What an engine is asked, what it answers, and where it gets its weights. It deals in token ids alone."""

from collections.abc import Container, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import torch

from pulse_p2p.records.version import VersionInfo
from pulse_p2p.records.work import Part, Row
from pulse_p2p.weights.replica import Replica
from pulse_p2p.weights.tensors import Weights


class Supply(Protocol):
    """A follower, as an engine sees it. Its calls raise `WaitTimeout` rather than wait for a resync."""

    @property
    def newest(self) -> VersionInfo | None: ...

    def frozen(self) -> AbstractContextManager[tuple[VersionInfo, Replica]]: ...

    def update(self, model: Weights) -> int: ...

    def is_sound(self, model: torch.nn.Module) -> bool:
        """Whether a module that `update` failed on still holds the version that it had."""


class Engine(Protocol):
    """Only one thread calls it, so a generation never meets an update."""

    version: int  # 0 while it holds no whole version
    batch_size: int  # rows that it would like at once
    built_from: VersionInfo | None  # a version with the same config and tokenizer as the one that it holds

    def sync(self, supply: Supply) -> None:
        """Takes on the newest whole version. After an error, `version` is 0 unless nothing was written."""

    def generate(self, rows: Sequence[Row], dropped: Container[int]) -> Iterator[list[Part]]:
        """Yields tokens as they are drawn, until each row has ended or is in `dropped`."""
