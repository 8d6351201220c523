"""SGLang's flags and routes."""

import base64
import json
import pickle
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

from pulse_p2p.checkpoints.config import CONFIG, read_config
from pulse_p2p.engines.cards import Card
from pulse_p2p.engines.model_config import ModelConfig
from pulse_p2p.engines.servers import edits
from pulse_p2p.engines.servers.arguments import Arguments
from pulse_p2p.engines.servers.server import (
    LONG_CALL_SECONDS,
    SPECULATES,
    TOKENS_AT_ONCE,
    Server,
    is_quantised,
    is_scaled,
    part_of,
)
from pulse_p2p.engines.servers.workspace import PLUGIN
from pulse_p2p.errors import EngineError
from pulse_p2p.limits import MAX_ROWS
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.records.work import Part, Row, Sampling

_UPDATE, _RAW, _SCALED = (f"{PLUGIN}.in_sglang.{n}" for n in ("update", "raw_logprobs", "scaled_logprobs"))
_BY_TOKEN = f"{PLUGIN}.in_sglang.draw_by_token"
_NO_TENSORS = base64.b64encode(pickle.dumps([])).decode()
_FLUSH_SECONDS = 30  # it cannot flush until the requests that the pause has ended are gone
_PROMPT_MARGIN = 6  # by which the longest prompt is shorter than the context
# Guesses at the memory that it needs beside weights and cache. Its own guess is 7 GB on a 24 GB card.
_FIXED_BYTES, _FIXED_SHARE = 1_000_000_000, 0.02  # CUDA graphs and kernels' workspaces; the second, of a card
_READING_BYTES = 128  # for each token that is read at once, times the model's width
_DRAWING_BYTES = 48  # for each rollout, times the vocabulary
_LARGE_CARD, _USUAL_WIDTH = 60 << 30, 8192


