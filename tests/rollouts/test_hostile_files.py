"""A trainer's tokenizer and chat template cannot use up a volunteer."""

import json

import pytest

from pulse_p2p import EngineError, InputError
from pulse_p2p.checkpoints.model_files import files_from
from pulse_p2p.rollouts.text.language import Language
from pulse_p2p.rollouts.text.sandbox import Sandbox
from tests.support.models import tiny_model, tiny_tokenizer

DOUBLE = {"type": "Replace", "pattern": {"String": "a"}, "content": "aa"}
BETWEEN = {"type": "Replace", "pattern": {"Regex": ""}, "content": "a"}
TWICE = {"type": "TemplateProcessing", "single": [{"Sequence": {"id": "A"}}] * 2, "special_tokens": {}}
BYTES = {"type": "ByteLevel"}


@pytest.fixture(scope="module")
def sandbox():
    return Sandbox()


@pytest.mark.parametrize(
    ("part", "value", "words"),
    [
        ("normalizer", {"type": "Sequence", "normalizers": [DOUBLE] * 24}, "256 times as long"),
        ("normalizer", {"type": "Sequence", "normalizers": [BETWEEN] * 24}, "256 times as long"),
        ("normalizer", {"normalizers": [DOUBLE] * 24}, "does not name its type"),
        ("pre_tokenizer", {"type": "Sequence", "pretokenizers": [BYTES] * 24}, "256 times as long"),
        ("post_processor", {"type": "Sequence", "processors": [TWICE] * 24}, "256 times as long"),
        ("decoder", {"type": "Sequence", "decoders": [DOUBLE] * 24}, "8,192 characters"),
        ("model", {"type": "BPE", "vocab": {"a" * 10_000: 0}, "merges": []}, "8,192 characters"),
        ("added_tokens", [{"content": "a" * 8000}] * 2100, "added tokens"),
    ],
)
def test_a_tokenizer_that_multiplies_text_is_not_loaded(part, value, words):
    files = files_from(tiny_tokenizer()) | {"config.json": tiny_model().config.to_json_string().encode()}
    files["tokenizer.json"] = json.dumps(json.loads(files["tokenizer.json"]) | {part: value}).encode()
    with pytest.raises(EngineError, match=words):
        Language(files)


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ 'a' | center(n * 10**9) }}", "limit of 256 MiB"),
        ("{{ 'a' * 17 * n * 10**6 }}", "limit of 16,777,216 characters"),
        ("{{ raise_exception('No system role') }}", "No system role"),
        pytest.param("{{ 10**(3 * n * 10**7) > 0 }}", "limit of 1 s", marks=pytest.mark.slow),
    ],
)
def test_a_template_is_held_to_its_limits_and_the_next_chat_is_rendered(
    sandbox, monkeypatch, template, words
):
    monkeypatch.setattr("pulse_p2p.rollouts.text.sandbox.TEMPLATE_SECONDS", 1)
    with pytest.raises(InputError, match=words):
        sandbox.render(template, [], {"n": 1})
    assert sandbox.render("{{ messages[0].content }}\n!", [{"content": "日"}], {}) == "日\n!"
