"""The real llama.cpp at rare moments: a shutdown, crowded prompts, a large update, and odd models."""

import os
import signal
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from pulse_p2p.demo.engine import Watch, choose
from pulse_p2p.engines.llama import engine as llama_engine
from pulse_p2p.errors import Closed, Unservable
from pulse_p2p.rollouts.volunteer.orders import Order
from pulse_p2p.rollouts.volunteer.runner import Runner
from tests.support.batching import row
from tests.support.families import nudge
from tests.support.llama import Followed, model_of

pytestmark = pytest.mark.slow

CELLS = 1280


@pytest.fixture(scope="module")
def followed(tmp_path_factory):
    model = model_of("llama", max_position_embeddings=CELLS)
    with pytest.MonkeyPatch.context() as patch, Followed(tmp_path_factory.mktemp("llama"), model) as followed:
        patch.setattr(llama_engine, "_PIECE", 250)
        patch.setattr(followed.engine, "_cache_steps", lambda *_: CELLS // 256)
        followed.update()
        yield followed


def test_prompts_that_updates_have_put_back_may_all_be_read_in_one_step(followed):
    engine = followed.engine
    engine.add(
        {0: row(24, 400), 1: row(500, 1, 1), 2: row(500, 1, 2)}
    )  # they just fit, until the first grows
    for _ in range(2):
        assert [part.row for part in engine.step()] == [0]
        engine._batcher.note_update()
    engine.abort(0)
    assert [part.row for part in engine.step()] == [1, 2]


def test_a_large_update_reaches_it_in_parts(followed, monkeypatch):
    process, sizes = followed.engine.process, []
    call = process.call

    def noting(name, *arguments):
        sizes.extend([[len(positions) for _, positions, _ in arguments[0]]] if name == "write" else [])
        return call(name, *arguments)

    monkeypatch.setattr(process, "call", noting)
    monkeypatch.setattr(llama_engine, "_MOST_CHANGES", 5000)
    for _ in range(2):
        nudge(followed.model, 0.1)
        followed.publish()
        followed.swarm.settle()
    assert followed.update() == "sparse"  # which has compared every checksum
    assert len(sizes) > 2 and all(sum(each[:-1]) < 5000 for each in sizes)


def test_a_shutdown_hands_its_rollouts_back_although_it_kills_the_engine(tmp_path):
    with Followed(tmp_path, model_of("llama")) as followed:
        followed.update()
        runner, reports = Runner(followed.engine, SimpleNamespace(tokens=0, rollouts=0)), []
        runner.start(Order(lambda _: [row(5, 20)], 1, reports.append), followed.updater.info)
        os.kill(followed.engine.process.pid, signal.SIGTERM)  # as systemd does, before the node has acted
        runner.step()
        runner.interrupt(reason := Closed("It is shutting down."))
        runner.step()
        assert isinstance(reports[0], list) and reports[1:] == [reason]
        followed.publish()
        with pytest.raises(Closed):
            followed.update()


def test_experts_of_several_precisions_are_refused(tmp_path):
    with Followed(tmp_path, model_of("qwen3_moe"), grid=False) as followed:
        weights = load_file(tmp_path / "model.safetensors")
        mixed = {n: t.to(torch.float16 if ".experts.1." in n else torch.bfloat16) for n, t in weights.items()}
        followed.swarm.publish(mixed, files={p.name: p.read_bytes() for p in tmp_path.glob("*.json")})
        with pytest.raises(Unservable, match="differ in precision"):
            followed.engine.admit(followed.swarm.trainer.author.last)


def test_the_demo_takes_it_although_it_reports_no_checksums(followed):
    watch = Watch("A", choice := choose("llama.cpp", None, None))
    assert choice.arguments[0] == "--engine=llama.cpp"
    nudge(followed.model)
    followed.publish()
    followed.swarm.settle()
    watch.see(followed.updater.update(), followed.model, 3)
    assert (watch.summary()["sparse"], watch.summary()["rollouts"]) == (1, 3)
