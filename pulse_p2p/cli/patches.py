"""`pulse diff` and `pulse apply`. Neither uses the network, except to download a hub id."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pulse_p2p.cli.meter import Meter
from pulse_p2p.cli.options import Json
from pulse_p2p.cli.output import answer, start_logging
from pulse_p2p.errors import InputError
from pulse_p2p.nodes.groups import Option
from pulse_p2p.nodes.trainer.options import KEEP, Content
from pulse_p2p.text import plain, size

if TYPE_CHECKING:
    from pulse_p2p.checkpoints.checkpoint import Checkpoint
    from pulse_p2p.checkpoints.source import Source

Threads = Annotated[int | None, Option("N", "By default, one for each core, up to 8.", least=1)]


def diff(
    old: Annotated[
        str, typer.Argument(metavar="OLD", help="A .safetensors file, a model folder or a hub id.")
    ],
    new: Annotated[str, typer.Argument(metavar="NEW", help="The same, some steps later.")],
    output: Annotated[Path | None, Option("PATCH", "Write the patch.", flags=("--output", "-o"))] = None,
    dtype: Annotated[str | None, Option("bf16|fp16|fp32|keep", "Cast both first, as `publish` does.")] = None,
    threads: Threads = None,
    json: Json = False,
) -> None:
    """Show how much two checkpoints differ, and the size of the patch between them."""
    from pulse_p2p.checkpoints import atomic
    from pulse_p2p.checkpoints.checkpoint import Checkpoint
    from pulse_p2p.weights.patching import write_patch

    start_logging()
    cast = Content(dtype).cast
    if output:
        _check_output(output)
    with (
        Checkpoint(old) as before,
        Checkpoint(new) as after,
        Meter() as meter,
        atomic.replacing(output) if output else nullcontext() as out,
    ):
        (old_weights, _), (new_weights, new_files) = _cast(before, cast), _cast(after, cast)
        summary = write_patch(
            old_weights,
            new_weights,
            out,
            threads=threads,
            old_files=before.files,
            new_files=new_files,
            on_progress=partial(meter.show, "Comparing"),
        )
    share, ratio = (
        summary.changed / max(summary.elements, 1),
        summary.patch_bytes / max(summary.full_bytes, 1),
    )
    said = (
        f"Changed: {summary.changed:,} of {summary.elements:,} values ({share:.3%})\n"
        f"Patch:   {size(summary.patch_bytes)}, which is {ratio:.3%} of the full {size(summary.full_bytes)}"
    )
    answer(json, asdict(summary), f"{said}\nWrote {plain(output)}" if output else said)


def apply(
    base: Annotated[str, typer.Argument(metavar="BASE", help="The checkpoint that the patch was made from.")],
    patch: Annotated[Path, typer.Argument(metavar="PATCH", help="What `pulse diff -o` wrote.")],
    output: Annotated[Path, Option("DIR", "A new or empty folder.", flags=("--output", "-o"))],
    threads: Threads = None,
    json: Json = False,
) -> None:
    """Rebuild the new checkpoint from the old one and a patch."""
    from pulse_p2p.checkpoints.checkpoint import Checkpoint
    from pulse_p2p.weights.patching import rebuild

    start_logging()
    with patch.open("rb") as source, Checkpoint(base) as before, Meter() as meter:
        layout = rebuild(before, source, output, threads=threads, on_progress=partial(meter.show, "Applying"))
    said = f"Wrote {plain(output)}: {len(layout.specs):,} tensors, {size(layout.nbytes)}"
    answer(json, {"path": str(output), "tensors": len(layout.specs), "full_bytes": layout.nbytes}, said)


def _cast(checkpoint: "Checkpoint", dtype: str | None) -> tuple["Source", Mapping[str, bytes]]:
    """With its files, whose config then names that dtype."""
    if dtype in (None, KEEP):
        return checkpoint, checkpoint.files

    from pulse_p2p.checkpoints.tensors import recast
    from pulse_p2p.checkpoints.vetting import Vetter

    vetter = Vetter(dtype=dtype, warns=False)
    source = recast(checkpoint, vetter.cast(checkpoint.layout.specs, checkpoint.files).of)
    return source, vetter.approve(source.layout, checkpoint.files)


def _check_output(path: Path) -> None:
    """Only an earlier patch may be replaced, so that a slip of the hand cannot cost a checkpoint."""
    from pulse_p2p.codec.patchfile import MAGIC

    if not path.parent.is_dir():
        raise InputError(f"The folder {path.parent} does not exist. Create it first.")
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(MAGIC)) in (MAGIC, b""):
                return
    if path.exists():
        raise InputError(f"{path} exists and is not a patch, so it is left alone. Choose another name.")
