"""The config and tokenizer files that travel with the weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

from pulse_p2p.errors import Malformed
from pulse_p2p.limits import MAX_FILES_BYTES
from pulse_p2p.records import blobs, wire
from pulse_p2p.text import plain

FORMAT = 1

TOKENIZER_CONFIG = "tokenizer_config.json"
# Set there for a tokenizer that the trainer gave as an object. Beside some families' configs, transformers
# would load it as another class, which splits text differently.
KEEPS_ITS_CLASS = "pulse_keeps_class"
ADAPTER_CONFIG = "adapter_config.json"

VOCABULARIES = frozenset({"spiece.model", "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt"})
TOKENIZER_FILES = VOCABULARIES | {
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer_config.json",
}
# Only these names are read, sent or written. None of them is code or a pickle, and none has a folder in it.
KNOWN_FILES = TOKENIZER_FILES | {
    ADAPTER_CONFIG,
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
}


@dataclass(frozen=True)
class File:
    name: str
    content: bytes

    def __post_init__(self) -> None:
        if self.name not in KNOWN_FILES:
            raise Malformed(f"{plain(self.name, 80)} is not a config or tokenizer file")


@dataclass(frozen=True)
class Files:
    format: int
    files: Annotated[tuple[File, ...], wire.Length(len(KNOWN_FILES))]


def layered(*sources: Mapping[str, bytes]) -> dict[str, bytes]:
    """Later sources count for more. The tokenizer is from one alone, since its files overrule each other."""
    files: dict[str, bytes] = {}
    for source in sources:
        differs = any(files.get(name) != source[name] for name in TOKENIZER_FILES & source.keys())
        if differs or VOCABULARIES & source.keys():
            files = {name: content for name, content in files.items() if name not in TOKENIZER_FILES}
        files |= source
    return files


def pack_files(files: Mapping[str, bytes]) -> bytes:
    return blobs.compress(wire.pack(Files(FORMAT, tuple(File(*item) for item in sorted(files.items())))))


def unpack_files(blob: bytes) -> dict[str, bytes]:
    record = wire.unpack(Files, blobs.decompress(blob, MAX_FILES_BYTES), format=FORMAT)
    return {file.name: file.content for file in record.files}
