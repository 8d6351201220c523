"""Finds the very model that a saved LoRA adapter was trained on."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pulse_p2p.checkpoints.checkpoint import Checkpoint, cached_revisions, locate
from pulse_p2p.checkpoints.config import CONFIG
from pulse_p2p.checkpoints.quantised import quantiser_of
from pulse_p2p.errors import BadCheckpoint, MissingCheckpoint
from pulse_p2p.limits import MAX_FILES_BYTES
from pulse_p2p.text import plain

_CARD = "README.md"  # in which some releases of peft list bitsandbytes' settings
_IN_CARD = re.compile(rb"^- load_in_([48])bit: True(?:\n- .*)*?\n- bnb_4bit_quant_type: (\w+)", re.MULTILINE)


def open_base(folder: Path, settings: Mapping[str, Any], base: str | None, *, has_model: bool) -> Checkpoint:
    """`settings` are the adapter's, and `base` is the user's word against theirs."""
    own = settings.get("base_model_name_or_path")
    what, remedy = "a LoRA adapter", "Name its base model with --base."
    if has_model:
        what += ", and weights that it may or may not be merged into"
        remedy += " If they are merged, you can also remove the adapter's files."
    if not isinstance(named := base or own, str) or not named:
        raise BadCheckpoint(f"{folder} holds {what}. {remedy}")
    try:
        model = Checkpoint(locate(named, revision=settings.get("revision") if named == own else None))
    except MissingCheckpoint as error:
        raise BadCheckpoint(f"{folder} holds {what}, and {error} {remedy}") from None
    quantiser = quantiser_of(model.files)
    if (trained := _trained_with(folder, settings)) not in (None, quantiser and quantiser.name):
        model.close()
        raise BadCheckpoint(
            f"{folder} was trained on a base that is quantised as {trained}, and {plain(named)} is not."
            " Save the quantised model with save_pretrained, and name that folder with --base."
        )
    return model


def _trained_with(folder: Path, settings: Mapping[str, Any]) -> str | None:
    """The base's quantiser, if the adapter's folder, the run's or the model that the adapter names tells."""
    named = str(settings.get("base_model_name_or_path") or folder)
    for place in (folder, folder.parent, Path(named), *cached_revisions(named, settings.get("revision"))):
        if quantiser := quantiser_of({CONFIG: _start_of(place / CONFIG)}):
            return quantiser.name
    found = _IN_CARD.search(_start_of(folder / _CARD))
    return found and (found[2].decode() if found[1] == b"4" else "bitsandbytes")


def _start_of(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        return file.read(min(path.stat().st_size, MAX_FILES_BYTES))
    return b""
