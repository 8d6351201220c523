"""Finds out what an engine really does with an update, since one that does nothing also "succeeds".

Right after a cold start, the signs of a few weights in every tensor are flipped in the checkpoint, which is
reloaded. A sparse update then flips them back, and an empty one follows. The engine's checksums, and its
answer to a prompt, must be those of the cold start again. The answer shows tensors that the engine derives
from the weights and does not list.
"""

import json
import logging
import sys
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from pulse_p2p.checkpoints.tensors import to_numpy
from pulse_p2p.codec.change import Change
from pulse_p2p.engines.drawing.noise import NOISES
from pulse_p2p.engines.interface import Crashed
from pulse_p2p.engines.model_config import ModelConfig
from pulse_p2p.engines.servers import edits, streams
from pulse_p2p.engines.servers.ranks import Ranks
from pulse_p2p.engines.servers.server import NotFinite, Server
from pulse_p2p.engines.servers.workspace import LoaderFailed
from pulse_p2p.errors import EngineError
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.records.work import Row, Sampling, derive_seed
from pulse_p2p.text import plain
from pulse_p2p.updates.changes import Changes, Packer

log = logging.getLogger(__name__)

_SHARE, _LEAST = 1 / 256, 512  # of a block's elements; enough to reach every shard
_PROMPT_TOKENS, _RANKED = 16, 8
_REQUESTS, _TOKENS, _RIVALS, _HOT = 6, 6, 20, 2.0
_NOISE = 0.02  # nats; a guess at kernels that add in another order each time


@dataclass(frozen=True)
class _State:
    checksums: dict[str, str]
    answer: list[float]

    def equals(self, other: "_State", suffix: str = "") -> bool:
        same = all(
            other.checksums.get(n) == digest for n, digest in self.checksums.items() if n.endswith(suffix)
        )
        return (
            same
            and len(self.answer) == len(other.answer)
            and np.allclose(self.answer, other.answer, 0, _NOISE)
        )


def examine(
    server: Ranks, info: VersionInfo, ask: Callable[[], list[float]], obstacle: str | None = None
) -> str | None:
    """Why updates cannot be sparse, unless they can. The engine is left with the weights that it had.

    `ask` gets its answer to the `question`.
    """

    def state() -> _State:
        server.resume()
        return _State(server.checksums(), ask())

    is_quantised = "quantization_config" in json.loads(ModelConfig.of(info).file)
    cold, undo = _State(server.checksums(), ask()), _flip(server, info)
    try:
        server.pause()
        server.reload()
    finally:
        _flip(server, info)
    _check_fed(cold.checksums, server.checksums(), is_quantised)

    if not (obstacle := obstacle or ("its checkpoint is quantised" if is_quantised else None)):
        try:
            for steps in ([undo], []):
                with server.workspace.job(info.served, steps):
                    server.run_job()
            if state().equals(cold):
                return None
            obstacle = "it repacks or derives weights, so sparse updates would be wrong"
        except LoaderFailed as error:
            obstacle = str(error)
        except EngineError as error:
            raise Crashed(f"a sparse update broke it: {error}") from None
    server.pause()
    server.reload()
    # Repacking may leave scratch space behind that is never the same twice.
    if not state().equals(cold, "weight"):
        raise EngineError("after a reload, its weights differ from those of a cold start")
    return obstacle


def tell(title: str, obstacle: str | None) -> None:
    if obstacle:
        log.warning("%s will reload each version in full: %s.", title, obstacle)
    else:
        log.info("%s takes sparse updates of this model exactly.", title)


def scales(server: Server, info: VersionInfo) -> bool:
    """Whether log-probabilities are now divided by the temperature."""
    raw, halved = (np.diff(answer(server, info, temperature)) for temperature in (1.0, 2.0))
    return len(raw) == len(halved) > 0 and np.allclose(raw, 2 * halved, 0, _NOISE)


def noise(server: Server, info: VersionInfo) -> str | None:
    """Which of the known kinds it draws with. That is no part of any engine's interface, so it is tried.

    With the right noise, each token that it draws beats the likeliest others. They are drawn hot, since any
    noise would explain a sure token. Each request draws several, since the first may take a way of its own.
    Raises `NotFinite` if these weights can show nothing.
    """
    config, fitting = ModelConfig.of(info), set(NOISES)
    for request in range(_REQUESTS):
        prompt = np.random.default_rng(request).integers(config.vocabulary, size=1 + request % 3).tolist()
        count, rivals = max(min(_TOKENS, server.context - len(prompt)), 1), min(_RIVALS, config.vocabulary)
        sampling = Sampling(count, _HOT, top_k=request % 2 * _RIVALS, top_logprobs=rivals)
        part = streams.draw(server, row := Row(tuple(prompt), derive_seed(request), sampling))
        for place, others in enumerate(part.alternatives):
            tokens, logprobs = zip((part.tokens[place], part.logprobs[place]), *others, strict=True)
            for name in list(fitting):
                added = NOISES[name](row.seed, len(prompt) - 1 + place, config.vocabulary)[[*tokens]]
                scores = torch.tensor(logprobs) / _HOT + added
                if scores[0] < scores.max() - _NOISE:
                    fitting.remove(name)
        if not fitting:
            return None
    return fitting.pop() if len(fitting) == 1 else None


def _check_fed(cold: dict[str, str], flipped: dict[str, str], is_quantised: bool) -> None:
    """SGLang passes over names that it does not know, and leaves its own as they were allocated."""
    weights = [name for name in cold if name.endswith("weight")]
    unfed = [name for name in weights if flipped.get(name) == cold[name]]
    if unfed and (len(unfed) == len(weights) or not is_quantised):
        raise EngineError(
            f"its {plain(unfed[0].rpartition(':')[2], 100)} takes nothing from the swarm's weights."
            " The trainer must publish the whole model under its checkpoint names"
        )


def _flip(server: Ranks, info: VersionInfo) -> Changes:
    """The same elements each time. Returns what they were."""
    random, before = np.random.default_rng(0), Packer(info.served, sys.maxsize)
    for block, copies in server.workspace.model_blocks(info.served):
        if edits.is_sparse(block.tensor) and "scale" not in block.tensor.name.rpartition(".")[2]:
            drawn = random.integers(block.count, size=max(int(block.count * _SHARE), _LEAST))
            indices = torch.from_numpy(np.unique(drawn))
            indices = indices[~copies[0][indices].isnan()]
            values = copies[0][indices]
            before.add(block, Change(indices.int().numpy(), to_numpy(values)))
            for copy in copies:
                copy[indices] = -values
    return before.finish(info.version)


def question(info: VersionInfo, temperature: float = 0.0) -> Row:
    config = ModelConfig.of(info)
    length = max(min(_PROMPT_TOKENS, config.context // 2), 1)
    prompt = tuple(np.random.default_rng(0).integers(config.vocabulary, size=length).tolist())
    return Row(prompt, 0, Sampling(1, temperature, top_logprobs=min(_RANKED, config.vocabulary)))


def answer(server: Server, info: VersionInfo, temperature: float = 0.0) -> list[float]:
    """The highest log-probabilities after the `question`."""
    try:
        return [logprob for _, logprob in streams.draw(server, question(info, temperature)).alternatives[0]]
    except NotFinite:
        return []
