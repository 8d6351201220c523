"""From a volunteer's tokens to the fields of a reply, without a swarm."""

import json
import random
from dataclasses import replace

import pytest
import transformers
from trl import chat_template_utils as templates

from pulse_p2p.checkpoints.model_files import files_from
from pulse_p2p.engines.model_config import ModelConfig
from pulse_p2p.errors import InputError
from pulse_p2p.records.work import Part
from pulse_p2p.rollouts.api.bodies import ChatBody, CompletionBody
from pulse_p2p.rollouts.api.replies import ChatReply, Reply
from pulse_p2p.rollouts.request import Started
from pulse_p2p.rollouts.text.language import Language
from pulse_p2p.rollouts.text.transcript import Narrator
from tests.support.agent import TOOLS, agent_tokenizer, question
from tests.support.families import needs_new_transformers
from tests.support.models import fallback_tokenizer, tiny_tokenizer

CALL = '<tool_call>\n{"name": "lookup", "arguments": {"colour": "鑫"}}\n</tool_call>'


def language_of(tokenizer):
    config = transformers.LlamaConfig(vocab_size=len(tokenizer) + 1, eos_token_id=tokenizer.eos_token_id)
    return Language(files_from(tokenizer) | {"config.json": config.to_json_string().encode()})


@pytest.fixture(scope="module")
def qwen():
    return language_of(agent_tokenizer())


def replies(language, body, tokens, alternatives=()):
    """Whole, and in chunks."""
    request, shape = body.request(), ChatReply if isinstance(body, ChatBody) else Reply
    (row,) = language.rows(replace(request, max_tokens=len(tokens)))
    whole, stream = (shape(body, request, Started(1, language, [row]), "m") for _ in range(2))
    part, chunks = Part.of(0, tokens, [-1.0] * len(tokens), list(alternatives)), []
    for token in Narrator(language, row).tell(0, part, [1] * len(tokens)):
        whole.add(token)
        stream.add(token)
        chunks.append(stream.chunk(token)["choices"][0])
    return whole.whole(), chunks


def parsed(language, text, **fields):
    body = ChatBody(**{"messages": question("red"), "tools": TOOLS} | fields)
    reply, chunks = replies(language, body, language.tokenizer.encode(text, add_special_tokens=False))
    message, deltas = reply["choices"][0]["message"], [chunk["delta"] for chunk in chunks]
    for field in ("content", "reasoning_content"):
        assert "".join(delta.get(field) or "" for delta in deltas) == (message.get(field) or "")
    calls = [call["function"] for call in message.get("tool_calls", [])]
    assert [(c["index"], c["function"]) for d in deltas for c in d.get("tool_calls", [])] == [
        *enumerate(calls)
    ]
    reason = reply["choices"][0]["finish_reason"]
    assert chunks[-1]["finish_reason"] == reason
    return (
        message.get("reasoning_content"),
        message["content"],
        [json.loads(c["arguments"]) for c in calls],
        reason,
    )


@pytest.mark.parametrize(
    ("text", "fields", "expected"),
    [
        (
            f"<think>a</think>b\n{CALL}\n{CALL}<|im_end|>",
            {},
            ("a", "b", [{"colour": "鑫"}] * 2, "tool_calls"),
        ),
        ("<think>cut short", {}, ("cut short", "", [], "length")),
        ("a<|im_start|>b<|im_end|>", {}, (None, "ab", [], "stop")),
        ("\na", {"chat_template_kwargs": {"enable_thinking": False}}, (None, "\na", [], "length")),
        (
            "<tool_call>{</tool_call><|im_end|>b",
            {"ignore_eos": True},
            (None, "<tool_call>{</tool_call>b", [], "length"),
        ),
        (
            f"{CALL}{CALL}<|im_end|>",
            {"parallel_tool_calls": False},
            (None, None, [{"colour": "鑫"}], "tool_calls"),
        ),
        ("a <tool", {}, (None, "a <tool", [], "length")),
        (f"b{CALL}c", {"stop": "</tool_call>"}, (None, "b", [{"colour": "鑫"}], "tool_calls")),
        (f"b\n{CALL}<|im_end|>", {"tool_choice": "none"}, (None, f"b\n{CALL}", [], "stop")),
        (f"b\n{CALL}<|im_end|>", {"tools": None}, (None, f"b\n{CALL}", [], "stop")),
        (f"<think>a</think>{CALL[:-13]}", {}, ("a", CALL[:-13], [], "length")),
        (
            f"{CALL}<tool_call>{{</tool_call>c",
            {},
            (None, "<tool_call>{</tool_call>c", [{"colour": "鑫"}], "length"),
        ),
        ("<tool_call>[1]</tool_call><|im_end|>", {}, (None, "<tool_call>[1]</tool_call>", [], "stop")),
    ],
)
@needs_new_transformers
def test_a_reply_is_parsed_and_what_cannot_be_is_kept(qwen, text, fields, expected):
    assert parsed(qwen, text, **fields) == expected


@needs_new_transformers
def test_any_jumble_gives_a_reply_that_keeps_its_text(qwen):
    dice, marks = (
        random.Random(0),
        ["<think>", "</think>", "<tool_call>", "</tool_call>", "\n", "{", "x", CALL],
    )
    for _ in range(200):
        text = "".join(dice.choices(marks, k=8))
        reasoning, content, _, _ = parsed(qwen, text + dice.choice(["", "<|im_end|>"]))
        assert f"{reasoning}{content}".count("x") == text.count("x"), text


