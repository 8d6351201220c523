"""Requests that go both to our API and to vLLM's, and what it means for two replies to agree."""

import json
import shutil
from pathlib import Path

import httpx2
import pytest

from tests.support.agent import SCHEMA, agent_folder, agent_tokenizer, question, untrained
from tests.support.nodes import LONG

RECORDED = Path(__file__).with_name("vllm_replies.json")

_TEXT, _CHAT, _IDS = "/v1/completions", "/v1/chat/completions", "/inference/v1/generate"
_GREEDY = {"temperature": 0, "max_tokens": 12, "return_token_ids": True}
_PROMPT = {"prompt": "Look up red, or blue"} | _GREEDY
_END = 256
# Without `return`, which is not in OpenAI's schema. vLLM drops it, and we pass it on as transformers does.
TOOLS = [SCHEMA | {"function": {key: value for key, value in SCHEMA["function"].items() if key != "return"}}]
_CALL = {"id": "c", "type": "function", "function": {"name": "lookup", "arguments": '{"colour": "red"}'}}
_CALLED = {"role": "assistant", "content": None, "reasoning": "I will ask.", "tool_calls": [_CALL]}
_HISTORY = [*question("red"), _CALLED, {"role": "tool", "tool_call_id": "c", "content": "3"}]
_PARTS = [{"role": "user", "content": [{"type": "text", "text": text} for text in "ab"]}]
_BEGUN = {"messages": [*question("red"), {"role": "assistant", "content": "The"}]}
_FEW = {"logit_bias": dict.fromkeys(["64", "65", "66"], 20)}  # a, b and c, which penalties must then part
_ASKED = {"messages": question("blue"), "tools": TOOLS} | _GREEDY | {"max_tokens": 30}

# By model: one with random weights in fp32, on which every setting shows, and one that calls a tool.
REQUESTS = {
    "random": {
        "plain": (_TEXT, _PROMPT | {"logprobs": 3, "return_tokens_as_token_ids": True, "cache_salt": "v1"}),
        "several": (_TEXT, _PROMPT | {"prompt": [[1, 2], [3]], "min_p": 0.0}),
        "min_p": (_TEXT, _PROMPT | {"temperature": 1.5, "min_p": 1}),
        "logit_bias": (_TEXT, _PROMPT | _FEW),
        "repetition": (_TEXT, _PROMPT | _FEW | {"prompt": "a red", "repetition_penalty": 1.7}),
        "presence": (_TEXT, _PROMPT | _FEW | {"presence_penalty": -2}),
        "frequency": (_TEXT, _PROMPT | _FEW | {"frequency_penalty": 1.5}),
        "min_tokens": (_TEXT, _PROMPT | {"logit_bias": {_END: 50}, "min_tokens": 4}),
        "ignore_eos": (_TEXT, _PROMPT | {"logit_bias": {_END: 50}, "min_tokens": 4, "ignore_eos": True}),
        "special": (_TEXT, _PROMPT | {"logit_bias": {258: 50}, "skip_special_tokens": False}),
        "stop": (_TEXT, _PROMPT | {"logit_bias": {64: 50}, "stop": "aa", "min_tokens": 3}),
        "kept stop": (
            _TEXT,
            _PROMPT | {"logit_bias": {64: 50}, "stop": "aa", "include_stop_str_in_output": True},
        ),
        "stop token": (_TEXT, _PROMPT | {"logit_bias": {64: 50}, "stop_token_ids": [64]}),
        "prompt_logprobs": (_TEXT, _PROMPT | {"prompt_logprobs": 2}),
        "chat": (_CHAT, _GREEDY | {"messages": _PARTS, "logprobs": True, "top_logprobs": 2, "max_tokens": 2}),
        "history": (_CHAT, _GREEDY | {"messages": _HISTORY, "tools": TOOLS, "tool_choice": "none"}),
        "kwargs": (_CHAT, _GREEDY | {"messages": _PARTS, "chat_template_kwargs": {"enable_thinking": False}}),
        "no prompt": (_CHAT, _GREEDY | {"messages": _PARTS, "add_generation_prompt": False}),
        "begun": (_CHAT, _GREEDY | _BEGUN | {"continue_final_message": True, "add_generation_prompt": False}),
        "ids": (
            _IDS,
            {"token_ids": [5, 6], "sampling_params": {"temperature": 0, "max_tokens": 3, "logprobs": 1}},
        ),
        "tokenize": ("/tokenize", {"prompt": "Look up 鑫", "return_token_strs": True}),
        "tokenize chat": ("/tokenize", {"messages": _HISTORY, "tools": TOOLS}),
        "detokenize": ("/detokenize", {"tokens": [258, 64, 65, _END]}),
    },
    "agent": {"call": (_CHAT, _ASKED), "no call": (_CHAT, _ASKED | {"tool_choice": "none"})},
}

_OWN = {"id", "request_id", "created", "model"}  # each server has its own values
_NOT_OURS = {"system_fingerprint", "weight_versions", "output_mode"}
# vLLM writes part of a character as U+FFFD or as nothing, and gives the bytes of that.
_SPELT = {"token", "decoded_token", "bytes", "text_offset"}


def save(model, folder):
    if model == "agent":
        return shutil.copytree(agent_folder(), folder)
    words = agent_tokenizer()
    for part in (untrained(words, spread=0.2), words):
        part.save_pretrained(folder)
    return folder


def ask(url, route, body):
    reply = httpx2.post(url + route, json={"model": "m"} | body, timeout=LONG, trust_env=False, verify=False)
    assert reply.status_code == 200, reply.text
    return reply.json()


def recorded():
    return json.loads(RECORDED.read_text())


def assert_agree(ours, theirs, path="reply"):
    """Ours has all that vLLM's has, with the same values. It may have more."""
    if isinstance(theirs, dict):
        for key, value in theirs.items():
            if value not in (None, []) and key not in _NOT_OURS:
                assert key in ours, f"{path}.{key} is missing"
                if key in _OWN | _SPELT:
                    assert type(ours[key]) is type(value), f"{path}.{key}"
                else:
                    assert_agree(ours[key], value, f"{path}.{key}")
    elif isinstance(theirs, list):
        assert len(ours) == len(theirs), f"{path}: {ours} against {theirs}"
        for place, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_agree(*pair, f"{path}[{place}]")
    elif isinstance(theirs, str):  # vLLM leaves out a last character that is unfinished
        assert ours.rstrip("\ufffd") == theirs.rstrip("\ufffd"), f"{path}: {ours!r} against {theirs!r}"
    else:
        assert ours == (pytest.approx(theirs, abs=2e-3) if isinstance(theirs, float) else theirs), path
