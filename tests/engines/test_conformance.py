"""What every engine must do. `--engine NAME --engine-python PATH` runs it against a real one."""

import copy
import itertools
import time
from dataclasses import replace

import pytest
import torch

from pulse_p2p import EngineError, replay
from pulse_p2p.checkpoints.vetting import Vetter
from pulse_p2p.nodes.trainer.publisher import parts_of
from pulse_p2p.store.signals import PAUSE, WORKING, Signals
from tests.support.engines import NOISE, PROMPT, Rig, model, real_engine, step
from tests.support.grid import Grid
from tests.support.models import spanning_logprobs
from tests.support.nodes import LONG, Nodes, eventually

pytestmark = pytest.mark.slow


def pytest_generate_tests(metafunc):
    names = [name] if (name := metafunc.config.getoption("engine")) else ["transformers", "llama.cpp"]
    metafunc.parametrize("engine", names, indirect=True, scope="module")


@pytest.fixture(scope="module")
def engine(request):
    return request.param, "", real_engine(request.config)


@pytest.fixture(scope="module")
def running(engine, tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("engine")) as nodes:
        rig = Rig(nodes, *engine)
        rig.nodes = nodes
        yield rig


@pytest.fixture
def rig(running):
    return running.publish(model())


def test_each_version_equals_a_cold_start_whatever_the_prefix_cache_held(rig):
    rig.vias()
    for seed in range(3):
        (before,) = rig.generate()
        rig.publish(step(rig.trainer, seed)).assert_right()
        assert rig.gap(before) > 2 * NOISE  # or the check above would show nothing
    assert rig.vias() == ["sparse"] * 3
    rig.assert_as_a_cold_start()


def test_versions_that_arrive_together_are_the_same_as_one_by_one(rig, monkeypatch):
    with monkeypatch.context() as held:
        held.setattr(rig.node.volunteer, "_sync", lambda: None)
        for sign in (1, -1, 1):
            step(rig.trainer, 0).model.embed_tokens.weight.data[40] *= sign
            step(rig.trainer, sign + 2).model.norm.weight.data[:5] += 0.5
            rig.node.follower.wait(rig.publisher.publish(rig.trainer).result(LONG), LONG)
    rig.serving().assert_right()
    assert rig.vias()[-1] == "sparse"
    rig.assert_as_a_cold_start()


def test_signed_zeros_infinities_and_nans_arrive_exactly(rig):
    norm = rig.trainer.model.norm.weight.data
    for values in ([0.0, torch.inf], [-0.0, torch.nan]):
        norm[:2] = torch.tensor(values)
        rig.publish(rig.trainer)
    rig.publish(step(rig.trainer, 0))
    with pytest.raises(EngineError, match="not finite"):
        rig.generate()
    rig.assert_as_a_cold_start()
    norm[:2] = 1
    rig.publish(rig.trainer).assert_right()


def test_a_changed_layout_is_followed(rig):
    rig.publish(model(layers=3, tied=False)).assert_right()
    rig.publish(step(rig.trainer, 0)).assert_right()


def test_codes_reach_the_engine_as_weights_and_their_changes_as_a_scatter(rig, monkeypatch):
    monkeypatch.setattr(parts_of(rig.publisher).author, "is_on_grid", True)
    grid, trained, served = Grid(), rig.trainer, model()
    for seed in range(3):
        for tensor in trained.parameters():
            tensor.data.view(-1)[seed::101].neg_()
        trained.model.embed_tokens.weight.data[40] *= 1.5  # which renews its scale
        served.load_state_dict(grid.served(trained.state_dict()))
        rig.vias()
        rig.publish(trained).trainer = served
        rig.assert_right()
    assert rig.vias() == ["sparse"]
    rig.assert_as_a_cold_start()


def test_a_pause_lets_go_of_the_model_and_resuming_takes_the_newest(rig):
    signals, process = Signals(rig.folder.parent), getattr(rig.engine, "process", None)
    signals.set(PAUSE, True)
    eventually(lambda: not signals.is_held(WORKING))
    assert not (process.is_running if process else rig.engine.loaded)
    rig.node.follower.wait(rig.publisher.publish(step(rig.trainer, 0)).result(LONG), LONG)
    signals.set(PAUSE, False)
    rig.serving().assert_right()


def test_sampling_follows_the_request(rig):
    (greedy,), (narrow,) = rig.generate(temperature=0), rig.generate(top_k=1)
    for rollout in (greedy, narrow, *rig.generate(top_p=1e-6), *rig.generate(top_p=1e-50)):
        assert (rig.expected(rollout).amax(-1) - torch.tensor(rollout.logprobs)).abs().max() < 2 * NOISE
    assert len({tuple(rollout.token_ids) for rollout in rig.generate(n=8)}) == 8
    assert rig.generate(max_tokens=2)[0].token_ids == rig.generate(max_tokens=2)[0].token_ids
    assert all(rig.gap(each) < NOISE for each in rig.generate([PROMPT[:3], PROMPT, PROMPT[5:]], top_k=5))


