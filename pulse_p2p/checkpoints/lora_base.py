"""Finds the very model that a saved LoRA adapter was trained on."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pulse_p2p.checkpoints.checkpoint import Checkpoint, cached_revisions, locate
from pulse_p2p.checkpoints.config import CONFIG
from pulse_p2p.checkpoints.quantised import quantiser_of
from pulse_p2p.checkpoints.trainers import step_of
from pulse_p2p.errors import BadCheckpoint, MissingCheckpoint
from pulse_p2p.limits import MAX_FILES_BYTES
from pulse_p2p.text import plain

# bitsandbytes' settings, as YAML, JSON or a pickle spell them. Nothing is unpickled.
_BITS = re.compile(rb'load_in_([48])bit(?:"?: [Tt]rue|(?:q.|r....|\x94)\x88)', re.DOTALL)
_KIND = re.compile(rb"bnb_4bit_quant_type.{1,12}?(nf4|fp4)", re.DOTALL)
_SIGN_BYTES = 1 << 20  # TensorBoard's log has the config at its start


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
    kinds, sign = _trained_with(folder, settings)
    if kinds and not (quantiser and quantiser.name in kinds):
        model.close()
        raise BadCheckpoint(
            f"{folder} was trained on a base that is quantised as {' or '.join(kinds)}, as {plain(sign)}"
            f" shows, and {plain(named)} is not. Save the quantised model with save_pretrained, and name that"
            " folder with --base."
        )
    return model


def _trained_with(folder: Path, settings: Mapping[str, Any]) -> tuple[tuple[str, ...], Path]:
    """The quantisers that the base may have had, and the file that tells. peft itself records none."""
    named = str(settings.get("base_model_name_or_path") or folder)
    for place in (folder, folder.parent, Path(named), *cached_revisions(named, settings.get("revision"))):
        if quantiser := quantiser_of({CONFIG: _start_of(place / CONFIG, MAX_FILES_BYTES)}):
            return (quantiser.name,), place / CONFIG
    run = folder if step_of(folder) is None else folder.parent
    logs = sorted(run.glob("runs/*/events.out.tfevents.*"), key=lambda path: path.name)  # by time
    for sign in (folder / "README.md", folder / "training_args.bin", run / "README.md", *logs[-1:]):
        if bits := _BITS.search(content := _start_of(sign, _SIGN_BYTES)):
            kinds = (kind[1].decode(),) if (kind := _KIND.search(content)) else ("nf4", "fp4")
            return kinds if bits[1] == b"4" else ("bitsandbytes",), sign
    return (), folder


def _start_of(path: Path, most: int) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        return file.read(min(path.stat().st_size, most))
    return b""
