"""The decoding step as a graph: a CUDA graph on a GPU, and otherwise a recording of its operations."""

import copy
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from pulse_p2p.engines.hf import cpu_attention, graphs
from pulse_p2p.engines.hf.batcher import Batcher
from pulse_p2p.rollouts.trainer.audit.measuring import measure
from tests.support.batching import STAGGERED, assert_as_alone, row, run
from tests.support.families import family_model, nudge

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
WAITS = {
    "_local_scalar_dense",
    "item",
    "is_nonzero",
    "equal",
    "nonzero",
    "masked_select",
    "lift_fresh",
}  # the last is an upload


class Recording(TorchDispatchMode):
    """As a graph does, it repeats the same operations on the same memory, and none of the Python between."""

    active = None

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function.overloadpacket.__name__ in WAITS:
            raise RuntimeError(f"{function} waits for the device")
        return self.record(partial(function, *arguments, **options or {}))

    def record(self, call):
        self.calls.append((call, result := call()))
        return result

    @classmethod
    def capture(cls, step):
        with cls() as cls.active:
            try:
                logits, calls = step(), cls.active.calls
            finally:
                cls.active = None

        def replay():
            for call, kept in calls:
                for old, new in zip(tree_leaves(kept), tree_leaves(call()), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)
            return logits

        return replay


@pytest.fixture(autouse=True)
def recorded(monkeypatch):
    def kernel(*given, real=cpu_attention.attend_in_place):
        with _disable_current_modes():
            return Recording.active.record(partial(real, *given)) if Recording.active else real(*given)

    if not HAS_GPU:
        monkeypatch.setattr(cpu_attention, "attend_in_place", kernel)
        monkeypatch.setattr(graphs, "capture_on", lambda _: Recording.capture)


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3", "qwen3_vl", "qwen3_5", "mamba2"])
def test_graphs_draw_what_the_model_does_and_survive_updates_in_place(family):
    model = family_model(family, **{"image_token_index": 271} if family == "gemma3" else {}).to(DEVICE)
    batcher, models = Batcher(model, 8), {}
    assert_as_alone(model, run(batcher, STAGGERED))  # meanwhile the cache grows, and so moves
    before = dict(batcher.reader.graphs._graphs)

    def update(step):
        if step % 4 == 0:
            nudge(model)
            models[len(models) + 1] = copy.deepcopy(model)
        return len(models)

    for each, draft in run(batcher, {row(5, 9, seed): 0 for seed in range(3)}, update).items():
        found = measure(models.get, each, draft.part(), draft.stretches)
        assert [gap for some in found for gap in some.reading.gaps] == pytest.approx([0] * 9, abs=1e-3)
    assert batcher.reader.graphs._graphs[4, 1024] is before[4, 1024]


def test_a_step_that_waits_for_the_device_runs_plainly(caplog):
    model = family_model("llama").to(DEVICE)
    model.model.norm.register_forward_hook(
        lambda _module, _given, output: output * (output.sum().item() != 0)
    )
    batcher = Batcher(model, 8)
    assert batcher.reader.graphs is None and "without CUDA graphs" in caplog.text
    assert_as_alone(model, run(batcher, STAGGERED))


def test_a_graph_that_gives_other_numbers_is_not_used(monkeypatch, caplog):
    monkeypatch.setattr(graphs, "capture_on", lambda _: lambda step: partial(torch.clone, step()))
    assert (
        Batcher(family_model("llama").to(DEVICE), 8).reader.graphs is None and "other numbers" in caplog.text
    )


def test_a_capture_that_fails_later_loses_no_token(monkeypatch):
    batcher = Batcher(model := family_model("qwen3_5").to(DEVICE), 8)
    monkeypatch.setattr(batcher.reader.graphs, "_capture", None)
    assert_as_alone(model, run(batcher, STAGGERED))
    assert batcher.reader.graphs is None
