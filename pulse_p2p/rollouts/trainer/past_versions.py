"""What rollouts need of the versions since the trainer started. The ledger forgets whole manifests sooner."""

from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple, Self

from pulse_p2p.errors import WaitTimeout
from pulse_p2p.limits import RECALLED_VERSIONS
from pulse_p2p.records.manifest import Manifest
from pulse_p2p.records.version import VersionInfo


class Past(NamedTuple):
    version: int
    step: int | None
    line: int
    model: object  # equal for the same config and tokenizer

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        return cls(manifest.version, manifest.step, manifest.line, manifest.files or "no files")


class PastVersions:
    """One thread adds, and any may read."""

    def __init__(self, last: Callable[[], VersionInfo | None]) -> None:
        self._last = last
        self._known: OrderedDict[int, Past] = OrderedDict()

    @property
    def head(self) -> int:
        return info.version if (info := self._last()) else 0

    def is_superseded(self, line: int) -> bool:
        return line != self[self.head].line

    def add(self, manifest: Manifest) -> None:
        self._known[manifest.version] = Past.of(manifest)
        if len(self._known) > RECALLED_VERSIONS:
            self._known.popitem(last=False)

    def model(self, version: int) -> object:
        return known.model if (known := self._known.get(version)) else None

    def __getitem__(self, version: int) -> Past:
        if (last := self._last()) and last.version == version:  # it may not have been added yet
            return Past.of(last.manifest)
        if (known := self._known.get(version)) is None:
            raise WaitTimeout(f"Version {version} has been forgotten while this request waited.")
        return known
