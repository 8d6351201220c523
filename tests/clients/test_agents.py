"""Agents hold episodes with tools on a swarm, and train on them."""

import json
import multiprocessing
import runpy
import sys
from types import SimpleNamespace

import httpx2
import openai
import pytest
import torch
import transformers
from datasets import Dataset

import pulse_p2p
from pulse_p2p.integrations import trl
from pulse_p2p.nodes.trainer.publisher import parts_of
from pulse_p2p.records.work import GUMBEL
from tests import ROOT
from tests.support.agent import CODES, TOOLS, agent_folder, lookup, question, reports_a_three
from tests.support.families import needs_new_transformers
from tests.support.nodes import LONG, LOOPBACK, Nodes, client_of, serving

pytestmark = pytest.mark.slow


def agent():
    return transformers.AutoModelForCausalLM.from_pretrained(agent_folder())


def called(arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


@pytest.fixture(scope="module")
def swarm(tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("agents")) as nodes:
        publisher = nodes.publisher(api=0, metrics=0, dtype=torch.bfloat16, merge=False)
        publisher.publish(agent(), 0).result(LONG)
        volunteers = [nodes.volunteer(publisher.invite, name) for name in "abc"]
        serving(publisher, *volunteers)
        client = client_of(publisher.api)

        def chat(messages, **options):
            options = {"model": "", "tools": TOOLS, "temperature": 0, "max_tokens": 30} | options
            return client.chat.completions.create(messages=messages, **options)

        def post(route, url=publisher.api, **body):
            return httpx2.post(url + route, json=body, trust_env=False, verify=False, timeout=LONG)

        yield SimpleNamespace(**locals())


@needs_new_transformers
def test_an_episode_through_openais_client(swarm):
    (first,) = swarm.chat(messages := question("blue")).choices
    ((call,), said) = first.message.tool_calls, first.message
    assert (first.finish_reason, said.content, said.reasoning_content) == (
        "tool_calls",
        None,
        "\nI will ask.\n",
    )
    assert (call.function.name, json.loads(call.function.arguments)) == ("lookup", {"colour": "blue"})
    messages += [said.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "7"}]
    second = swarm.chat(messages, extra_body={"return_token_ids": True})
    assert second.choices[0].message.content.startswith("The code is")
    prompt = swarm.post("/detokenize", tokens=second.prompt_token_ids).json()["prompt"]
    assert (
        'I will ask.\n</think>\n\n<tool_call>\n{"name": "lookup", "arguments": {"colour": "blue"}}' in prompt
    )


@needs_new_transformers
def test_a_stream_adds_up_to_the_same_call(swarm):
    options = {"model": "", "messages": question("red"), "tools": TOOLS, "temperature": 0, "n": 2}
    with swarm.client.chat.completions.stream(**options) as stream:
        choices = stream.get_final_completion().choices
    assert len(choices) == 2
    for choice in choices:
        assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "\nI will ask.\n")
        assert [call.function.arguments for call in choice.message.tool_calls] == ['{"colour": "red"}']


def test_an_episode_as_verifiers_holds_it_for_training(swarm):
    tokens = swarm.post("/tokenize", messages=question("red"), tools=TOOLS).json()["tokens"]
    settings = {
        "temperature": 0,
        "logprobs": 1,
        "skip_special_tokens": False,
        "routed_experts_prompt_start": 0,
    }
    reply = swarm.post("/inference/v1/generate", token_ids=tokens, sampling_params=settings, priority=0)
    (choice,) = reply.json()["choices"]
    assert [each["token"] for each in choice["logprobs"]["content"]] == [
        f"token_id:{n}" for n in choice["token_ids"]
    ]
    assert (
        swarm.post("/detokenize", tokens=choice["token_ids"])
        .json()["prompt"]
        .endswith("</tool_call><|im_end|>")
    )


@needs_new_transformers
def test_the_turns_of_an_episode_stay_with_their_volunteer(swarm, nobody_is_late):
    words = transformers.AutoTokenizer.from_pretrained(agent_folder())
    prompt = words.apply_chat_template(question("red"), TOOLS, add_generation_prompt=True).input_ids
    firsts = swarm.publisher.generate([[n, *prompt] for n in range(12)], max_tokens=20)
    assert len({first.volunteer for first in firsts}) > 1
    for first in firsts:
        (second,) = swarm.publisher.generate([*first.prompt_ids, *first.token_ids, 5], max_tokens=1)
        assert second.volunteer == first.volunteer
    # The template leaves out earlier reasoning, so these prompts do not begin with their last turn.
    chats = [[{"role": "user", "content": f"{n} Look up red"}] for n in range(12)]
    for chat, first in zip(
        chats, swarm.publisher.generate(chats, tools=[lookup], max_tokens=20), strict=True
    ):
        more = [{"role": "assistant", "content": "Done."}, {"role": "user", "content": "Again"}]
        assert swarm.chat([*chat, *more], max_tokens=1).volunteer == first.volunteer


