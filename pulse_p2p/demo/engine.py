"""The demo's volunteer on another engine: how it is started, and the checks of what its engine holds."""

import hashlib
import shlex
from dataclasses import dataclass
from pathlib import Path

import torch

from pulse_p2p.engines.catalog import SERVERS, check_choice
from pulse_p2p.engines.fit import LLAMA
from pulse_p2p.engines.llama.device import find_device
from pulse_p2p.engines.servers.installation import NoGpu, find
from pulse_p2p.errors import EngineError, PulseError
from pulse_p2p.nodes.events import Event, event

_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


@dataclass(frozen=True)
class Choice:
    title: str
    device: str
    arguments: list[str]  # for `pulse serve`


def choose(name: str | None, python: Path | None, arguments: str | None) -> Choice | None:
    """On a GPU if the engine finds one. None stands for transformers."""
    check_choice(name := name or "transformers", python, arguments)
    if name == LLAMA:
        return _llama()
    if not (kind := SERVERS.get(name)):
        return None
    try:
        found = find(kind, python, arguments, device := "cuda")
    except NoGpu:
        found = find(kind, python, arguments, device := "cpu")
    words = shlex.join([*kind.modest, *found.arguments.words])
    options = [f"--engine={name}", f"--engine-python={found.python}", f"--engine-args={words}"]
    return Choice(kind.title, found.device_name, [*options, f"--device={device}"])


def _llama() -> Choice:
    try:
        found = find_device(None)
    except EngineError:  # its build cannot use this machine's card
        found = find_device("cpu")
    device = "cpu" if found.gpu is None else f"gpu:{found.gpu}"
    return Choice(LLAMA, found.name, [f"--engine={LLAMA}", f"--device={device}"])


class Watch:
    """Compares the engine's own checksums with those of the trainer's tensors, at every version.

    An engine may also pad, shard or quantise a tensor. Its cold start shows which ones it holds whole,
    fused at most, and those must match ever after. llama.cpp reports none, since its node compares them all.
    """

    def __init__(self, name: str, engine: Choice) -> None:
        self.name, self.engine = name, engine
        self._comparable: set[str] | None = None
        self._tensors = self._sparse = self._rollouts = 0

    def see(self, serving: Event, model: torch.nn.Module, rollouts: int) -> None:
        weights, checksums = model.state_dict(), serving.get("checksums", {})
        matching = {
            key
            for key, own in checksums.items()
            if own and _sha256(weights, key.rpartition(":")[2]).startswith(own)
        }
        if self._comparable is None:
            self._comparable, self._tensors = matching, len(checksums)
        if wrong := self._comparable - matching:
            raise PulseError(
                f"{self.engine.title}'s {min(wrong)} is not the trainer's at version {serving['version']}."
            )
        self._sparse += serving["via"] == "sparse"
        self._rollouts += rollouts

    def summary(self) -> Event:
        return event(
            "engine",
            name=self.name,
            title=self.engine.title,
            sparse=self._sparse,
            rollouts=self._rollouts,
            tensors=self._tensors,
            matching=len(self._comparable or ()),
        )


def _sha256(weights: dict[str, torch.Tensor], name: str) -> str:
    """vLLM reports this, and SGLang on a CPU its beginning. Empty if the trainer has no such tensor."""
    fused = next((word for word in name.split(".") if word in _FUSED and name not in weights), None)
    parts = [name.replace(fused, part) for part in _FUSED[fused]] if fused else [name]
    if not all(part in weights for part in parts):
        return ""
    whole = torch.cat([weights[part].reshape(-1) for part in parts]).bfloat16()
    return hashlib.sha256(whole.view(torch.uint8).numpy().data).hexdigest()
