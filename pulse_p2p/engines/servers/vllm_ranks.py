"""The node's side of `worker/in_vllm.py`."""

import hashlib
import json
from abc import abstractmethod
from typing import Any

from pulse_p2p.engines.servers import adapter
from pulse_p2p.engines.servers.ranks import Ranks
from pulse_p2p.engines.servers.server import CALL_SECONDS, LONG_CALL_SECONDS
from pulse_p2p.engines.servers.workspace import LoaderFailed
from pulse_p2p.errors import EngineError, Unservable
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.text import plain

ADAPTER_NAME = "pulse-adapter"

_EMPTY = hashlib.sha256().hexdigest()  # of the stumps that some quantisations leave
_LORA_RANKS = 8, 16, 32, 64, 128, 256, 320, 512  # that --max-lora-rank may be
_UNSERVED = "use_dora", "lora_bias", "fan_in_fan_out", "target_parameters"


def lora_rank(info: VersionInfo) -> int:
    """What --max-lora-rank must be at least; 0 without an adapter. Raises for one that vLLM cannot serve."""
    if (config := adapter.config_of(info)) is None:
        return 0
    settings = json.loads(config)
    if not (flaw := next((key for key in _UNSERVED if settings.get(key)), None)):
        try:
            rank = max([settings["r"], *(settings.get("rank_pattern") or {}).values()])
            return min(each for each in _LORA_RANKS if each >= rank)
        except (KeyError, TypeError, ValueError, AttributeError):
            flaw = f"no rank from 1 to {_LORA_RANKS[-1]}"
    raise Unservable(
        f"This swarm's LoRA adapter has {flaw}, so it needs `pulse serve --engine transformers`."
    )


class VllmRanks(Ranks):
    adapter_id: int

    @classmethod
    def check_adapter(cls, info: VersionInfo) -> None:
        lora_rank(info)

    @abstractmethod
    def on_ranks(self, method: str, *arguments: str, seconds: float = CALL_SECONDS) -> list[Any]:
        """Calls a method of every worker, and returns what those of one replica answer."""

    def run_job(self) -> None:
        self._reported("pulse_update")

    def reload(self) -> None:
        try:
            self._reported("pulse_reload", seconds=LONG_CALL_SECONDS)
        except LoaderFailed as error:  # it may have left layers without their tensors
            raise EngineError(str(error)) from None

    def adapt(self) -> None:
        if not self.workspace.show_adapter():
            return
        unused = self._reported("pulse_adapt", ADAPTER_NAME, str(self.adapter_id))
        if ignored := set.intersection(*map(set, unused)):  # each stage of a pipeline has only some layers
            raise LoaderFailed(
                f"it would leave out the adapter's {plain(min(ignored), 100)}. Give it no"
                " --lora-target-modules, and for an adapter of embeddings --enable-lora-embedding-modules"
            )

    def _reported(self, method: str, *arguments: str, seconds: float = CALL_SECONDS) -> list[Any]:
        with self.workspace.reported_by(self.ranks):
            return self.on_ranks(method, str(self.workspace.path), *arguments, seconds=seconds)


def without_stumps(checksums: dict[str, str]) -> dict[str, str]:
    return {name: digest for name, digest in checksums.items() if digest != _EMPTY}