def test_a_request_goes_only_to_a_volunteer_that_follows_its_settings(swarm, monkeypatch):
    def declare(volunteer, *settings):
        abilities = {*settings, GUMBEL}
        monkeypatch.setattr(volunteer.engine, "abilities", frozenset(abilities))
        workers = parts_of(swarm.publisher).gateway.dispatcher.scheduler.workers
        while workers[volunteer.id].abilities != abilities:
            swarm.publisher.generate("a", max_tokens=1)

    for volunteer, abilities in zip(swarm.volunteers, [(), ("min_p",), ("min_tokens",)], strict=True):
        declare(volunteer, *abilities)
    rollouts = swarm.publisher.generate("a", n=20, max_tokens=2, min_p=0.1)
    assert {rollout.volunteer for rollout in rollouts} == {swarm.volunteers[1].id}
    with pytest.raises(pulse_p2p.WaitTimeout, match="no volunteer can follow presence_penalty"):
        swarm.publisher.generate("a", max_tokens=2, presence_penalty=1, timeout=0.3)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            {"messages": [*question("red"), {"role": "user", "audio": {"id": "a"}}]},
            r"messages\[1\].audio: This",
        ),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, r"messages\[0\].content\[0\]"),
        (
            {
                "messages": [
                    {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}
                ]
            },
            r"messages\[0\].tool_calls\[0\].function.arguments: This is not JSON",
        ),
        ({"messages": [{"role": "User", "content": "Hello"}]}, r"messages\[0\]: .* leaves out this 'User'"),
        (
            {"messages": [called("{}")], "extra_body": {"continue_final_message": True}},
            "text can be continued",
        ),
        ({"tool_choice": "required"}, "tool_choice: Input should be 'auto' or 'none'"),
        ({"response_format": {"type": "json_object"}}, "response_format: This field is not supported"),
        (
            {"extra_body": {"chat_template_kwargs": {"chat_template": "x"}}},
            "chat_template_kwargs.chat_template",
        ),
        ({"extra_body": {"continue_final_message": True, "add_generation_prompt": True}}, "cannot both"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(swarm, options, words):
    with pytest.raises(openai.BadRequestError, match=words):
        swarm.chat(**{"messages": question("red")} | options)


def test_the_routes_that_trainers_look_at(swarm):
    def get(url):
        return httpx2.get(url, trust_env=False, timeout=LONG)

    api = swarm.publisher.api
    assert get(f"{api}/health").status_code == 200
    assert get(f"{api}/v1/models").json()["data"][0]["max_model_len"] == 1024
    assert get(f"{api}/server_info").json()["vllm_config"]["model_config"]["dtype"] == "torch.bfloat16"
    assert "pulse_node_version" in get(f"{swarm.publisher.metrics}/metrics").text
    swarm.post("/pause")
    with pytest.raises(openai.APITimeoutError):
        swarm.chat(question("red"), max_tokens=1, timeout=0.5)
    swarm.post("/resume")
    assert swarm.chat(question("red"), max_tokens=1).usage.completion_tokens == 1


def test_min_step_waits_for_that_step(swarm):
    own = str(swarm.nodes.client(swarm.volunteers[0].volunteer, key=None).base_url).removesuffix("/v1/")
    with pytest.raises(pulse_p2p.WaitTimeout, match="step 10 has not been published"):
        swarm.publisher.generate("a", min_step=10, timeout=0.2)
    waiting = swarm.publisher.submit("a", max_tokens=1, min_step=10)
    swarm.publisher.publish(agent(), 9).result(LONG)
    assert swarm.publisher.generate("a", max_tokens=1, min_step=9)[0].step == 9 and not waiting.done()
    version = swarm.publisher.publish(agent(), 12).result(LONG)
    for url in (own, swarm.publisher.api):
        assert swarm.post("/v1/completions", url, prompt="a", min_step=10).json()["policy_version"] == version
    assert waiting.result(LONG)[0].step == 12


def test_the_example_trains_on_every_turn_and_on_no_output_of_the_tool(nodes, tmp_path, monkeypatch):
    batches, volunteers, made, loss = [], [], trl.PulseCallback.__init__, trl._WeightedLoss.__call__

    def with_a_volunteer(self, *given, **named):
        made(self, *given, **named)
        nodes.callback(self.publisher.close, 0)
        volunteers.append(nodes.volunteer(self.invite, "a").volunteer)

    monkeypatch.setattr(trl.PulseCallback, "__init__", with_a_volunteer)
    monkeypatch.setattr(trl._WeightedLoss, "__call__", lambda *a, **k: batches.append(a[2]) or loss(*a, **k))
    monkeypatch.setattr(transformers.Qwen3ForCausalLM, "generate", None)  # the trainer draws nothing itself
    monkeypatch.setattr(sys, "argv", ["", f"--model={agent_folder()}", "--steps=2", f"--listen={LOOPBACK}"])
    monkeypatch.chdir(tmp_path)
    trainer = runpy.run_path(str(ROOT / "scripts/examples/trl_agent.py"))["trainer"]

    learnt, words = 0, trainer.processing_class
    for batch in batches:
        is_real, is_drawn = batch["completion_mask"].bool(), batch["tool_mask"].bool()
        learnt += int((is_real & is_drawn).sum())
        masked = [
            words.decode(ids[mask])
            for ids, mask in zip(batch["completion_ids"], is_real & ~is_drawn, strict=True)
        ]
        assert sum("<tool_response>" in text and "The code" not in text for text in masked) > 8
    assert learnt == volunteers[0]._work.tokens
    assert all(log["swarm/logprob_gap"] < 0.05 for log in trainer.state.log_history[:2])
    assert any(log["grad_norm"] > 0 for log in trainer.state.log_history[:2])


def attention_on_a_cpu(query, key, value, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    """In place of FlashAttention 3, the only kernel that TRL's asynchronous trainer has."""
    found = []
    parts = (
        query.split(cu_seqlens_q.diff().tolist()),
        *(x.split(cu_seqlens_k.diff().tolist()) for x in (key, value)),
    )
    for q, k, v in zip(*parts, strict=True):
        mask = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q))
        heads = (x.transpose(0, 1) for x in (q, k, v))
        found.append(torch.nn.functional.scaled_dot_product_attention(*heads, mask, scale=softmax_scale))
    return torch.cat(found, 1).transpose(0, 1)


