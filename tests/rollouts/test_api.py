"""The OpenAI-compatible API of a volunteer and of the trainer, through the stock client."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import openai
import pytest
import torch
import transformers

from pulse_p2p.checkpoints.vetting import Vetter
from pulse_p2p.engines.hf import room
from pulse_p2p.engines.loadable import check_version
from pulse_p2p.errors import Unloadable
from pulse_p2p.nodes.trainer.publisher import parts_of
from pulse_p2p.updates.sites import Sites
from tests.support.models import cold_load, logprobs_of, tiny_model, tiny_tokenizer, train
from tests.support.nodes import LONG, Nodes, eventually

pytestmark = pytest.mark.slow

PROMPT = [40, 41, 42, 43]
CHAT = [{"role": "user", "content": "Hello"}]


def serving(nodes, version_timeout=LONG, through_swarm=False):
    publisher = nodes.publisher(dtype=torch.bfloat16, files=tiny_tokenizer())
    own = nodes.volunteer(publisher.invite, "a", version_timeout=version_timeout)
    client = nodes.client(
        parts_of(publisher).gateway.for_api(version_timeout, None) if through_swarm else own.volunteer
    )

    def complete(prompt=PROMPT, extra=None, **options):
        extra = {"return_token_ids": True, "min_version": publisher.version} | (extra or {})
        return client.completions.create(model="any", prompt=prompt, extra_body=extra, **options)

    def reference():
        return cold_load(nodes.export(own.follower))

    return SimpleNamespace(**locals(), **vars(own))


@pytest.fixture(scope="module", params=["serve", "publish"])
def node(request, tmp_path_factory):
    with ExitStack() as stack:
        node = serving(
            stack.enter_context(Nodes(tmp_path_factory.mktemp("api"))),
            through_swarm=request.param == "publish",
        )
        model = tiny_model()
        model.generation_config = transformers.GenerationConfig(do_sample=True, top_k=1, eos_token_id=256)
        node.publisher.publish(model).result(LONG)
        yield node


def first_logprobs(model, temperature=1.0):
    with torch.no_grad():
        return (
            model(torch.tensor([PROMPT]), logits_to_keep=1).logits[0, -1].float() / temperature
        ).log_softmax(-1)


def assert_matches_a_cold_load(node):
    reply = node.complete(max_tokens=1, logprobs=0, seed=1)
    choice = reply.choices[0]
    assert reply.policy_version == node.publisher.version
    assert choice.logprobs.token_logprobs == [first_logprobs(node.reference())[choice.token_ids[0]].item()]


def test_greedy_text_is_what_transformers_generates(node):
    reply = node.complete(max_tokens=12, temperature=0)
    expected = node.reference().generate(torch.tensor([PROMPT]), max_new_tokens=12, do_sample=False)[0, 4:]
    assert reply.choices[0].token_ids == expected.tolist()
    assert reply.choices[0].text == tiny_tokenizer().decode(expected, skip_special_tokens=True)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (4, len(expected))
    assert [(model.id, model.policy_version) for model in node.client.models.list()] == [("trainer", 1)]


@pytest.mark.parametrize("scaled", [False, True])
def test_logprobs_are_raw_unless_scaling_is_asked_for(node, scaled):
    choice = node.complete(
        max_tokens=1, temperature=0.5, logprobs=3, extra={"scale_logprobs": scaled}
    ).choices[0]
    expected = first_logprobs(node.reference(), 0.5 if scaled else 1)
    assert choice.logprobs.token_logprobs == [expected[choice.token_ids[0]].item()]
    assert max(choice.logprobs.top_logprobs[0].values()) == expected.max().item()


def test_sampling_follows_the_request_and_not_the_checkpoint(node):
    def drawn(**options):
        return [choice.token_ids[0] for choice in node.complete(max_tokens=1, n=128, **options).choices]

    assert len(set(drawn(seed=1, temperature=5))) > 60  # beyond the checkpoint's top-k, and transformers' 50
    assert drawn(seed=1) == drawn(seed=1) != drawn(seed=2)
    best = first_logprobs(node.reference()).topk(2).indices.tolist()
    assert set(drawn(seed=1, extra={"top_k": 2})) == set(best)
    assert set(drawn(seed=1, top_p=1e-6)) == {best[0]}


@pytest.mark.parametrize("stop", ["x" * 257, ["x" * 257]])
def test_a_stop_string_that_is_too_long_is_called_so(node, stop):
    with pytest.raises(
        openai.BadRequestError, match=r"stop(\[0\])?: String should have at most 256 characters"
    ):
        node.complete("one", stop=stop)


def test_several_prompts_and_stop_strings(node):
    whole = node.complete(["one", "two"], max_tokens=40, n=2, seed=3)
    assert [choice.index for choice in whole.choices] == [0, 1, 2, 3]
    assert whole.choices[2].prompt_token_ids == tiny_tokenizer()("two").input_ids
    text = whole.choices[0].text
    stop = next(character for character in text[3:] if character.isalnum() and character.isascii())
    stopped = node.complete("one", max_tokens=40, n=2, seed=3, stop=stop).choices[0]
    assert (stopped.text, stopped.finish_reason) == (text[: text.index(stop)], "stop")


def test_prompts_of_different_lengths_share_a_batch_without_mixing(node):
    prompts = [PROMPT, [7], list(range(60, 90))]
    together = node.complete(
        prompts, max_tokens=6, logprobs=0, seed=2, extra={"stop_token_ids": list(range(40))}
    )
    assert len({len(choice.token_ids) for choice in together.choices}) > 1  # so rows left the batch
    model = node.reference().float()
    for prompt, choice in zip(prompts, together.choices, strict=True):
        expected = logprobs_of(model, prompt, choice.token_ids)
        assert choice.logprobs.token_logprobs == pytest.approx(expected, abs=0.3)


def test_a_streamed_chat_adds_up_to_the_whole_one(node):
    options = {"model": "any", "messages": CHAT, "max_tokens": 30, "seed": 5, "logprobs": True}
    whole = node.client.chat.completions.create(**options)
    first, *chunks, last = node.client.chat.completions.create(
        **options, stream=True, stream_options={"include_usage": True}
    )
    assert (first.choices[0].delta.role, first.choices[0].logprobs.content) == ("assistant", [])
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.choices[0].message.content
    assert [chunk.choices[0].logprobs.content[0] for chunk in chunks] == whole.choices[0].logprobs.content
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason
    assert (last.usage, last.policy_version) == (whole.usage, 1)
    assert whole.usage.prompt_tokens == len("user: Hello\nassistant:")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"prompt": [257]}, "below 257"),
        ({"prompt": ""}, "at least one token"),
        ({"max_tokens": 125}, "context of 128"),
        ({"temperature": -1}, "temperature"),
        ({"n": 129}, "128 choices"),
        ({"frequency_penalty": 3}, "frequency_penalty"),
        ({"echo": True}, "echo: This field is not supported"),
        ({"logit_bias": {"257": 1}}, "logit_bias must be below 257"),
        ({"extra": {"min_tokens": 17}}, "min_tokens may not be above max_tokens"),
        ({"extra": {"prompt_logprobs": 1}, "stream": True}, "prompt_logprobs"),
    ],
)
def test_a_bad_request_is_a_400_that_says_why(node, options, words):
    with pytest.raises(openai.BadRequestError, match=words):
        node.complete(**options)


def test_the_key_and_the_size_cap_hold(node):
    with pytest.raises(openai.AuthenticationError):
        node.client.with_options(api_key="other").models.list()
    with pytest.raises(openai.APIStatusError, match="413"):
        node.complete("x" * (8 * 2**20 + 1))


def test_a_request_waits_for_its_version_and_every_version_equals_a_cold_load(nodes):
    node, trainer = serving(nodes), tiny_model()
    with ThreadPoolExecutor() as threads:
        early = threads.submit(node.complete, extra={"min_version": 3})
        for version in range(1, 4):
            assert not early.done()
            train(trainer, version, 1e-3)
            node.publisher.publish(trainer).result(LONG)
            assert_matches_a_cold_load(node)
        assert early.result().policy_version == 3
    assert [event["version"] for event in node.events] == [1, 2, 3]
    node.publisher.publish(tiny_model(layers=3)).result(LONG)
    assert_matches_a_cold_load(node)


@pytest.mark.parametrize(
    ("through_swarm", "words"), [(False, "needs version 9"), (True, "has not been published")]
)
def test_a_version_that_never_comes_is_a_503(nodes, through_swarm, words):
    with pytest.raises(openai.InternalServerError, match=f"503.*{words}"):
        serving(nodes, 0.1, through_swarm).complete(extra={"min_version": 9})


def test_an_update_that_fails_halfway_is_followed_by_a_reload(nodes, monkeypatch, caplog):
    node, trainer = serving(nodes), tiny_model()
    node.publisher.publish(trainer).result(LONG)
    assert_matches_a_cold_load(node)

    def fail(_sites, _changes, targets):
        targets[0][1].zero_()
        raise RuntimeError("device lost")

    monkeypatch.setattr(Sites, "scatter", fail)
    train(trainer, 0)
    node.publisher.publish(trainer).result(LONG)
    assert_matches_a_cold_load(node)
    assert "device lost" in caplog.text


def test_a_model_whose_tensors_the_loader_renames_takes_sparse_updates(nodes):
    node, trainer = serving(nodes), tiny_model()
    parts_of(node.publisher).versions.vetter.given["config.json"] = trainer.config.to_json_string().encode()
    for seed in range(2):
        train(trainer, seed)
        node.publisher.publish(trainer.model.state_dict()).result(LONG)  # without the "model." prefix
        assert_matches_a_cold_load(node)
    assert [event["via"] for event in node.events] == ["start", "sparse"]


def test_weights_without_a_config_are_not_served(nodes, caplog):
    node = serving(nodes)
    node.publisher.publish(tiny_model().state_dict()).result(LONG)
    eventually(lambda: "Version 1 cannot be served. This swarm has no config.json" in caplog.text)
    assert not node.events


def test_a_config_cannot_make_a_volunteer_allocate_more_than_the_weights(nodes, monkeypatch, caplog):
    node, model = serving(nodes), tiny_model()
    monkeypatch.setattr(Vetter, "_checked", lambda _, layout, files: files)  # a trainer that means harm

    def publish(**settings):
        config = json.dumps(model.config.to_dict() | settings).encode()
        parts_of(node.publisher).versions.vetter.given["config.json"] = config
        node.publisher.publish(model).result(LONG)

    publish(intermediate_size=10**9)
    eventually(lambda: "and the config calls for (64, 1000000000)" in caplog.text)
    publish(intermediate_size=10**9, quantization_config={"quant_method": "awq"})
    eventually(lambda: "cannot read weights that are quantised with awq" in caplog.text)
    with pytest.raises(Unloadable, match="values, and the weights have"):  # for the engines that can
        check_version(node.follower.writer.synced)
    publish(num_hidden_layers=10**9)
    eventually(lambda: re.search("Version 3 cannot be served.*is over", caplog.text))
    assert not node.events


def test_choices_take_turns_in_little_memory_and_one_that_cannot_fit_is_refused(node, monkeypatch):
    node.complete(max_tokens=1)
    monkeypatch.setattr(room, "free_memory", lambda: 100_000)
    assert len(node.complete(n=100, max_tokens=1).choices) == 100
    monkeypatch.setattr(room, "free_memory", lambda: 1000)
    with pytest.raises(openai.BadRequestError, match="room for a context"):
        node.complete(max_tokens=1)


def test_a_reply_names_the_step_of_a_version_that_came_before_its_first_token(nodes, monkeypatch):
    node, model = serving(nodes), tiny_model()
    node.publisher.publish(model, 10).result(LONG)
    step = node.engine.step
    monkeypatch.setattr(
        node.engine, "step", lambda: step() if node.engine.version == 2 else time.sleep(0.01) or []
    )
    with ThreadPoolExecutor() as threads:
        pending = threads.submit(node.complete, max_tokens=2, extra={"span_versions": True})
        eventually(lambda: node.volunteer._runner.load)
        node.publisher.publish(model, 11)
        reply = pending.result(LONG)
    assert (reply.policy_version, reply.policy_step) == (2, 11)
