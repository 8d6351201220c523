"""The calls of an engine that go to its batcher."""

from collections.abc import Mapping

from pulse_p2p.engines.batching.batcher import Batcher
from pulse_p2p.errors import EngineError
from pulse_p2p.records.work import COUNTS_DRAWN, GUMBEL, SETTINGS, Failure, Part, Row

CPU_ROWS = 32  # more gain little there


class BatchingEngine:
    abilities = frozenset({*SETTINGS, COUNTS_DRAWN, GUMBEL})
    _batcher: Batcher | None = None
    _version = 0

    @property
    def version(self) -> int:
        return self._version

    @property
    def places(self) -> int:
        return self._batcher.places if self._batcher else 0

    @property
    def context(self) -> int:
        return self._batcher.context if self._batcher else 0

    def disk_bytes(self, info: object) -> int:
        return 0

    def checksums(self) -> dict[str, str]:
        """None, since each update compares them with the replica's."""
        return {}

    def add(self, rows: Mapping[int, Row], *, is_fixed: bool = False) -> None:
        for number, row in rows.items():
            self._whole().add(number, row, is_fixed=is_fixed)

    def abort(self, number: int) -> None:
        if self._batcher:
            self._batcher.abort(number)

    def step(self) -> list[Part | Failure]:
        news = self._whole().step()
        for part in news:
            if isinstance(part, Part):
                part.version = self._version
        return news

    def _whole(self) -> Batcher:
        if not (self._batcher and self.version):
            raise EngineError("The engine holds no whole version.")
        return self._batcher
