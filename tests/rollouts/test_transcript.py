"""A rollout's text is the tokenizer's own decoding, however its tokens arrive."""

from random import Random

import pytest

from pulse_p2p.checkpoints.model_files import files_from
from pulse_p2p.limits import MAX_STOP_CHARS
from pulse_p2p.records.work import Row, Sampling
from pulse_p2p.rollouts.text.language import Language
from pulse_p2p.rollouts.text.transcript import Narrator, Transcript
from tests.support.models import fallback_tokenizer, tiny_model, tiny_tokenizer

RARE = "鑫淼焱垚犇"


@pytest.fixture(scope="module", params=[tiny_tokenizer, fallback_tokenizer])
def tokenizer(request):
    return request.param()


@pytest.fixture(scope="module")
def language(tokenizer):
    return Language(files_from(tokenizer) | files_from(tiny_model().config))


def told(language, prompt, tokens, stop=(), continues=True):
    """The text, and the tokens that it took."""
    row = Row(tuple(prompt), 0, Sampling(len(tokens), stop=stop, continues=continues))
    narrator, text, taken = Narrator(language, row), "", []
    while narrator.reason is None:
        taken.append(tokens[len(taken)])
        text += narrator.add(taken[-1])
    assert Narrator(language, row).read(taken) == text  # or the trainer would set the volunteer aside
    return text, taken


@pytest.mark.parametrize("prompt", ["a", "ab " + RARE])
@pytest.mark.parametrize("text", [RARE, RARE * 30, f"a {RARE} b" * 12])
def test_characters_of_several_tokens_are_whole(tokenizer, language, prompt, text):
    before = tokenizer(prompt).input_ids
    tokens = tokenizer(prompt + text).input_ids[len(before) :]
    assert told(language, before, tokens)[0] == text
    assert told(language, before, tokens, ("垚",))[0] == text.partition("垚")[0]


@pytest.mark.parametrize("length", [80, 90, 200, MAX_STOP_CHARS])
def test_a_stop_string_of_hundreds_of_tokens_is_found(tokenizer, language, length):
    text = "".join(Random(length).choices(RARE + "a", k=300))
    tokens, stop = tokenizer(text, add_special_tokens=False).input_ids, text[20 : 20 + length]
    whole = language.decode(tokens)
    assert told(language, [97], tokens, (stop,), continues=False)[0] == whole.partition(stop)[0] != whole
    assert told(language, [97], tokens, (stop[:-1] + "b",), continues=False)[0] == whole


def test_random_tokens_give_the_tokenizers_text(tokenizer, language):
    dice = Random(0)
    pieces = [tokenizer(each, add_special_tokens=False).input_ids for each in ("a", " b", "日", "é", *RARE)]
    for _ in range(150):
        drawn = (dice.choice(pieces) if dice.random() < 0.9 else [dice.randrange(256)] for _ in range(30))
        tokens = [token for piece in drawn for token in piece][: dice.randrange(1, 80)]
        assert told(language, [97], tokens, continues=False)[0] == language.decode(tokens)
        assert "淼" not in told(language, pieces[4], tokens, ("淼",))[0]


def test_text_is_held_back_while_a_character_or_a_stop_string_is_unfinished():
    tokenizer = tiny_tokenizer()
    transcript = Transcript(tokenizer.decode, [], ("END",))
    released = [transcript.add(token, last=False) for token in tokenizer("éENxEND").input_ids]
    assert released == ["", "é", "", "", "ENx", "", "", ""]
    assert transcript.stopped


def test_a_long_text_is_whole_although_its_start_is_forgotten():
    tokenizer, text = tiny_tokenizer(), "añb 日本語 " * 40
    transcript = Transcript(tokenizer.decode, [], ("END",))
    assert "".join(transcript.add(token, last=False) for token in tokenizer(text + "END").input_ids) == text
    assert len(transcript._tokens) < 40