def test_tokens_replay_whatever_else_is_in_the_batch(rig):
    kinds = [{}, {"top_k": 5, "top_p": 0.6}, {"temperature": 0.5, "top_p": 0.9}]
    if "min_p" in rig.engine.abilities:
        kinds += [{"min_p": 0.5, "repetition_penalty": 1.3, "frequency_penalty": 0.5, "min_tokens": 20}]
    pending = [rig.publisher.submit(PROMPT, n=2, max_tokens=20, seed=1, **settings) for settings in kinds]
    cold = copy.deepcopy(rig.trainer).float()
    for rollout in (rollout for each in pending for rollout in each.result(rig.patience)):
        assert max(replay(cold, rollout)) < 4 * NOISE
        assert max(replay(cold, replace(rollout, seed=1))) > 4 * NOISE or len(rollout.token_ids) < 10


def test_logprobs_are_raw_unless_scaling_is_asked_for(rig):
    for scaled in (False, True, False):
        (rollout,) = rig.generate(temperature=1.8, scale_logprobs=scaled)
        assert rig.gap(rollout, 1.8 if scaled else 1) < NOISE < rig.gap(rollout, 1 if scaled else 1.8)


def test_a_rollout_ends_at_its_length_token_or_string(rig):
    (whole,) = rig.generate(max_tokens=40)
    assert (len(whole.token_ids), whole.finish_reason) == (40, "length") or whole.token_ids[-1] == 256
    token = next(token for token in whole.token_ids[2:] if 32 < token < 90)
    stop = chr(token + 33)  # the vocabulary starts at "!"
    for options in ({"stop_token_ids": [token]}, {"stop": [stop]}):
        (cut,) = rig.generate(max_tokens=40, **options)
        assert cut.token_ids == whole.token_ids[: whole.token_ids.index(token) + 1]
        assert cut.finish_reason == "stop"


def test_the_http_api_streams_alternatives(rig):
    client, options = (
        rig.nodes.client(rig.node.volunteer),
        {"max_tokens": 10, "logprobs": 3, "temperature": 0},
    )
    chunks = list(client.completions.create(model="any", prompt=PROMPT, stream=True, **options))
    logprobs = [chunk.choices[0].logprobs for chunk in chunks if chunk.choices[0].logprobs]
    assert sum(len(each.tokens) for each in logprobs) == len(
        rig.generate(max_tokens=10, temperature=0)[0].token_ids
    )
    assert all(1 <= len(top) <= 3 for each in logprobs for top in each.top_logprobs)


def test_a_short_rollout_overtakes_a_long_one_on_the_volunteers_own_api(rig):
    client, options = rig.nodes.client(rig.node.volunteer), {"model": "any", "prompt": PROMPT[:2]}
    for seed in itertools.count():
        chunks = client.completions.create(max_tokens=120, seed=seed, stream=True, **options)
        next(chunks)
        before = rig.node.volunteer._work.rollouts
        client.completions.create(max_tokens=1, **options)
        ended = rig.node.volunteer._work.rollouts - before
        list(chunks)
        if ended == 1:
            break
        assert seed < 20  # now and then the long one draws an end token, or this thread is held up


def test_each_token_of_a_spanning_rollout_names_the_version_that_drew_it(rig):
    models, spanning = {rig.publisher.version: copy.deepcopy(rig.trainer).float()}, []
    deadline = time.monotonic() + rig.patience
    for seed in itertools.count():
        pending = rig.publisher.submit(PROMPT, n=4, max_tokens=90, seed=seed, span_versions=True)
        while not pending.done():
            step(rig.trainer, len(models)).model.norm.weight.data.neg_()  # so every token's odds change
            models[rig.publisher.publish(rig.trainer).result(LONG)] = copy.deepcopy(rig.trainer).float()
            rig.serving()
        spanning += [rollout for rollout in pending.result() if len(set(rollout.token_versions)) > 1]
        if len(spanning) >= 4:
            break
        assert time.monotonic() < deadline
    for rollout in spanning:
        assert rollout.token_versions == sorted(rollout.token_versions)
        assert rollout.version == rollout.token_versions[0]
        drawn = rollout.prompt_ids, rollout.token_ids, rollout.token_versions
        expected = spanning_logprobs(models, *drawn, keeps_cache=rig.engine.name != "sglang")
        assert rollout.logprobs == pytest.approx(expected, abs=NOISE)
        assert max(replay(models, rollout)) < 2 * NOISE
    rig.assert_right()  # nothing of those caches is left in the prefix cache


def test_names_that_the_engine_does_not_know_are_never_served(engine, nodes, monkeypatch, caplog):
    monkeypatch.setattr(Vetter, "_checked", lambda _, layout, files: files)  # as a released trainer signs
    rig, trainer = Rig(nodes, *engine), model()
    trainer.model.layers[1].mlp.lower = trainer.model.layers[1].mlp._modules.pop("down_proj")
    for _ in range(2):  # so the first patch is empty
        rig.publisher.publish(trainer).result(LONG)
    eventually(lambda: any("cannot be served" in m and "layers.1.mlp." in m for m in caplog.messages), LONG)
    assert not rig.node.events and not rig.engine.version
