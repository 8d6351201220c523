"""TRL trains correctly through the swarm."""

import copy
from types import SimpleNamespace
from unittest import mock

import peft
import pytest
import torch
import transformers
from datasets import Dataset

import pulse_p2p
from pulse_p2p.integrations.trl import PulseCallback
from pulse_p2p.nodes.trainer.publisher import parts_of
from tests.support.families import family_model
from tests.support.models import fallback_tokenizer, grpo_trainer, logits, tiny_model
from tests.support.nodes import LOOPBACK, Nodes, serving
from tests.support.weights import assert_same

pytestmark = pytest.mark.slow

PROMPTS = Dataset.from_list([{"prompt": "ab" * n} for n in range(1, 9)])
CHATS = Dataset.from_list([{"prompt": [{"role": "user", "content": "ab" * n}]} for n in range(1, 9)])
EVALUATED = {"eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 4}
SAVED = {"save_strategy": "steps", "save_steps": 1}


class Reward:
    __name__ = "reward"

    def __init__(self):
        self.versions = []

    def __call__(self, completion_ids, policy_version, **_):
        self.versions.append(set(policy_version))
        return [float(sum(ids) % 5) for ids in completion_ids]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Each call begins a run in the same home, as a script that is started again would."""
    with Nodes(folder := tmp_path_factory.mktemp("trl")) as nodes:
        state = SimpleNamespace(swarm=None, volunteer=None)

        def begin(**options):
            if state.swarm:
                state.swarm.publisher.close(0)
            state.swarm = PulseCallback(folder / "trainer", LOOPBACK, merge=False, **options)
            nodes.callback(state.swarm.publisher.close, 0)
            state.volunteer = state.volunteer or nodes.volunteer(state.swarm.invite, "a")
            return state.swarm, state.volunteer

        yield begin


def in_bf16(model):
    return {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("lora", [False, True])
def test_it_learns_from_rollouts_of_each_step(runs, tmp_path, lora, monkeypatch):
    (swarm, volunteer), seen, model = runs(), [], tiny_model()
    before, first = logits(copy.deepcopy(model)), swarm.publisher.version + 1
    # It takes a version only once rollouts wait for that, so each step has a queue.
    waiting, dispatcher = volunteer.volunteer._waiting, parts_of(swarm.publisher).gateway.dispatcher
    monkeypatch.setattr(waiting, "lets_update", lambda own=waiting.lets_update: dispatcher.queue[0] and own())

    def reward(completions, completion_ids, policy_version, volunteer, **_):
        seen.append((set(policy_version), set(volunteer), {each[0]["role"] for each in completions}))
        return [float(sum(ids) % 5) for ids in completion_ids]

    adapter = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM") if lora else None
    logged = {"logging_strategy": "steps", "logging_steps": 1}
    trainer = grpo_trainer(swarm, model, CHATS, reward, tmp_path, adapter, temperature=0.7, **logged)
    trainer.train()
    assert seen == [({version}, {volunteer.id}, {"assistant"}) for version in (first, first + 1)]
    assert swarm.publisher.generate("text", max_tokens=1)[0].version == first + 2
    served = volunteer.engine.loaded.model.state_dict()
    assert not torch.equal(logits(trainer.model), before)
    assert_same(served, {n.removeprefix("base_model.model."): t for n, t in in_bf16(trainer.model).items()})

    log = trainer.state.log_history[1]
    assert (log["swarm/volunteers"], log["swarm/staleness"]) == (1, 0)
    assert log["swarm/seconds_waited"] > 0 and log["swarm/patch_bytes"] > 0
    stages = [log[f"swarm/seconds/{each}"] for each in ("version", "place", "generating", "return", "audit")]
    assert (
        min(stages) >= 0 and 0 < log["swarm/seconds/generating"] < sum(stages) < log["swarm/seconds_waited"]
    )
    assert log["swarm/queue"] > 0 and log[f"swarm/share/{volunteer.id[-6:]}"] == 1
    assert 0 < log["swarm/logprob_gap"] < 0.1  # rounding, at the same temperature
    assert log["swarm/importance_weight"] == pytest.approx(1, abs=0.05)

    near_the_end = swarm.rollout_func(["a" * 126, "a"], trainer)["completion_ids"]
    assert len(near_the_end[0]) <= 2 < len(near_the_end[1])
    with pytest.raises(pulse_p2p.InputError, match="a tool has returned an image"):
        trainer._generate_single_turn([[1], [2]], [None, ["an image"]], num_generations=1)
    trainer.args.vllm_importance_sampling_correction = False
    trainer.args.min_p = 1  # which leaves the likeliest token, and any that ties with it in bf16
    assert len({each[0] for each in swarm.rollout_func(["a"] * 16, trainer)["logprobs"]}) == 1
    trainer.args.generation_kwargs = {"typical_p": 0.5}
    with pytest.raises(pulse_p2p.InputError, match="generation_kwargs"):
        swarm.rollout_func(["a"], trainer)


def test_the_volunteers_log_probabilities_weight_the_loss(runs, tmp_path):
    drawn = []  # each gradient is of the first rollouts, since only fixed batches repeat exactly

    def gradient(shift, mode=None, **settings):
        swarm, model = runs(importance_sampling=mode)[0], tiny_model()
        settings |= {"max_steps": 1, "logging_strategy": "steps", "logging_steps": 1}
        trainer = grpo_trainer(swarm, model, PROMPTS, Reward(), tmp_path, **settings)

        def shifted(prompts, trainer):
            drawn.append(swarm.rollout_func(prompts, trainer))
            given = copy.deepcopy(drawn[0])
            return given | {"logprobs": [[each + shift for each in row] for row in given["logprobs"]]}

        trainer.rollout_func = shifted
        trainer.train()
        return trainer.state.log_history[0]["grad_norm"]

    plain = gradient(0)
    # Tokens that the sampler found twice as likely count half.
    assert gradient(torch.tensor(2.0).log().item()) == pytest.approx(plain / 2, rel=1e-2)
    assert gradient(-50, "sequence_mask") == 0 < plain  # it masks a rollout whose weight is too large
    assert gradient(-50, vllm_importance_sampling_correction=False) == pytest.approx(plain, rel=0.1)


def test_settings_under_which_it_would_not_learn_from_the_swarm_are_refused(runs, tmp_path):
    swarm, model = runs()[0], tiny_model()
    trainer = grpo_trainer(swarm, model, PROMPTS, lambda completions, **_: [*map(len, completions)], tmp_path)
    trainer.rollout_func = None
    with pytest.raises(pulse_p2p.InputError, match=r"rollout_func=.*rollouts=False"):
        trainer.train()
    assert_same(model.state_dict(), tiny_model().state_dict())
    for settings, words in [
        ({"bf16": False}, "bf16=True.*dtype=torch.float32"),
        ({"bf16": False, "fp16": True}, "bf16=True.*dtype=torch.float16"),
        ({"top_p": 0.9}, "top_p"),
        ({"top_k": 50}, "top_k"),
        ({"min_p": 0.1}, "min_p"),
        ({"repetition_penalty": 1.1}, "repetition_penalty"),
    ]:
        with (
            mock.patch.multiple(trainer.args, **settings),
            pytest.raises(pulse_p2p.InputError, match=f"{words}.*correction=False"),
        ):
            swarm.rollout_func(["a"], trainer)


def test_an_evaluation_scores_the_model_that_the_trainer_holds(runs, tmp_path):
    (swarm, volunteer), model = runs(max_staleness=2), tiny_model()
    best = {"load_best_model_at_end": True, "metric_for_best_model": "eval_reward", "greater_is_better": True}

    def falling(completion_ids, trainer_state, **_):
        return [sum(ids) % 5 - 10.0 * trainer_state.global_step for ids in completion_ids]

    trainer = grpo_trainer(swarm, model, PROMPTS, falling, tmp_path, **EVALUATED | SAVED | best)
    trainer.train()
    assert trainer.state.best_global_step == 1
    for _ in range(2):
        trainer.evaluate()
        assert_same(volunteer.engine.loaded.model.state_dict(), in_bf16(model))
        model.load_state_dict(tiny_model(seed=1).state_dict())


def test_a_new_run_takes_no_stale_rollouts_from_the_last(runs, tmp_path):
    swarm, volunteer = runs()
    swarm.publisher.publish(tiny_model(seed=1), 5).result()
    serving(swarm.publisher, volunteer)
    swarm, reward = runs(max_staleness=2)[0], Reward()
    serving(swarm.publisher, volunteer)  # so the last run's weights are the quickest to answer
    last = swarm.publisher.version
    grpo_trainer(swarm, tiny_model(), PROMPTS, reward, tmp_path, max_steps=1).train()
    assert reward.versions == [{last + 1}]


@pytest.mark.parametrize("prompts", [PROMPTS, CHATS], ids=["plain", "chat"])
def test_a_processor_gives_the_ids_that_trl_would_make(runs, tmp_path, prompts):
    swarm, tokenizer, asked = runs()[0], fallback_tokenizer(), []
    marks = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<image>"}
    tokenizer = type(tokenizer)(
        tokenizer_object=tokenizer.backend_tokenizer,
        **tokenizer.special_tokens_map,
        extra_special_tokens=marks,
    )
    template = "<s>{% for m in messages %}{{ m.content[0].text }}{% endfor %}"
    processor = transformers.Gemma3Processor(transformers.Gemma3ImageProcessorPil(), tokenizer, template)
    trainer = grpo_trainer(
        swarm, family_model("gemma3"), prompts, Reward(), tmp_path, processor=processor, max_steps=1
    )

    def recorded(prompts, trainer):
        asked.extend((given := swarm.rollout_func(prompts, trainer))["prompt_ids"])
        return given

    trainer.rollout_func = recorded
    trainer.train()
    assert [(ids[0], ids.count(257)) for ids in asked] == [(257, 1)] * 4
    assert {tokenizer.decode(ids[1:]) for ids in asked} <= set(PROMPTS["prompt"])


def test_the_invite_is_printed_before_an_evaluation_waits(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    swarm = PulseCallback(tmp_path / "trainer", LOOPBACK, timeout=0.2)
    with swarm.publisher, pytest.raises(pulse_p2p.WaitTimeout):
        grpo_trainer(swarm, tiny_model(), PROMPTS, Reward(), tmp_path, **EVALUATED).evaluate()
    assert f"pulse serve {swarm.invite}" in capsys.readouterr().out


def test_a_resumed_run_with_evaluations_ends_as_the_unbroken_one(runs, tmp_path):
    def weights(folder, resumed=None):
        model, settings = tiny_model(), EVALUATED | SAVED | {"max_steps": 3}
        grpo_trainer(runs(batch_size=4)[0], model, PROMPTS, Reward(), folder, **settings).train(resumed)
        return model.state_dict()

    unbroken = weights(tmp_path / "a")
    assert_same(weights(tmp_path / "b", str(tmp_path / "a/checkpoint-1")), unbroken)
