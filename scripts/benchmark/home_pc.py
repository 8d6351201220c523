"""A model of Qwen3-8B's shape on the 8-bit grid, for a volunteer that has little memory.

It needs 23 GB of memory, and 45 GB of disk. The machine is filled until the volunteer has just 14 GB, with
the kernel's cache of files. See `benchmark.llama_speed` for llama.cpp's build.
"""

import json
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
import transformers

import pulse_p2p
from benchmark import table
from benchmark.llama_speed import llama_build
from benchmark.memory import process_bytes
from benchmark.runs import SMOL
from pulse_p2p.checkpoints.tensors import to_numpy
from pulse_p2p.demo.process import NodeProcess
from pulse_p2p.limits import BLOCK_BYTES
from pulse_p2p.nodes.trainer.publisher import parts_of
from pulse_p2p.records.layout import Block, Layout, TensorSpec
from pulse_p2p.text import size

_LOOPBACK, _PATIENCE, _LIMIT = "127.0.0.1:0", 1800, 14 * 10**9
_QWEN3_8B = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "vocab_size": 151_936}
_QWEN3_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 40_960}
_SMALLER = _QWEN3_8B | {"num_hidden_layers": 1, "vocab_size": 44_000}  # 64 MiB is to it as 1 GB is to 8B
_SPREAD, _DRIFT = (
    0.02,
    1.2e-7,
)  # of the weights, and of a step about as large as the main run's
_UPDATES, _VERSIONS = 3, 260


class _Drifting:
    """Random weights that take no memory: every block is a stretch of one pool. Each drifts one way."""

    def __init__(self, config: Any) -> None:
        with torch.device("meta"):
            tensors = transformers.AutoModelForCausalLM.from_config(config).named_parameters()
        self.layout = Layout.of((TensorSpec(name, "BF16", tuple(each.shape)) for name, each in tensors), {})
        self._pool, self._step = torch.randn(2, 2 * BLOCK_BYTES, generator=torch.Generator().manual_seed(0))
        self._pool, self._step = _SPREAD * self._pool, _DRIFT * self._step

    def step(self) -> "_Drifting":
        self._bits = to_numpy(self._pool.add_(self._step).bfloat16())
        return self

    def read(self, block: Block) -> np.ndarray:
        if len(block.tensor.shape) == 1:
            return np.full(block.count, 0x3F80, np.uint16)  # ones
        return self._bits[int.from_bytes(block.key[:4]) % BLOCK_BYTES :][: block.count]


class _Trainer:
    def __init__(self, stack: ExitStack, work: Path, shape: dict[str, int]) -> None:
        self.folder = folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=work)))
        self.config = transformers.AutoConfig.for_model("qwen3", **shape)
        self._source = _Drifting(self.config)
        transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder / "files")
        self.config.save_pretrained(folder / "files")
        self._files = {path.name: path.read_bytes() for path in (folder / "files").iterdir()}
        self.publisher = pulse_p2p.Publisher(
            folder / "trainer", _LOOPBACK, quantize="int8", audit=0, merge=False
        )
        stack.callback(self.publisher.close, 0)
        parts_of(self.publisher).versions.prepare(None, self._source.layout.count)
        self.publish()
        self.nbytes = parts_of(self.publisher).author.replica.layout.nbytes

    def publish(self) -> int:
        return parts_of(self.publisher).versions.publish(self._source.step(), None, self._files).result()

    @contextmanager
    def node(self, command: str, *options: str) -> Iterator[NodeProcess]:
        where = ["--home", f"{self.folder}/{command}", "--listen", _LOOPBACK]
        node = NodeProcess(command, [command, self.publisher.invite, *where, *options], llama_build())
        try:
            yield node
        finally:
            node.stop(kill=True)

    def updates(self, node: NodeProcess, kind: str) -> str:
        """The seconds from each patch's last chunk to that event."""
        seconds = []
        for _ in range(_UPDATES):
            event = node.wait(kind, version := self.publish(), _PATIENCE)
            assert event["via"] in ("patch", "sparse"), json.dumps(event)
            seconds.append(event["time"] - node.wait("fetched", version)["time"])
        return ", ".join(f"{each:.1f}" for each in seconds) + " s"


def _held(process: psutil.Process) -> int:
    """That the kernel cannot take back."""
    with suppress(OSError, AssertionError):  # it has ended
        return process_bytes(process.pid, "RssAnon") + process_bytes(process.pid, "RssShmem")
    return 0


