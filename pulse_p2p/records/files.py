"""The config and tokenizer files that travel with the weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

from pulse_p2p.errors import Malformed
from pulse_p2p.limits import MAX_FILES_BYTES
from pulse_p2p.records import blobs, wire
from pulse_p2p.text import plain

FORMAT = 1

ADAPTER_CONFIG = "adapter_config.json"

# Only these names are read, sent or written. None of them is code or a pickle, and none has a folder in it.
KNOWN_FILES = frozenset(
    {
        ADAPTER_CONFIG,
        "added_tokens.json",
        "chat_template.jinja",
        "chat_template.json",
        "config.json",
        "generation_config.json",
        "merges.txt",
        "preprocessor_config.json",
        "processor_config.json",
        "special_tokens_map.json",
        "spiece.model",
        "tokenizer.json",
        "tokenizer.model",
        "tokenizer_config.json",
        "vocab.json",
        "vocab.txt",
    }
)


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


def pack_files(files: Mapping[str, bytes]) -> bytes:
    return blobs.compress(wire.pack(Files(FORMAT, tuple(File(*item) for item in sorted(files.items())))))


def unpack_files(blob: bytes) -> dict[str, bytes]:
    record = wire.unpack(Files, blobs.decompress(blob, MAX_FILES_BYTES), format=FORMAT)
    return {file.name: file.content for file in record.files}