class Sglang(Server):
    title, package, release = "SGLang", "sglang", "1.0.1"
    generate_route = "/generate"
    speculative = ("--speculative-algorithm",)
    context_flags = "--context-length", "--max-total-tokens"
    splitting = ("--tp-size", "--tensor-parallel-size"), ("--pp-size", "--pipeline-parallel-size")
    on_cpu = ("--device", "cpu")
    modest = ("--attention-backend", "torch_native", "--max-total-tokens", "8192")
    reserved = frozenset(
        {
            "--admin-api-key",
            "--api-key",
            "--custom-weight-loader",
            "--host",
            "--model",
            "--model-path",
            "--port",
        }
    )
    environment: ClassVar = {"SGLANG_RETURN_ORIGINAL_LOGPROB": "1", "SGLANG_HOST_IP": "127.0.0.1"}

    def variables(self, scratch: Path) -> dict[str, str]:
        # Its ranks would meet at a TCP store, which listens on every interface whatever --host says.
        return self.environment | {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{scratch}/rendezvous"}

    @classmethod
    def defaults(cls, info: VersionInfo, cards: Sequence[Card], given: Arguments) -> list[str]:
        if not cards:
            return []
        config, smallest = ModelConfig.of(info), min(cards, key=lambda card: card.free)
        at_once = 8192 if smallest.total > _LARGE_CARD else 2048
        words = given.unless_given("--chunked-prefill-size", at_once)
        at_once = int(given.number("--chunked-prefill-size", default=at_once))
        width = getattr(config.text, "hidden_size", _USUAL_WIDTH)
        stepping = _READING_BYTES * width * (at_once if at_once > 0 else config.context)
        stepping += _DRAWING_BYTES * config.vocabulary * MAX_ROWS
        # It takes no step during an update, so the two can share their room.
        kept = _FIXED_BYTES + _FIXED_SHARE * smallest.total + max(stepping, edits.room(info.served))
        share = max(1 - kept / max(smallest.free, 1), 0.01)  # it is a share of what is free
        words += given.unless_given("--mem-fraction-static", f"{share:.3f}")
        if not (is_quantised(info, given) or given.has("--moe-a2a-backend")):
            # On some cards it would choose kernels that reorder experts, which rules out sparse updates.
            words += given.unless_given("--moe-runner-backend", "triton")
        return words

    def command(self, dtype: str, extra: list[str]) -> list[str]:
        keys = self.workspace.path / "keys.yaml"  # any user could read them on a command line
        keys.write_text(json.dumps(dict.fromkeys(["api-key", "admin-api-key"], self.workspace.key)))
        return [
            *("-m", "sglang.launch_server", "--model-path", str(self.workspace.model), "--dtype", dtype),
            *extra,
            *("--host", "127.0.0.1", "--port", str(self.port), "--config", str(keys)),
            *("--skip-tokenizer-init", "--incremental-streaming-output", "--log-level-http", "warning"),
            "--sleep-on-idle",  # or it spins on a whole core of the volunteer's while there is no work
            "--disable-multimodal",  # whose processor needs files that a swarm does not carry
            *("--custom-weight-loader", _UPDATE, _RAW, _SCALED, _BY_TOKEN),
        ]

    def meet(self) -> None:
        info = self.call("/server_info")
        if info["dp_size"] > 1:
            raise EngineError("its data-parallel replicas take no updates; run a node for each")
        if info["speculative_algorithm"]:
            raise EngineError(SPECULATES)
        self.ranks = info["tp_size"] * info["pp_size"]
        cache = (
            info["max_total_num_tokens"] - 2 * (info["page_size"] or 1) - _PROMPT_MARGIN
        )  # it keeps some back
        config = read_config((self.workspace.model / CONFIG).read_bytes())
        named = [getattr(part, "eos_token_id", None) for part in (config, config.get_text_config())]
        self._own_ends = {
            token for each in named for token in (each if isinstance(each, list) else [each])
        } - {None}
        self.context = min(info["max_req_input_len"] + _PROMPT_MARGIN, cache)

    def pause(self) -> None:
        self.call("/pause_generation", {"mode": "abort"})

    def resume(self) -> None:
        self.call("/flush_cache", {}, timeout=_FLUSH_SECONDS)
        self.call("/continue_generation", {})

    def run_job(self) -> None:
        self._run(_UPDATE)

    def reload(self) -> None:
        body = {"model_path": str(self.workspace.model), "flush_cache": False}
        self.call("/update_weights_from_disk", body, LONG_CALL_SECONDS)

    def checksums(self) -> dict[str, str]:
        body = {"action": "checksum", "selector": "target"}
        ranks = self.call("/weights_checker", body, LONG_CALL_SECONDS)["ranks"]
        return {
            f"{n}:{name}": digest
            for n, rank in enumerate(ranks)
            for name, digest in rank["checksums"].items()
        }

    def scale_logprobs(self, is_scaled: bool) -> None:
        self._run(_SCALED if is_scaled else _RAW)

    def steady_noise(self, *, is_sparse: bool) -> bool:
        if is_sparse:  # as for `refusal`
            self._run(_BY_TOKEN)
        return is_sparse

    def refusal(self, sampling: Sampling, *, is_sparse: bool) -> str | None:
        # The plug-in runs only in an update, whose end might repack weights that are packed already.
        return "scale log-probabilities of this model" if is_scaled(sampling) and not is_sparse else None

    def request(self, row: Row, salt: str) -> dict[str, Any]:
        sampling = row.sampling
        return {
            "input_ids": row.prompt,
            "stream": True,
            "cache_salt": salt,
            "return_logprob": True,
            "top_logprobs_num": sampling.top_logprobs,
            "sampling_params": {
                "max_new_tokens": sampling.max_tokens,
                "temperature": sampling.temperature,
                "top_p": sampling.top_p,
                "top_k": sampling.top_k or -1,
                "sampling_seed": row.seed,
                "stop_token_ids": sampling.end_tokens,
                # Only if need be: it then ignores all end tokens, and keeps room for the whole length.
                "ignore_eos": not self._own_ends.issubset(sampling.end_tokens),
                "stream_interval": TOKENS_AT_ONCE,
            },
        }

    def read(self, event: Any, row: Row) -> Iterator[Part]:
        meta = event["meta_info"]
        tops = meta.get("output_top_logprobs")
        for place, (logprob, token, _) in enumerate(meta.get("output_token_logprobs") or ()):
            others = [(other, value) for value, other, _ in (tops and tops[place]) or ()]
            yield part_of(row, token, logprob, others)

    def is_full(self, event: Any) -> bool:
        return (event["meta_info"]["finish_reason"] or {}).get("type") == "length"

    def _run(self, loader: str) -> None:
        with self.workspace.reported_by(self.ranks):
            self.call("/begin_weight_update", {"selector": "target"})
            self.call(
                "/update_weights_from_tensor",
                {
                    "serialized_named_tensors": [_NO_TENSORS] * self.ranks,
                    "load_format": loader,
                    "selector": "target",
                    "flush_cache": False,
                },
            )
            self.call("/end_weight_update", {})
