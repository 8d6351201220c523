"""How long an update pauses the transformers engine: mixtures of experts beside a dense model."""

import queue
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers

import pulse_p2p
from benchmark import table
from cuda_ops.changes import as_bits
from pulse_p2p.engines.hf.engine import TransformersEngine
from pulse_p2p.nodes.events import ignore
from pulse_p2p.nodes.volunteer.node import Volunteer
from pulse_p2p.nodes.volunteer.updater import Updater
from pulse_p2p.text import size

_LOOPBACK = "127.0.0.1:0"
_SECONDS = 900
_ROUNDS = 7
_SHARED = {"vocab_size": 16000, "hidden_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 2}
_MODELS: dict[str, tuple[str, dict[str, int]]] = {
    "dense": ("qwen3", {"num_hidden_layers": 12, "intermediate_size": 12288}),
    "32 experts a layer": (
        "qwen3_moe",
        {"num_hidden_layers": 12, "num_experts": 32, "moe_intermediate_size": 384},
    ),
    "128 experts a layer": (
        "qwen3_moe",
        {"num_hidden_layers": 12, "num_experts": 128, "moe_intermediate_size": 96},
    ),
    "384 experts a layer": (
        "qwen3_moe",
        {"num_hidden_layers": 12, "num_experts": 384, "moe_intermediate_size": 32},
    ),
}


def _measure(folder: str, model: Any) -> tuple[int, float]:
    """The tensors in its checkpoint, and the median pause."""
    pauses, update = [], Updater.update
    taken = queue.Queue[tuple[object, float]]()

    def timed(updater: Updater) -> Any:
        time.sleep(1)  # the trainer shares this machine, and is still storing the version
        start = time.perf_counter()
        if serving := update(updater):
            taken.put((serving["via"], 1000 * (time.perf_counter() - start)))
        return serving

    with (
        mock.patch.object(Updater, "update", timed),
        pulse_p2p.Publisher(f"{folder}/trainer", _LOOPBACK, merge=False) as trainer,
        pulse_p2p.Follower(trainer.invite, f"{folder}/volunteer", _LOOPBACK) as follower,
        Volunteer(follower, TransformersEngine(torch.device("cpu")), ignore) as volunteer,
    ):
        for _ in range(_ROUNDS + 2):
            for tensor in model.parameters():
                as_bits(tensor).view(-1)[torch.randint(tensor.numel(), [tensor.numel() // 100])] ^= 1
            trainer.publish(model).result()
            pauses.append(taken.get(timeout=_SECONDS))
    if {via for via, _ in pauses[1:]} != {"sparse"} or volunteer.info is None:
        raise RuntimeError("An update was not sparse.")
    return len(volunteer.info.layout.tensors), statistics.median(pause for _, pause in pauses[2:])


def report(work: Path) -> None:
    table.heading("model", "size", "tensors in its checkpoint", "pause", "of the dense model's")
    dense = 0.0
    for name, (family, settings) in _MODELS.items():
        config = transformers.AutoConfig.for_model(family, **_SHARED, **settings)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        with tempfile.TemporaryDirectory(dir=work) as folder:
            tensors, pause = _measure(folder, model)
        dense = dense or pause
        nbytes = sum(tensor.nbytes for tensor in model.parameters())
        table.row(name, size(nbytes), f"{tensors:,}", f"{pause:.0f} ms", f"**{pause / dense:.2f}**")
