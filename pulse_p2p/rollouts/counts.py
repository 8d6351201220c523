"""The counts of a node's work. Its telemetry holds them, which `rollouts` may not import."""

from typing import Protocol


class Counts(Protocol):
    tokens: int
    behind: int
    rollouts: int
    accepted: int | None
