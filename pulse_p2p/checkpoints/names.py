"""The names that tensors are published under: a plain checkpoint's, whatever wraps the model."""

import re
from collections.abc import Iterable

PEFT_PREFIX = "base_model.model."

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_BASE_LAYER = re.compile(r"\.base_layer(?=\.)")
_COPY = re.compile(r"\.(original_module|modules_to_save)\.")
_DATA_PARALLEL = "module."
_ADAPTER = re.compile(r"(.*)\.lora_(?:A|B|embedding_A|embedding_B|magnitude_vector)(?:\.weight|\.bias)?")
_NAMED_ADAPTER = re.compile(
    r"(.*?)\.(lora_(?:A|B|embedding_A|embedding_B|magnitude_vector)|modules_to_save)\.([^.]+)(\..*)?"
)


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)


def plain_names(names: Iterable[str]) -> dict[str, str]:
    """From each published name to a state dict's or a file's own. If two would clash, none is changed."""
    names = list(names)
    found = list(map(unwrapped, names))
    if all(name.startswith(_DATA_PARALLEL) for name in found):
        found = [name.removeprefix(_DATA_PARALLEL) for name in found]
    return dict(zip(found if len(set(found)) == len(names) else names, names, strict=True))


def adapted_module(name: str) -> str | None:
    """The layer that a published tensor adapts, if it is part of a LoRA adapter."""
    return match[1] if (match := _ADAPTER.fullmatch(name)) else None


def has_peft_name(name: str) -> bool:
    """Whether it is from a peft model's own state dict, or is an adapter's."""
    return bool(".base_layer." in name or _NAMED_ADAPTER.fullmatch(name) or adapted_module(name))


def from_adapter_file(names: Iterable[str]) -> dict[str, str]:
    """As `plain_names`. A fully trained copy of a layer takes the place of its original."""
    originals_first = sorted(names, key=lambda name: ".original_module." not in name)
    return {_COPY.sub(".", _without_peft(name)): name for name in originals_first}


def _without_peft(name: str) -> str:
    """Where several parameters of one module are adapted, only `base_layer` tells their adapters apart."""
    name = name.removeprefix(PEFT_PREFIX)
    return name if ".lora_" in name else _BASE_LAYER.sub("", name)


def from_peft_module(names: Iterable[str], active: str) -> dict[str, str]:
    """As `plain_names`. Other adapters are left out, and a fully trained copy takes its original's place."""
    base, trained = {}, {}
    for own in names:
        name = _without_peft(own)
        if not (match := _NAMED_ADAPTER.fullmatch(name)):
            base[name.replace(".original_module.", ".")] = own
        elif match[3] == active:
            kind = "" if match[2] == "modules_to_save" else f".{match[2]}"
            trained[match[1] + kind + ("" if "magnitude" in kind else match[4] or "")] = own
    return base | trained
