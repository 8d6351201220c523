"""vLLM's flags and routes."""

import base64
import io
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np

from pulse_p2p.engines.cards import Card
from pulse_p2p.engines.model_config import ModelConfig
from pulse_p2p.engines.servers import edits
from pulse_p2p.engines.servers.arguments import Arguments
from pulse_p2p.engines.servers.server import (
    CALL_SECONDS,
    LONG_CALL_SECONDS,
    SPECULATES,
    TOKENS_AT_ONCE,
    Server,
    is_quantised,
    is_scaled,
    part_of,
)
from pulse_p2p.engines.servers.vllm_ranks import ADAPTER_NAME, VllmRanks, lora_rank, without_stumps
from pulse_p2p.engines.servers.workspace import PLUGIN
from pulse_p2p.errors import EngineError
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.records.work import RANKED, ROUTED_EXPERTS, SCORED, SETTINGS, Part, PromptScores, Row, Sampling

_NOT_A_NUMBER = -9999.0  # what it reports for NaN and minus infinity
_COLDEST, _HOTTEST = 0.01, 2.0
_UNMEASURED = 500_000_000  # on a card before vLLM first looks at it, such as NCCL's buffers; a guess
# With any of these, it might refuse to start if it had to report experts.
_AGAINST_EXPERTS = (
    *("--no-enable-prefix-caching", "--no-enable-return-routed-experts", "--aux-output-config"),
    *("--pipeline-parallel-size", "-pp", "--moe-backend", "--model-impl"),
    *("--decode-context-parallel-size", "-dcp", "--prefill-context-parallel-size", "-pcp"),
)