@contextmanager
def _peak(node: NodeProcess, peaks: list[int]) -> Iterator[None]:
    """Of the node and its children, looked at 20 times a second."""
    stop, root = threading.Event(), psutil.Process(node.process.pid)

    def watch() -> None:
        while not stop.wait(0.05):
            peaks.append(sum(map(_held, [root, *root.children(recursive=True)])))

    (thread := threading.Thread(target=watch)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def _seconds(node: NodeProcess, kind: str, since: float) -> str:
    return f"{node.wait(kind, 1, _PATIENCE)['time'] - since:.0f} s"


def report(work: Path) -> None:
    eight_billion(work)
    writes(work)


def eight_billion(work: Path) -> None:
    with ExitStack() as stack:
        trainer = _Trainer(stack, work, _QWEN3_8B)
        ballast = np.ones(max(psutil.virtual_memory().available - _LIMIT, 0), np.uint8)
        table.heading(f"{size(trainer.nbytes)} in {size(psutil.virtual_memory().available)} of memory", "")
        _join(trainer)
        _serve(trainer)
        del ballast


def _join(trainer: _Trainer) -> None:
    peaks, began = list[int](), time.time()
    with trainer.node("join", "--max-memory", "1GB") as node, _peak(node, peaks):
        table.row("`pulse join --max-memory 1GB`: the first version", _seconds(node, "synced", began))
        while (
            not any((trainer.folder / "join").glob("weights/*.version"))
            or (trainer.folder / "join/joining").exists()
        ):
            time.sleep(1)
        table.row("stored after", f"{time.time() - began:.0f} s")
        table.row("updates, from the last chunk", trainer.updates(node, "synced"))
        table.row("patch", size(trainer.publisher.patch_bytes))
        time.sleep(1)
    began = time.time()
    with trainer.node("join", "--max-memory", "1GB") as node, _peak(node, peaks):
        table.row("a restart after `kill -9`", _seconds(node, "synced", began))
    table.row("memory that the kernel cannot take back, at most", f"**{size(max(peaks))}**")
    shutil.rmtree(trainer.folder / "join")


def _serve(trainer: _Trainer) -> None:
    peaks, began = list[int](), time.time()
    with trainer.node("serve") as node, _peak(node, peaks):
        table.row("`pulse serve`: the first version", _seconds(node, "synced", began))
        table.row("serving after", _seconds(node, "serving", began))
        table.row("updates, from the last chunk", trainer.updates(node, "serving"))
        began = time.time()
        (rollout,) = trainer.publisher.generate([[*range(100, 116)]], max_tokens=16, timeout=_PATIENCE)
        table.row(f"a rollout of {len(rollout.token_ids)} tokens", f"{time.time() - began:.0f} s")
        (cells,) = (
            int(n.replace(",", "")) for n in re.findall(r"has room for ([\d,]+) tokens", "\n".join(node.log))
        )
        config, worker = trainer.config, max(map(_held, psutil.Process(node.process.pid).children()))
        weights = worker - cells * 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
        share = weights / parts_of(trainer.publisher).author.replica.layout.served.nbytes
        table.row("llama.cpp's process, less its cache", f"{size(weights)}, **{share:.3f}** of bf16")
        table.row("that cache", f"{cells:,} tokens")
    table.row("memory that the kernel cannot take back, at most", f"**{size(max(peaks))}**")


def writes(work: Path) -> None:
    """By the kernel's count."""
    with ExitStack() as stack:
        trainer = _Trainer(stack, work, _SMALLER)
        node = stack.enter_context(trainer.node("join", "--max-memory", "64MiB"))
        node.wait("synced", 1, _PATIENCE)
        while (trainer.folder / "join/joining").exists():
            time.sleep(1)
        counters, patches = psutil.Process(node.process.pid).io_counters, 0
        before = counters().write_bytes
        for _ in range(_VERSIONS):
            node.wait("synced", trainer.publish(), _PATIENCE)
            patches += trainer.publisher.patch_bytes
        time.sleep(10)
        each = (counters().write_bytes - before) / _VERSIONS
    table.heading("model", "versions", "mean patch", "written for each", "of the model")
    table.row(
        size(trainer.nbytes),
        _VERSIONS,
        size(patches / _VERSIONS),
        size(each),
        f"**{each / trainer.nbytes:.2%}**",
    )
