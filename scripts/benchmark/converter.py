"""llama.cpp's own converter, from the source that scripts/check-llama.sh has fetched."""

import sys
from importlib import import_module
from pathlib import Path
from typing import Any

BUILD = Path(__file__).parents[2] / "build" / "llama"


def from_source(module: str) -> Any:
    sys.path[:0] = {f"{BUILD}/source", f"{BUILD}/source/gguf-py"}.difference(sys.path)
    return import_module(module)


def converted(folder: Path, model: Any, kind: str = "ALL_F32") -> Path:
    """The model that is saved in that folder, without its tokenizer, for which more packages are needed."""
    base = from_source("conversion").get_model_class(type(model).__name__)

    def set_vocab(self: Any) -> None:
        self.gguf_writer.add_tokenizer_model("none")
        self.gguf_writer.add_vocab_size(model.config.vocab_size)

    converter = type("WithoutTokenizer", (base,), {"model_arch": base.model_arch, "set_vocab": set_vocab})
    converter(folder, from_source("gguf").LlamaFileType[kind], path := folder / "model.gguf").write()
    return path