class Vllm(VllmRanks, Server):
    title, package, release = "vLLM", "vllm", "0.36.0"
    generate_route = "/inference/v1/generate"
    keeps_streams = True
    adapter_id = 1  # as the first of --lora-modules
    abilities = frozenset(SETTINGS)
    speculative = "--speculative-config", "-sc", "--spec-method", "--spec-model", "--spec-tokens"
    context_flags = ("--max-model-len",)
    splitting = ("--tensor-parallel-size", "-tp"), ("--pipeline-parallel-size", "-pp")
    modest = (
        *("--enforce-eager", "--max-num-seqs", "16", "--max-model-len", "128"),
        *("--kv-cache-memory-bytes", "200M", "--gpu-memory-utilization", "0.2"),
    )
    reserved = frozenset(
        {
            "--api-key",
            "--generation-config",
            "--host",
            "--logprobs-mode",
            "--lora-modules",
            "--model",
            "--port",
            "--uds",
            "--worker-extension-cls",
        }
    )
    environment: ClassVar = {
        "VLLM_SERVER_DEV_MODE": "1",  # opens the routes for updates
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_USE_RUST_FRONTEND": "0",  # that one would not run the guard
    }

    @classmethod
    def defaults(cls, info: VersionInfo, cards: Sequence[Card], given: Arguments) -> list[str]:
        words = given.unless_given("--max-model-len", "auto")
        if rank := lora_rank(info):
            words += ["--enable-lora", *given.unless_given("--max-lora-rank", rank)]
        if cards and not given.has("--device-memory-utilization"):
            # Its cache would take all that is free, and leave none for an update under running rollouts.
            kept = edits.room(info.served) + _UNMEASURED
            share = max(min((card.free - kept) / card.total for card in cards), 0.01)
            words += given.unless_given("--gpu-memory-utilization", f"{share:.3f}")
        if cards and not (is_quantised(info, given) or given.has("--kernel-config")):
            # The other kernels reorder experts, which rules out sparse updates. A dense model ignores this.
            words += given.unless_given("--moe-backend", "triton")
            if ModelConfig.of(info).mixture and not given.has(*_AGAINST_EXPERTS):
                words += ["--enable-return-routed-experts"]
        return words

    def command(self, dtype: str, extra: list[str]) -> list[str]:
        adapter = json.dumps({"name": ADAPTER_NAME, "path": str(self.workspace.adapter_folder)})
        return [
            *("-m", "vllm.entrypoints.cli.main", "serve", str(self.workspace.model), "--dtype", dtype),
            *extra,
            *("--host", "127.0.0.1", "--port", str(self.port), "--disable-uvicorn-access-log"),
            *("--skip-tokenizer-init", "--generation-config", "vllm", "--logprobs-mode", "raw_logprobs"),
            "--enable-scale-out",  # opens the route that takes token ids
            "--language-model-only",  # a multimodal processor needs files that a swarm does not carry
            *("--middleware", f"{PLUGIN}.in_vllm.Guard"),
            *("--worker-extension-cls", f"{PLUGIN}.in_vllm.Extension"),
            *(("--lora-modules", adapter) if self.workspace.adapter else ()),
        ]

    def meet(self) -> None:
        # A model's config can ask for it too, with no flag.
        settings = self.call("/collective_rpc", {"method": "pulse_settings"})["results"][0]
        if settings["speculates"]:
            raise EngineError(SPECULATES)
        self.has_experts = settings["has_experts"]
        self.ranks = self.call("/get_world_size")["world_size"]
        self.context = self.call("/v1/models")["data"][0]["max_model_len"]

    def pause(self) -> None:
        self.call("/pause", {}, mode="abort")

    def resume(self) -> None:
        self.call("/reset_prefix_cache", {})
        self.call("/resume", {})

    @contextmanager
    def hold(self) -> Iterator[None]:
        self.call("/pause", {}, mode="keep", clear_cache="false")
        yield
        self.call("/resume", {})

    def label(self, version: int) -> None:
        self.call("/update_weight_version", {"new_version": str(version)})

    def version_at(self, event: Any, place: int) -> int:
        for span in event["choices"][0].get("weight_versions") or ():
            if span["start"] <= place < span["end"]:
                return int(span["version"])
        raise EngineError("vLLM did not say which version drew a token.")

    def on_ranks(self, method: str, *arguments: str, seconds: float = CALL_SECONDS) -> list[Any]:
        return self.call("/collective_rpc", {"method": method, "args": arguments}, seconds)["results"]

    def checksums(self) -> dict[str, str]:
        reply = self.call("/weight_checker", {"action": "checksum"}, LONG_CALL_SECONDS)
        return without_stumps(reply["checksums"])

    def scale_logprobs(self, is_scaled: bool) -> None:
        self.on_ranks("pulse_logprobs", "processed_logprobs" if is_scaled else "raw_logprobs")

    def refusal(self, sampling: Sampling, *, is_sparse: bool) -> str | None:
        if sampling.temperature > _HOTTEST or (is_scaled(sampling) and sampling.temperature < _COLDEST):
            return f"sample at a temperature of {sampling.temperature:g}"
        if is_scaled(sampling) and (sampling.top_k or sampling.top_p < 1):
            return "scale log-probabilities together with top_k or top_p"  # it would renormalise them
        if is_scaled(sampling) and (changing := sampling.needs - {"prompt_logprobs", ROUTED_EXPERTS}):
            return f"scale log-probabilities together with {min(changing)}"
        return None

    def request(self, row: Row, salt: str) -> dict[str, Any]:
        sampling = row.sampling
        is_prompt_routed = sampling.routed_experts and not row.drawn
        return self._asking(row, salt) | {
            "stream": True,
            "sampling_params": {
                "max_tokens": sampling.max_tokens,
                "temperature": sampling.temperature,
                "top_p": sampling.top_p,
                "top_k": sampling.top_k,
                "min_p": sampling.min_p,
                "repetition_penalty": sampling.repetition_penalty,
                "presence_penalty": sampling.presence_penalty,
                "frequency_penalty": sampling.frequency_penalty,
                "logit_bias": {bias.token: bias.nats for bias in sampling.logit_bias} or None,
                "min_tokens": min(max(sampling.min_tokens - row.drawn, 0), sampling.max_tokens),
                "_all_stop_token_ids": sampling.early_ends,  # it has no tokenizer to learn them from
                "seed": row.seed,
                "stop_token_ids": sampling.end_tokens,
                "ignore_eos": True,
                "detokenize": False,
                "logprobs": sampling.top_logprobs,
                "stream_interval": TOKENS_AT_ONCE,
                "routed_experts_prompt_start": 0 if is_prompt_routed else len(row.prompt) - 1,
            },
        }

    def scoring(self, row: Row, salt: str) -> dict[str, Any]:
        settings = {"max_tokens": 1, "detokenize": False, "prompt_logprobs": row.sampling.prompt_logprobs}
        return self._asking(row, salt) | {"sampling_params": settings}

    def _asking(self, row: Row, salt: str) -> dict[str, Any]:
        adapted = {"model": ADAPTER_NAME} if self.workspace.adapter else {}
        return {"token_ids": row.prompt, "cache_salt": salt, **adapted}

    def scores(self, row: Row, reply: Any) -> PromptScores:
        own, others = [], []
        for token, entries in zip(row.prompt[1:], reply["prompt_logprobs"][1:], strict=True):
            ranked = sorted(entries.items(), key=lambda item: item[1]["rank"])[: row.sampling.prompt_logprobs]
            own.append((entries[str(token)]["rank"], min(entries[str(token)]["logprob"], 0.0)))
            others += [(int(other), min(entry["logprob"], 0.0)) for other, entry in ranked]
        return PromptScores(np.array(own, RANKED), np.array(others, SCORED))

    def read(self, event: Any, row: Row) -> Iterator[Part]:
        for choice in event["choices"]:
            for entry in (choice["logprobs"] or {}).get("content") or ():
                others = [(other["token_id"], other["logprob"]) for other in entry["top_logprobs"]]
                logprob = entry["logprob"] if entry["logprob"] > _NOT_A_NUMBER else None
                yield part_of(row, entry["token_id"], logprob, others)

    def experts(self, event: Any) -> np.ndarray:
        return np.load(io.BytesIO(base64.b64decode(event["choices"][0]["routed_experts"])))

    def is_full(self, event: Any) -> bool:
        return any(choice["finish_reason"] == "length" for choice in event["choices"])
