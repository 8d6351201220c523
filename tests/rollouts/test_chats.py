"""A prompt is what transformers makes of the messages, or the request is refused."""

import json
from pathlib import Path

import pytest
import trl
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from pulse_p2p.errors import InputError
from pulse_p2p.records.work import Part
from pulse_p2p.rollouts.api.bodies import ChatBody
from pulse_p2p.rollouts.api.replies import ChatReply
from pulse_p2p.rollouts.request import Started
from pulse_p2p.rollouts.text.chats import Chats
from pulse_p2p.rollouts.text.transcript import Narrator
from tests.rollouts.test_replies import language_of
from tests.support.models import tiny_tokenizer

FOLDER = Path(trl.__file__).parent / "chat_templates"
# Less TRL's own copies for training, and later editions of a format, which take seconds to compile.
TEMPLATES = sorted(p.stem for p in FOLDER.glob("*.jinja") if not ("_training" in p.stem or "_v" in p.stem))
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer", "description": "A number."}}}
TOOLS = [{"function": {"description": "Doubles.", "name": "twice", "parameters": SCHEMA}, "type": "function"}]
USER = {"role": "user", "content": "QUESTION"}
RULES = [{"role": "system", "content": "BRIEFLY"}, {"role": "developer", "content": "WELSH"}, USER]


def history(arguments='{"a":21}', **content):
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "lookup", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "abcdefghi", "content": "RESULT"}
    return [USER, {"role": "assistant", "tool_calls": [call]} | content, result]


def tokenizer_with(name):
    tokenizer = tiny_tokenizer()
    tokenizer.bos_token, tokenizer.chat_template = "<end>", (FOLDER / f"{name}.jinja").read_text()
    return tokenizer


def prompt(tokenizer, messages, tools=None):
    body = ChatBody.model_validate_json(json.dumps({"messages": messages, "tools": tools}))
    return Chats(tokenizer, "llama").render(body.chat())


def by_transformers(tokenizer, spellings, tools):
    for messages in spellings:
        try:
            return tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True, tokenize=False)
        except Exception:  # noqa: BLE001 - a template fails in any way
            continue
    return ""


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_real_template_gives_transformers_prompt_unless_that_lacks_something(name):
    tokenizer = tokenizer_with(name)
    called = [history(each, content=blank) for blank in (None, "") for each in ({"a": 21}, '{"a":21}')]
    for sent, spellings, tools, words in [
        ([USER], [[USER]], None, ["QUESTION"]),
        ([USER], [[USER]], TOOLS, ["QUESTION", "twice"]),
        (RULES, [RULES], None, ["BRIEFLY", "WELSH", "QUESTION"]),
        (history(content=None), called, None, ["QUESTION", "lookup", "RESULT"]),
    ]:
        wanted = by_transformers(tokenizer, spellings, tools)
        if all(word in wanted for word in words):
            assert prompt(tokenizer, sent, tools) == wanted
        elif (name, spellings) != ("deepseek_r1_distill", called):  # which transformers cannot give a null
            with pytest.raises(InputError, match="chat template"):
                prompt(tokenizer, sent, tools)


@pytest.mark.parametrize("content", [{"content": None}, {}])
@pytest.mark.parametrize("name", ["deepseekv3", "deepseek_r1_distill"])
def test_deepseek_gets_a_calls_arguments_as_they_were_written(name, content):
    assert 'lookup\n```json\n{"a":21}\n' in prompt(tokenizer_with(name), history(**content))


@pytest.mark.parametrize(
    ("name", "messages", "tools", "words"),
    [
        ("qwen3", RULES, None, r"messages\[1\].*'developer'.*Send it as 'system'"),
        ("deepseek_r1_distill", history(content=""), None, r"messages\[1\].tool_calls.*null content"),
        ("deepseek_r1_distill", [RULES[0], RULES[0], USER], None, r"messages\[0\].*'system'"),
        ("smollm2", [USER], TOOLS, "tools: .* leaves them out"),
    ],
)
def test_a_refusal_names_what_would_be_lost(name, messages, tools, words):
    with pytest.raises(InputError, match=words):
        prompt(tokenizer_with(name), messages, tools)


def test_a_control_token_is_refused_where_transformers_would_spell_it_out():
    tokenizer, messages = tiny_tokenizer(), [{"role": "user", "content": "a<end>"}]
    assert "a<end>" in prompt(tokenizer, messages)
    tokenizer.sanitize_control_tokens = True
    with pytest.raises(InputError, match="holds <end>"):
        prompt(tokenizer, messages)


def test_a_template_that_prints_arguments_gets_json():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.content or '' }}"
        "{% for c in m.tool_calls %} {{ c.function.name }}{{ c.function.arguments }} {% endfor %}{% endfor %}"
    )
    assert prompt(tokenizer, history(content=None)) == 'QUESTION lookup{"a":21} RESULT'


def test_openais_client_adds_up_a_stream_of_two_choices_whichever_comes_first():
    language, body = (
        language_of(tiny_tokenizer()),
        ChatBody(messages=[USER], n=2, max_tokens=2, logprobs=True),
    )
    rows = language.rows(request := body.request())
    reply, state = ChatReply(body, request, Started(1, language, rows), "m"), ChatCompletionStreamState()
    chunks, logprobs = reply.opening(), [[-1.0, -2.0], [-3.0, -4.0]]
    for choice in (1, 0):
        for token in Narrator(language, rows[choice]).tell(
            choice, Part.of(0, [64, 65], logprobs[choice]), [1, 1]
        ):
            reply.add(token)
            chunks.append(reply.chunk(token))
    for chunk in chunks:
        state.handle_chunk(ChatCompletionChunk.construct(**chunk))
    choices = state.current_completion_snapshot.choices
    assert [[each.logprob for each in choice.logprobs.content] for choice in choices] == logprobs
    assert [(choice.message.role, choice.message.content) for choice in choices] == [("assistant", "ab")] * 2