@needs_new_transformers
def test_other_formats_by_their_chat_template_or_by_the_tokenizers_own_response_template():
    words = agent_tokenizer()
    words.chat_template = templates.qwen3_5_think_chat_template  # whose prompt opens the reasoning
    call = "<tool_call>\n<function=lookup>\n<parameter=colour>\n7\n</parameter>\n</function>\n</tool_call>"
    assert parsed(language_of(words), f"a</think>{call}<|im_end|>")[::2] == ("a", [{"colour": "7"}])
    words.chat_template = templates.glm4moe_chat_template
    call = "<tool_call>lookup\n<arg_key>colour</arg_key>\n<arg_value>red</arg_value>\n</tool_call><|im_end|>"
    assert parsed(language_of(templates.add_response_schema(words)), call)[2] == [{"colour": "red"}]


@needs_new_transformers
def test_calls_that_cannot_be_parsed_are_refused_unless_they_are_wanted_as_text():
    (words := tiny_tokenizer()).chat_template += "{{ tools | tojson }}"
    with pytest.raises(InputError, match=r'tool_choice: .* response_template .* "none"'):
        language_of(words).rows(ChatBody(messages=question("red"), tools=TOOLS).request())
    assert parsed(language_of(words), "a call", tool_choice="none") == (None, "a call", [], "length")


@pytest.mark.parametrize("is_chat", [False, True])
@pytest.mark.parametrize("stop", ["<|im_start|>", "<|im_start|>u"])
def test_a_stop_string_may_hold_a_special_token(qwen, is_chat, stop):
    body = ChatBody(messages=question("red"), stop=stop) if is_chat else CompletionBody(prompt="a", stop=stop)
    tokens = qwen.tokenizer.encode(f"ab{stop}xyz", add_special_tokens=False)
    (choice,) = replies(qwen, body, tokens)[0]["choices"]
    assert (choice["message"]["content"] if is_chat else choice["text"]) == "ab"
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", stop)
    assert qwen.decode(tokens[: len(choice["token_versions"])], special=True) == f"ab{stop}"


@pytest.mark.parametrize(
    ("family", "stated", "rope", "context"),
    [
        ("llama", 128, {"rope_type": "linear", "factor": 4.0}, 512),
        ("qwen3", 160, {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}, 512),
        ("qwen3", 512, {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}, 512),
        ("qwen3", 640, {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}, 512),
        ("qwen3", 128, {"type": "yarn", "factor": 4.0}, 512),
        ("llama", 128, {"rope_type": "dynamic", "factor": 4.0}, 128),
        ("gemma3_text", 128, {"rope_type": "linear", "factor": 8.0}, 128),
    ],
)
def test_the_context_is_stretched_by_position_scaling(family, stated, rope, context):
    config = {"model_type": family, "max_position_embeddings": stated, "rope_scaling": rope}
    assert Language({"config.json": json.dumps(config).encode()}).context == context
    own = ModelConfig({"config.json": json.dumps(config).encode()})
    served = ModelConfig({"config.json": own.file})
    assert served.context == context and served.text.rope_parameters == own.text.rope_parameters
    if "yarn" in rope.values():  # vLLM and SGLang do not multiply by its factor
        assert served.text.max_position_embeddings == context


def test_a_special_token_is_text_only_if_a_stop_string_has_it(qwen):
    tokens = qwen.tokenizer.encode("a<|im_start|>b", add_special_tokens=False)
    for stop, text in [("<|im_start|>user", "a<|im_start|>b"), ("user", "ab")]:
        (choice,) = replies(qwen, CompletionBody(prompt="a", stop=stop, logprobs=0), tokens)[0]["choices"]
        assert (choice["text"], choice["logprobs"]["text_offset"][-1]) == (text, text.index("b"))


@pytest.mark.parametrize("tokenizer", [tiny_tokenizer, fallback_tokenizer])
def test_tokens_that_are_part_of_a_character_keep_their_bytes_and_their_places(tokenizer):
    language = language_of(words := tokenizer())
    tokens = words.encode("鑫a b", add_special_tokens=False)
    alike = [*tokens[-7:][:3], words.convert_tokens_to_ids("a"), len(words)]
    alike[0] = 0x61 if tokenizer is fallback_tokenizer else alike[0]  # a second way to spell "a"
    others = [[(token, -2.0 - n) for n, token in enumerate(alike)]] * len(tokens)
    body = ChatBody(messages=question("red"), logprobs=True, top_logprobs=5)
    content = replies(language, body, tokens, others)[0]["choices"][0]["logprobs"]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in content).decode().lstrip() == "鑫a b"
    logprobs = replies(language, CompletionBody(prompt=[5], logprobs=5), tokens, others)[0]["choices"][0][
        "logprobs"
    ]
    assert [len(top) for top in logprobs["top_logprobs"]] == [len({token, *alike}) for token in tokens]
    assert "bytes:\\xe9" in logprobs["tokens"] and logprobs["text_offset"][-1] in (3, 4)