def test_trls_asynchronous_trainer(nodes, tmp_path, monkeypatch):
    from trl.trainer import async_grpo_trainer

    from pulse_p2p.integrations.trl_async import PulseAsyncGRPOTrainer

    kernels = SimpleNamespace(flash_attn_varlen_func=attention_on_a_cpu)
    monkeypatch.setattr(async_grpo_trainer, "_flash_attn", lambda: kernels)
    monkeypatch.setattr(async_grpo_trainer, "get_peak_flops_per_device", lambda *_: None)  # it asks CUDA
    join = (
        multiprocessing.process.BaseProcess.join
    )  # TRL gives its worker 15 s to hand over what nobody reads
    monkeypatch.setattr(multiprocessing.process.BaseProcess, "join", lambda self, timeout: join(self, 1))
    publisher = nodes.publisher(api=0, dtype=torch.bfloat16, merge=False)
    volunteer = nodes.volunteer(publisher.invite, "a")
    quiet = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "logging_steps": 1}
    sizes = {
        "max_steps": 3,
        "num_generations": 8,
        "per_device_train_batch_size": 8,
        "max_completion_length": 60,
        "max_concurrent_rollouts": 16,
    }
    config = async_grpo_trainer.AsyncGRPOConfig(str(tmp_path), temperature=1.5, top_k=20, **quiet | sizes)
    tasks = Dataset.from_list([{"prompt": question(colour)} for colour in CODES] * 20)
    trainer = PulseAsyncGRPOTrainer(
        str(agent_folder()),
        reports_a_three,
        args=config,
        train_dataset=tasks,
        tools=[lookup],
        publisher=publisher,
    )
    trainer.train()
    serving(publisher, volunteer)
    assert [event["step"] for event in nodes.events["trainer"]] == [0, 1, 2, 3]
    served = volunteer.engine.loaded.model.state_dict()
    assert all(torch.equal(served[n], tensor.bfloat16()) for n, tensor in trainer.model.state_dict().items())
    assert any(event["changed"] for event in nodes.events["trainer"][1:])
    assert trainer.state.log_history[0]["tools/call_frequency"] > 0.3
    assert trainer.state.log_history[0]["sampling/sampling_logp_difference/mean"] < 0.02  # both are scaled
