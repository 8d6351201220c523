"""Peak host memory of a volunteer whose engine is on a mock GPU.

The mock's memory is a mapped file on disk. So the engine really loads, takes updates and generates, while the
host's own memory is what is anonymous or in a memory file. The kernel keeps no high-water mark of that, so
another process samples it.
"""

import multiprocessing
import os
import re
import tempfile
import threading
import time
from contextlib import suppress
from multiprocessing.synchronize import Event as Flag
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers

import pulse_p2p
from benchmark import table
from cuda_ops.changes import as_bits
from pulse_p2p.engines.hf.engine import TransformersEngine
from pulse_p2p.nodes.events import Event, ignore
from pulse_p2p.nodes.volunteer.node import Volunteer
from pulse_p2p.nodes.volunteer.updater import Updater
from pulse_p2p.text import size

_LOOPBACK = "127.0.0.1:0"
_SECONDS = 900
_SAMPLE_SECONDS = 0.002
_STEPS_BEHIND = 6  # more than the backlog holds


def _serve(invites: Any, folder: str, is_free: Flag, version: Any) -> None:
    """Follows each invite until the next one comes."""

    def copy_to(tensor: torch.Tensor, _device: torch.device) -> torch.Tensor:
        with tempfile.NamedTemporaryFile(dir=folder) as file:
            memory = torch.from_file(file.name, True, tensor.numel(), dtype=tensor.dtype)
        return memory.view(tensor.shape).copy_(tensor)

    def later(updater: Updater, update: Any = Updater.update) -> Any:
        is_free.wait()  # as a long batch would
        return update(updater)

    while invite := invites.get():
        with (
            mock.patch("pulse_p2p.engines.hf.loading.copy_to", copy_to),
            mock.patch.object(Updater, "update", later),
            pulse_p2p.Follower(invite, tempfile.mkdtemp(dir=folder), _LOOPBACK) as follower,
            Volunteer(follower, TransformersEngine(torch.device("cpu")), ignore),
        ):
            while invites.empty():
                version.value = follower.version
                time.sleep(0.05)


def _host_bytes(pid: int) -> int:
    (anonymous,) = re.findall(r"RssAnon:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    files = 0
    for link in os.scandir(f"/proc/{pid}/fd"):
        with suppress(FileNotFoundError):
            files += 512 * os.stat(link).st_blocks if "memfd:" in os.readlink(link) else 0
    return 1024 * int(anonymous) + files


class _Peak(threading.Thread):
    def __init__(self, pid: int) -> None:
        super().__init__(daemon=True)
        self.idle = self._most = _host_bytes(pid)
        self._pid = pid
        self.start()

    def run(self) -> None:
        with suppress(OSError, ValueError):  # it has exited
            while True:
                self._most = max(_host_bytes(self._pid), self._most)
                time.sleep(_SAMPLE_SECONDS)

    def take(self) -> int:
        most, self._most = self._most, 0
        return most - self.idle


def _model(layers: int, width: int, vocabulary: int) -> Any:
    """At a width of 576 and 30 layers, SmolLM2-135M's tensors."""
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=8 * width // 3,
        num_hidden_layers=layers,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def _measure(folder: str, model: Any) -> None:
    context = multiprocessing.get_context("spawn")
    invites, is_free, held = context.Queue(), context.Event(), context.Value("q", 0)
    published: list[Event] = []

    def step(trainer: pulse_p2p.Publisher, weights: Any) -> int:
        for tensor in weights.parameters():
            as_bits(tensor).view(-1)[torch.randint(tensor.numel(), [tensor.numel() // 100])] ^= 1
        return trainer.publish(weights).result()

    def serve(trainer: pulse_p2p.Publisher) -> None:
        deadline = time.monotonic() + _SECONDS
        while held.value != trainer.version and time.monotonic() < deadline:
            time.sleep(0.05)
        is_free.set()
        trainer.generate([[1, 2, 3]], max_tokens=1, timeout=_SECONDS)

    volunteer = context.Process(target=_serve, args=(invites, folder, is_free, held))
    volunteer.start()
    try:
        # A node is idle once it has served a tiny model: it has then imported all that it needs.
        with pulse_p2p.Publisher(f"{folder}/tiny", _LOOPBACK, merge=False) as trainer:
            invites.put(trainer.invite)
            tiny = _model(1, 72, 100)
            for _ in range(2):
                step(trainer, tiny)
                serve(trainer)
        assert volunteer.pid is not None
        peak, figures = _Peak(volunteer.pid), []
        with pulse_p2p.Publisher(
            f"{folder}/trainer", _LOOPBACK, merge=False, on_event=published.append
        ) as trainer:
            invites.put(trainer.invite)
            for steps in (1, 1, _STEPS_BEHIND):
                is_free.clear()
                for _ in range(steps):
                    step(trainer, model)
                serve(trainer)
                cache = sum(event["patch_bytes"] for event in published)
                figures.append((peak.take() - cache) / published[-1]["full_bytes"])
    finally:
        invites.put(None)
        is_free.set()
        volunteer.join()
    table.row(
        size(published[-1]["full_bytes"]), size(peak.idle), *(f"{figure:.2f} models" for figure in figures)
    )


def report(work: Path) -> None:
    table.heading(
        "model",
        "`pulse serve`, idle",
        "join and load",
        "an update",
        f"{_STEPS_BEHIND} versions during a batch",
    )
    for shape in ((30, 576, 49152), (34, 1728, 150000)):
        with tempfile.TemporaryDirectory(dir=work) as folder:
            _measure(folder, _model(*shape))
