"""A model with a 7B Llama's tensors, and made-up steps that change 1% of them. Needs no network code."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from pulse_p2p.checkpoints.tensors import named_tensors, specs_of
from pulse_p2p.codec import checksum, pool
from pulse_p2p.codec.change import Change
from pulse_p2p.records.layout import Block, Layout
from pulse_p2p.weights.feed import Feed
from pulse_p2p.weights.replica import Replica
from pulse_p2p.weights.transitions import Patched, kept_batches

CHANGED = 0.01
ROUNDS = 9


@dataclass(frozen=True)
class Shape:
    layers: int = 32
    width: int = 4096
    inner: int = 11008
    vocabulary: int = 64000

    def module(self, device: torch.device | str, dtype: torch.dtype = torch.bfloat16) -> torch.nn.Module:
        """Its memory is not written, so on a host it costs nothing yet."""
        width, inner = self.width, self.inner

        def tree(**parts: torch.nn.Module | tuple[int, ...]) -> torch.nn.Module:
            module = torch.nn.Module()
            for name, part in parts.items():
                if isinstance(part, tuple):
                    module.add_module(name, leaf := torch.nn.Module())
                    leaf.weight = torch.nn.Parameter(torch.empty(part, device=device, dtype=dtype))
                else:
                    module.add_module(name, part)
            return module

        layers = torch.nn.ModuleList(
            tree(
                self_attn=tree(**{f"{letter}_proj": (width, width) for letter in "qkvo"}),
                mlp=tree(gate_proj=(inner, width), up_proj=(inner, width), down_proj=(width, inner)),
                input_layernorm=(width,),
                post_attention_layernorm=(width,),
            )
            for _ in range(self.layers)
        )
        table = (self.vocabulary, width)
        return tree(model=tree(embed_tokens=table, layers=layers, norm=(width,)), lm_head=table)

    @property
    def count(self) -> int:
        return sum(tensor.numel() for tensor in self.module("meta").parameters())


class Volunteer:
    """A follower's replica and feed, with a module on them. Versions go one step forward, and back again."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.model, self.feed, self.replica, self.version = model, Feed(), Replica(), 1
        self.layout = Layout.of(specs_of(named_tensors(model), None), {})
        self.replica.reshape(self.layout)
        self.feed.add(1, self.layout, None)
        self.feed.copy(model, self.replica, 1)
        forward = pool.run(self._change, self.layout.blocks, None)
        back = [(b, Change(c.positions, np.zeros_like(c.values)), -added) for b, c, added in forward]
        self._steps = [{patched[0].key: patched for patched in step} for step in (back, forward)]

    def receive(self) -> None:
        """What the thread that decodes does for the engine, which meanwhile goes on generating."""
        step, intake = self._steps[self.version % 2], self.feed.intake(self.layout)
        assert intake is not None
        for batch in kept_batches(self.layout):
            intake.add([step[block.key] for block in batch])
        self.version += 1
        self.feed.add(self.version, self.layout, intake)

    def update(self) -> None:
        """The engine's pause."""
        if self.feed.scatter(self.model) != self.version:
            raise RuntimeError("The module does not have the replica's checksums after an update.")

    def time(self, finish: Callable[[], object] = lambda: None) -> tuple[float, float]:
        """The median milliseconds of `receive` and of `update`."""
        rounds = [(timed(self.receive, finish), timed(self.update, finish)) for _ in range(ROUNDS + 1)]
        before, pause = map(statistics.median, zip(*rounds[1:], strict=True))
        return before, pause

    def _change(self, block: Block) -> Patched:
        random = np.random.default_rng(self.layout.index[block.key])
        positions = np.cumsum(random.geometric(CHANGED, int(2 * CHANGED * block.count) + 1)) - 1
        positions = positions[positions < block.count].astype(np.int32)
        change = Change(positions, random.integers(1, 0x4000, len(positions), np.uint16))
        return block, change, checksum.difference(self.replica.read(block), change, block.start)


def timed(work: Callable[[], object], finish: Callable[[], object]) -> float:
    """In milliseconds."""
    finish()
    start = time.perf_counter()
    work()
    finish()
    return 1000 * (time.perf_counter() - start)
