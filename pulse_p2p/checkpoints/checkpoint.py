"""Reads safetensors checkpoints: one file, a model folder, sharded or not, or a hub id."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
import safetensors

from pulse_p2p.checkpoints.source import find_layout
from pulse_p2p.codec.change import bits_dtype
from pulse_p2p.errors import BadCheckpoint, IncompleteCheckpoint, Malformed, MissingCheckpoint
from pulse_p2p.limits import MAX_FILES_BYTES, MAX_LAYOUT_BYTES, MAX_TENSORS
from pulse_p2p.records.files import ADAPTER_CONFIG, KNOWN_FILES, TOKENIZER_CONFIG
from pulse_p2p.records.layout import Block, TensorSpec
from pulse_p2p.text import plain

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
ADAPTER = "adapter_model.safetensors"
_DEFAULT_TEMPLATE, _NAMED_TEMPLATES = "chat_template.jinja", "additional_chat_templates/*.jinja"

PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
PICKLE_WEIGHTS = re.compile(r"(pytorch_model|model|consolidated|adapter_model).*\.(bin|pt|pth|ckpt)")
_SHARD = re.compile(r"(.*-\d+-of-\d+|tmp.*rank.*)\.safetensors")
_NUMBERED = re.compile(r"model-\d+\.safetensors")  # slime's shards, before it knows how many there are
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Checkpoint:
    """Holds its files open, so that deleting them does no harm, and reads without mapping them."""

    def __init__(self, where: str | os.PathLike[str]) -> None:
        self.path = locate(where)
        self._open: list[BinaryIO] = []
        self._places: dict[str, tuple[BinaryIO, int]] = {}
        try:
            shards, listed = _shards(self.path)
            specs = [spec for shard in shards for spec in self._add(shard)]
            if absent := listed - self._places.keys():
                raise IncompleteCheckpoint(
                    f"The index of {self.path} names {plain(min(absent))}, which no shard has."
                )
            self.layout = find_layout(specs, {}, self.read)
            self.files = read_files(self.path) if self.path.is_dir() else {}
        except BaseException as error:
            self.close()
            if isinstance(error, FileNotFoundError):
                raise IncompleteCheckpoint(f"{self.path} vanished while it was read.") from None
            raise

    def read(self, block: Block) -> np.ndarray:
        file, offset = self._places[block.tensor.name]
        bits = np.empty(block.count, bits_dtype(block.tensor.width))
        if os.preadv(file.fileno(), [bits.data], offset + block.start * bits.itemsize) != bits.nbytes:
            raise IncompleteCheckpoint(f"{file.name} was cut short while it was read.")
        return bits

    def close(self) -> None:
        for file in self._open:
            file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _add(self, shard: Path) -> list[TensorSpec]:
        self._open.append(file := shard.open("rb"))
        header, data_start = _header(file, shard)
        specs = []
        for name, entry in header.items():
            if name in self._places:
                raise BadCheckpoint(f"Two shards of {self.path} hold {plain(name)}.")
            try:
                specs.append(TensorSpec(name, entry["dtype"], tuple(entry["shape"])))
            except Malformed as error:
                raise BadCheckpoint(f"{shard} cannot be used: {error}.") from None
            self._places[name] = file, data_start + entry["data_offsets"][0]
        return specs


def locate(
    where: str | os.PathLike[str],
    patterns: Sequence[str] = ("model*.safetensors", INDEX),
    revision: str | None = None,
) -> Path:
    """A local path. A hub id is downloaded first: its config and tokenizer, and the files in `patterns`."""
    path = Path(where).expanduser()
    if path.exists():
        return path
    if (
        not isinstance(where, str)
        or not _HUB_ID.fullmatch(where)
        or path.parent.exists()
        or path.suffix in (".safetensors", *PICKLE_SUFFIXES)
    ):
        raise MissingCheckpoint(f"{plain(path)} does not exist.")
    from huggingface_hub import snapshot_download, utils

    try:
        with ExitStack() as stack:
            if not (patterns or utils.are_progress_bars_disabled()):
                utils.disable_progress_bars()  # which is no context manager in older releases
                stack.callback(utils.enable_progress_bars)
            wanted = [*patterns, *KNOWN_FILES, _NAMED_TEMPLATES]
            return Path(snapshot_download(where, revision=revision, allow_patterns=wanted))
    except Exception as error:  # noqa: BLE001 - the hub's client raises those of whichever HTTP library it uses
        at = f" at the revision {plain(revision, 80)}" if revision else ""
        raise MissingCheckpoint(
            f"{where} does not exist here, and could not be downloaded as a hub id{at}"
            f" ({type(error).__name__})."
        ) from None


def cached_revisions(hub_id: str, revision: str | None = None) -> list[Path]:
    """The folders in the hub's cache that a model may have been loaded from. Downloads nothing."""
    from huggingface_hub import constants, try_to_load_from_cache

    if not _HUB_ID.fullmatch(hub_id if "/" in hub_id else f"hub/{hub_id}") or Path(hub_id).exists():
        return []
    if revision:
        config = try_to_load_from_cache(hub_id, "config.json", revision=str(revision))
        return [Path(config).parent] if isinstance(config, str) else []
    folders = sorted(Path(constants.HF_HUB_CACHE).glob(f"models--{hub_id.replace('/', '--')}/snapshots/*"))
    return [each for each in folders if any(each.glob("*.safetensors")) or any(each.glob("*.bin"))] or folders


