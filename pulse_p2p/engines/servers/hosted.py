"""A user's own vLLM server, as an engine that the node runs inside. Its requests never pass the node.

Weights change only while vLLM is paused. The pause drops every cache, so a running request reads its text
again, and each token is what the version in its label makes of the text before it. After any doubt, vLLM
stays paused until it has loaded a version in full.
"""

import asyncio
import json
import math
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from pulse_p2p.checkpoints.config import read_config
from pulse_p2p.engines.loadable import check_family
from pulse_p2p.engines.model_config import ModelConfig
from pulse_p2p.engines.servers import edits, probe
from pulse_p2p.engines.servers.server import CALL_SECONDS, LONG_CALL_SECONDS
from pulse_p2p.engines.servers.vllm_ranks import VllmRanks, lora_rank, without_stumps
from pulse_p2p.engines.servers.workspace import Workspace
from pulse_p2p.errors import Closed, EngineError, Unservable
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.records.work import Row
from pulse_p2p.text import plain
from pulse_p2p.updates.changes import Changes
from pulse_p2p.updates.snapshot import Snapshot

NO_VERSION = "none"  # the label while it holds none
EXPORT = "`pulse join INVITE --export DIR` writes the swarm's model"

_LOOK_SECONDS = 0.2
_REREADING_SHARE, _LONGEST_REST = 1 / 4, 120.0  # of its time; and seconds
# Settings that trainers change or add, and that leave the model's arithmetic alone.
_HARMLESS = (
    *("_name_or_path", "architectures", "transformers_version", "use_cache", "dtype", "_token_id"),
    *("dropout", "initializer_range", "aux_loss_coef", "output_router_logits", "max_position_embeddings"),
)


class Client(VllmRanks):
    """vLLM's engine client, for a thread other than that of its event loop."""

    adapter_id = 1 << 30  # vLLM numbers the user's own from 1

    def __init__(self, client: Any, loop: asyncio.AbstractEventLoop) -> None:
        self._client, self._loop, self.is_interrupted = client, loop, False
        self.ranks = client.vllm_config.parallel_config.world_size_across_dp

    def pause(self) -> None:
        """It answers new requests with 503."""
        self._call(self._client.pause_generation(mode="abort"))

    def hold(self) -> None:
        """Running requests and new ones wait."""
        self._call(self._client.pause_generation(mode="keep", clear_cache=True))

    def resume(self) -> None:
        self._call(self._client.resume_generation())

    def label(self, version: object) -> None:
        self._call(self._client.update_weight_version(str(version)))

    def on_ranks(self, method: str, *arguments: str, seconds: float = CALL_SECONDS) -> list[Any]:
        return self._call(self._client.collective_rpc(method, args=arguments), seconds)

    def checksums(self) -> dict[str, str]:
        found = self._call(self._client.compute_weight_checksums(), LONG_CALL_SECONDS)
        return without_stumps({name: digest for rank in found for name, digest in rank.items()})

    def answer(self, info: VersionInfo) -> list[float]:
        """As `probe.answer`."""
        found = self._call(self._ask(probe.question(info)))
        return found if all(map(math.isfinite, found)) else []

    def time_queue(self, info: VersionInfo) -> Future[float]:
        """The seconds until a request that is sent now, behind all others, gets a token."""

        async def timed(row: Row, began: float) -> float:
            with suppress(Exception):  # a full queue refuses it, and then the longest time is assumed
                await self._ask(row)
                return time.monotonic() - began
            return math.inf

        return asyncio.run_coroutine_threadsafe(timed(probe.question(info), time.monotonic()), self._loop)

    async def _ask(self, row: Row) -> list[float]:
        from vllm import SamplingParams
        from vllm.inputs import tokens_input

        ranked, most = row.sampling.top_logprobs, self._client.model_config.max_logprobs
        ranked = ranked if most < 0 else min(ranked, most)
        settings = SamplingParams(max_tokens=1, temperature=0, logprobs=ranked, detokenize=False)
        outputs = self._client.generate(tokens_input(list(row.prompt)), settings, "pulse-probe")
        *_, last = [output async for output in outputs]
        return sorted(each.logprob for each in last.outputs[0].logprobs[0].values())

    def _call(self, call: Any, seconds: float = CALL_SECONDS) -> Any:
        """`call` is a coroutine."""
        if self.is_interrupted:
            call.close()
            raise Closed("vLLM is shutting down.")
        future = asyncio.run_coroutine_threadsafe(call, self._loop)
        for _ in range(int(seconds / _LOOK_SECONDS)):
            if wait([future], _LOOK_SECONDS).done or self.is_interrupted:
                break
        if self.is_interrupted or self._client.errored:
            raise Closed("vLLM is shutting down.")
        try:
            return future.result(0)
        except Exception as error:  # noqa: BLE001 - whatever its workers raise, or a time-out
            raise EngineError(f"{call.__name__} failed with {plain(repr(error), 300)}") from None


