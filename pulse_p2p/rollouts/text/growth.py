"""Refuses a tokenizer that could make far more text than it is given.

Each step of its pipeline may lengthen the text, and steps multiply: 24 that double it fit in 2 kB.
"""

import base64
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from pulse_p2p.limits import MAX_ADDED_CHARS, MAX_TEXT_GROWTH, MAX_TOKEN_CHARS, TOKENIZER_MEMORY_FACTOR
from pulse_p2p.machine import free_memory
from pulse_p2p.records.files import TOKENIZER_CONFIG, TOKENIZER_FILES
from pulse_p2p.text import size

# The most characters that one can become.
_ENCODING = {"NFC": 3, "NFD": 4, "NFKC": 18, "NFKD": 18, "BertNormalizer": 4, "ByteLevel": 4, "Metaspace": 2}
_DECODING = {"WordPiece": 2, "BPEDecoder": 2, "CTC": 2}
_USUAL_MARKS = 16  # tokens around a text that do not count as growth
_ADDED = ("added_tokens_decoder", "additional_special_tokens", "extra_special_tokens")


def check_files(files: Mapping[str, bytes]) -> None:
    """Before it is loaded, which already runs its added tokens through the pipeline. Raises `ValueError`."""
    needed = TOKENIZER_MEMORY_FACTOR * sum(len(files[name]) for name in TOKENIZER_FILES & files.keys())
    if needed > (free := free_memory()):
        raise ValueError(f"the tokenizer may take {size(needed)} of memory, and {size(free)} is free")
    described, config = (json.loads(files.get(name, b"{}")) for name in ("tokenizer.json", TOKENIZER_CONFIG))
    normalizing = _growth(described.get("normalizer"), _ENCODING)
    later = (_growth(described.get(part), _ENCODING) for part in ("pre_tokenizer", "post_processor"))
    if normalizing * math.prod(later) > MAX_TEXT_GROWTH:
        raise ValueError(f"the tokenizer can make a text over {MAX_TEXT_GROWTH} times as long")
    added = [
        described.get("added_tokens"),
        [value for key, value in config.items() if key in _ADDED or key.endswith("_token")],
        *(json.loads(files.get(name, b"{}")) for name in ("added_tokens.json", "special_tokens_map.json")),
    ]
    if normalizing * sum(map(len, _texts(added))) > MAX_ADDED_CHARS:
        raise ValueError(f"the tokenizer's added tokens can come to over {MAX_ADDED_CHARS:,} characters")
    model = {key: value for key, value in described.get("model", {}).items() if key != "merges"}
    longest = max(map(len, _texts([added, model, json.loads(files.get("vocab.json", b"{}"))])), default=1)
    if longest * _growth(described.get("decoder"), _DECODING) > MAX_TOKEN_CHARS:
        raise ValueError(f"one token of the tokenizer can stand for over {MAX_TOKEN_CHARS:,} characters")


def _growth(step: Any, known: Mapping[str, int]) -> float:
    if not step:
        return 1
    match step.get("type"):
        case "Replace" if text := step["pattern"].get("String"):
            return max(len(step["content"]) / len(text), 1)
        case "Replace":  # a pattern may match between any two characters
            return 1 + len(step["content"])
        case "Prepend":
            return 1 + len(step["prepend"])
        case "Precompiled":  # the size of a trie, the trie, and then the texts that it puts in
            table = base64.b64decode(step["precompiled_charsmap"] or "")
            texts = table[4 + int.from_bytes(table[:4], "little") :].decode(errors="replace")
            return max(1, *map(len, texts.split("\0")))
        case "TemplateProcessing":  # it may repeat the text, and put runs of tokens around it
            ids = max((len(each["ids"]) for each in step["special_tokens"].values()), default=1)
            copies = sum("Sequence" in piece for piece in step["single"])
            return max(copies, len(step["single"]) * ids / _USUAL_MARKS, 1)
        case "Sequence":
            steps = (each for value in step.values() if isinstance(value, list) for each in value)
            return math.prod(_growth(each, known) for each in steps)
        case None:
            raise ValueError("a step of the tokenizer does not name its type")
    return known.get(step["type"], 1)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for each in value if isinstance(value, list) else (*value, *value.values()):
            yield from _texts(each)