def read_files(folder: Path) -> dict[str, bytes]:
    """The config and tokenizer files in a folder."""
    paths = [folder / name for name in sorted(KNOWN_FILES - {ADAPTER_CONFIG}) if (folder / name).is_file()]
    named = sorted(folder.glob(_NAMED_TEMPLATES))
    if sum(path.stat().st_size + 64 for path in paths + named) > MAX_FILES_BYTES:
        raise BadCheckpoint(f"The config and tokenizer in {folder} are over {MAX_FILES_BYTES >> 20} MiB.")
    files = {path.name: path.read_bytes() for path in paths}
    return _with_templates(folder, files, named) if named else files


def _with_templates(folder: Path, files: dict[str, bytes], named: list[Path]) -> dict[str, bytes]:
    """Several chat templates travel in the tokenizer's config, from which transformers reads them as well."""
    templates = {"default": files.pop(_DEFAULT_TEMPLATE)} if _DEFAULT_TEMPLATE in files else {}
    templates |= {path.stem: path.read_bytes() for path in named}
    try:
        listed = [{"name": name, "template": text.decode()} for name, text in templates.items()]
        settings = json.loads(files.get(TOKENIZER_CONFIG, b"{}")) | {"chat_template": listed}
    except (ValueError, TypeError, RecursionError):
        raise IncompleteCheckpoint(f"The tokenizer in {folder} is cut short or damaged.") from None
    return files | {TOKENIZER_CONFIG: json.dumps(settings, indent=2).encode()}


def _shards(path: Path) -> tuple[list[Path], set[str]]:
    """The files that hold the weights, and the names that an index promises."""
    if not path.is_dir():
        return [path], set()
    if (path / SINGLE).exists():  # transformers, too, prefers it to an index
        return [path / SINGLE], set()
    if (path / INDEX).exists():
        return _indexed_shards(path)
    names = sorted(entry.name for entry in path.iterdir())
    found = [name for name in names if name.endswith(".safetensors")]
    if any(_SHARD.fullmatch(name) for name in found) or (found[1:] and all(map(_NUMBERED.fullmatch, found))):
        raise IncompleteCheckpoint(f"{path} has shards but no {INDEX}.")
    if len(found) > 1:
        raise BadCheckpoint(f"{path} has several .safetensors files and no index. Name one of them.")
    if found:
        return [path / found[0]], set()
    if pickles := [name for name in names if PICKLE_WEIGHTS.fullmatch(name)]:
        raise _pickle(path / pickles[0])
    remedy = ""
    if path.name == "huggingface":
        remedy = " verl saves one if hf_model is in its checkpoint.save_contents."
    elif "pytorch_model_fsdp_0" in names:
        remedy = " FSDP saves one with the state dict type FULL_STATE_DICT."
    raise IncompleteCheckpoint(f"{path} has no .safetensors file.{remedy}")


def _indexed_shards(folder: Path) -> tuple[list[Path], set[str]]:
    try:
        weight_map = json.loads((folder / INDEX).read_bytes())["weight_map"]
        names = sorted(set(weight_map.values()))
        outside = [name for name in names if Path(name).name != name]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise IncompleteCheckpoint(f"{folder / INDEX} is cut short, or is not an index.") from None
    _check_count(folder, len(weight_map))
    if outside:
        raise BadCheckpoint(f"{folder / INDEX} names a shard outside its folder: {plain(outside[0])}.")
    if absent := [name for name in names if not (folder / name).is_file()]:
        raise IncompleteCheckpoint(f"{folder} lacks the shard {plain(absent[0])}, which its index names.")
    return [folder / name for name in names], set(weight_map)


def _header(file: BinaryIO, path: Path) -> tuple[dict[str, Any], int]:
    """safetensors checks the file. It does not tell where tensors are, so the header is also read here."""
    start = file.read(9)
    if start[8:] != b"{" and (start.startswith((b"PK\x03\x04", b"\x80")) or path.suffix in PICKLE_SUFFIXES):
        raise _pickle(path)
    length = int.from_bytes(start[:8], "little")
    if length > MAX_LAYOUT_BYTES:
        raise BadCheckpoint(f"{path} is not a safetensors file.")
    raw = start[8:] + file.read(max(length - 1, 0))
    _check_count(path, raw.count(b'"data_offsets"'))
    try:
        with safetensors.safe_open(path, framework="numpy"):
            header = json.loads(raw)
    except (safetensors.SafetensorError, ValueError) as error:
        raise IncompleteCheckpoint(f"{path} is cut short or damaged ({plain(error, 120)}).") from None
    header.pop("__metadata__", None)
    return header, 8 + length


def _check_count(path: Path, tensors: int) -> None:
    if tensors > MAX_TENSORS:
        raise BadCheckpoint(f"{path} has {tensors:,} tensors, and the limit is {MAX_TENSORS:,}.")


def _pickle(path: Path) -> BadCheckpoint:
    return BadCheckpoint(
        f"{path} is a pickle, which can run code when it is loaded, so it is not read."
        " Save the weights as safetensors."
    )