class HostedEngine:
    def __init__(self, client: Client, config: dict[str, Any], lora_rank: int) -> None:
        """The rest describe the server: its model's config.json, and --max-lora-rank, or 0 without LoRA."""
        self._client, self._config, self._lora_rank = client, config, lora_rank
        self.version, self.takes_changes = 0, False
        self._probed: VersionInfo | None = None
        self._is_sparse = self._is_closed = False
        self._resumed_at, self._rereading = 0.0, Future[float]()

    @property
    def is_resting(self) -> bool:
        """From updates. If they came as fast as its requests read their text again, none would get on."""
        seconds = self._rereading.result() if self._rereading.done() else math.inf
        rest = min(seconds / _REREADING_SHARE, _LONGEST_REST)
        return bool(self.version) and time.monotonic() < self._resumed_at + rest

    def admit(self, info: VersionInfo) -> None:
        check_family(info)
        if difference := _difference(self._config, ModelConfig.of(info).file):
            raise Unservable(f"vLLM was started on another model: {difference}. {EXPORT}; start it on that.")
        if (rank := lora_rank(info)) > self._lora_rank:
            flags = f"--enable-lora --max-lora-rank {rank}"
            raise Unservable(f"This swarm trains a LoRA adapter. Start vLLM with {flags}.")
        if self._probed and info.served != self._probed.served:
            raise Unservable("Its tensors are not those that vLLM was started with. Restart vLLM.")

    def takes_codes(self, info: VersionInfo) -> bool:
        return False

    def disk_bytes(self, info: VersionInfo) -> int:
        return sum(spec.nbytes for spec in info.served.specs.values())

    def load(self, snapshot: Snapshot) -> str:
        assert snapshot.folder, "it has asked for room on disk"
        client, info, via = self._client, snapshot.info, "reload" if self._probed else "start"
        if not self._probed:
            client.workspace = Workspace(snapshot.folder)
        # Should the disk fail, it goes on with its last version, which the next changes would not fit.
        self.takes_changes = False
        try:
            client.workspace.write_model(snapshot)
            with self._held(info.version):
                client.reload()
                if not self._probed:
                    self._probe(info)
                client.adapt()
        except EngineError as error:
            raise EngineError(f"vLLM cannot load the weights: {str(error).removesuffix('.')}.") from None
        finally:
            client.workspace.drop_model()
        self.takes_changes = self._is_sparse
        return via

    def stage(self, changes: Changes) -> None:
        """The ranks map the changes where they lie."""

    def commit(self, steps: Sequence[Changes]) -> None:
        assert self._probed, "it holds a version"
        if obstacle := edits.obstacle(self._probed.served, steps):
            raise EngineError(plain(obstacle))
        with self._client.workspace.job(self._probed.served, steps), self._held(steps[-1].version):
            self._client.update(steps)

    def checksums(self) -> dict[str, str]:
        return self._client.checksums()

    def close(self) -> None:
        """The card is the user's to free. It only stops generating."""
        self.version = 0
        if self._probed and not self._is_closed:
            self._client.pause()
            self._client.label(NO_VERSION)
            self._is_closed = True

    @contextmanager
    def _held(self, version: int) -> Iterator[None]:
        """After an error, it stays paused."""
        self.version, self._is_closed = 0, False
        self._client.hold()
        yield
        self._client.label(version)
        self._client.resume()
        assert self._probed
        self.version, self._resumed_at = version, time.monotonic()
        self._rereading = self._client.time_queue(self._probed)

    def _probe(self, info: VersionInfo) -> None:
        """The server takes no requests yet, so it may run on the probe's weights."""
        self._client.resume()
        obstacle = probe.examine(self._client, info, partial(self._client.answer, info))
        self._client.hold()
        probe.tell("vLLM", obstacle)
        self._probed, self._is_sparse = info, not obstacle


def _difference(own: dict[str, Any], swarms: bytes) -> str | None:
    """A setting by which the same weights would give other numbers. transformers fills in the defaults."""
    try:
        configs = [read_config(each) for each in (json.dumps(own).encode(), swarms)]
    except Exception as error:  # noqa: BLE001 - transformers has no error class of its own
        return f"transformers cannot read its config.json ({plain(repr(error), 100)})"
    texts = [config.get_text_config() for config in configs]
    known = type(texts[1])().to_dict().keys()
    ours, theirs = (
        text.to_dict() | {"quantization_config": getattr(config, "quantization_config", None)}
        for config, text in zip(configs, texts, strict=True)
    )
    for key in ("model_type", "quantization_config", *sorted(known)):
        if not key.endswith(_HARMLESS) and ours.get(key) != theirs.get(key):
            return f"its {key} is {plain(ours.get(key), 100)}, and the swarm's {plain(theirs.get(key), 100)}"
    return None
