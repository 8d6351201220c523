"""Makes patch files from two sources, and rebuilds checkpoints from them. Only a cast needs torch."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from pulse_p2p.checkpoints.checkpoint import Checkpoint
from pulse_p2p.checkpoints.export import model_folder
from pulse_p2p.checkpoints.source import Source, base_of
from pulse_p2p.codec import pool, segment
from pulse_p2p.codec.change import bits_dtype
from pulse_p2p.codec.patchfile import Header, PatchReader, PatchWriter
from pulse_p2p.errors import BadPatch, Malformed, WrongBase
from pulse_p2p.limits import MIB
from pulse_p2p.records.files import File
from pulse_p2p.records.layout import Block, Layout, TensorSpec
from pulse_p2p.text import plain

_BATCH_BYTES = 64 * MIB  # for each thread; they wait for each other at the end of a batch

OnProgress = Callable[[int, int], None]  # bytes done, and in all


@dataclass(frozen=True)
class Summary:
    elements: int
    changed: int
    full_bytes: int
    patch_bytes: int


def write_patch(
    old: Source,
    new: Source,
    out: BinaryIO | None,
    *,
    threads: int | None,
    old_files: Mapping[str, bytes] | None = None,
    new_files: Mapping[str, bytes] | None = None,
    on_progress: OnProgress | None = None,
    streaming: bool = True,
) -> Summary:
    """Without `out`, it only measures. Unless `streaming`, all segments are held and no thread ever waits."""
    layout = _with_common_ties(old.layout, new.layout)
    old_files, new_files = old_files or {}, new_files or {}
    files = tuple(
        File(name, content) for name, content in new_files.items() if old_files.get(name) != content
    )
    removed = tuple(sorted(old_files.keys() - new_files.keys())) if new_files else ()
    writer = PatchWriter(out, Header(layout, files, removed))

    def encode(block: Block) -> tuple[bytes, int]:
        return segment.encode(base_of(old, block), new.read(block), block.tensor.dtype)

    changed = 0
    for batch in _batches(layout, threads, on_progress) if streaming else [layout.blocks]:
        for coded, count in pool.run(encode, batch, threads):
            writer.add(coded)
            changed += count
    writer.finish()
    return Summary(layout.count, changed, layout.nbytes, writer.size)


def rebuild(
    base: Checkpoint,
    patch: BinaryIO,
    folder: Path,
    *,
    threads: int | None,
    on_progress: OnProgress | None = None,
) -> Layout:
    """Writes the patched checkpoint as a model folder, or nothing."""
    reader = PatchReader(patch)
    header = reader.header
    files = {name: content for name, content in base.files.items() if name not in header.removed_files}
    files |= {file.name: file.content for file in header.files}

    weights = _cast_for(base, header.layout)

    with model_folder(folder, header.layout, files) as writer:

        def patch_block(item: tuple[Block, bytes]) -> None:
            block, coded = item
            try:
                if not segment.needs_base(coded):
                    bits = np.empty(block.count, bits_dtype(block.tensor.width))
                elif (found := base_of(weights, block)) is not None:
                    bits = found
                else:
                    wanted, held = block.tensor, base.layout.specs.get(block.tensor.name)
                    here = f"{held.dtype} {list(held.shape)}" if held else "absent"
                    raise WrongBase(
                        f"it is {here} here, and {wanted.dtype} {list(wanted.shape)} in the patch"
                    )
                segment.apply(bits, coded, block.tensor.dtype)
            except (WrongBase, Malformed) as error:
                raise blame(block, error) from None
            writer.write(block, bits)

        segments = reader.segments()
        for batch in _batches(header.layout, threads, on_progress):
            pool.run(patch_block, [(block, next(segments)) for block in batch], threads)
    return header.layout


def _cast_for(base: Source, layout: Layout) -> Source:
    """A patch that was made with a dtype applies to the fp32 checkpoint that it was made from, too."""
    held = base.layout.specs
    if not any(s.dtype in ("BF16", "F16") and held.get(s.name, s).dtype == "F32" for s in layout.tensors):
        return base

    from pulse_p2p.checkpoints.tensors import cast_like

    return cast_like(base, layout)


def _batches(layout: Layout, threads: int | None, on_progress: OnProgress | None) -> Iterator[list[Block]]:
    """Runs of blocks whose segments are held at once, so that memory does not grow with the model."""
    done = 0
    for batch in layout.batches(_BATCH_BYTES * pool.thread_count(threads)):
        yield batch
        done += sum(block.nbytes for block in batch)
        if on_progress:
            on_progress(done, layout.nbytes)


def blame(block: Block, error: WrongBase | Malformed) -> WrongBase | BadPatch:
    """A segment's failure, in words for whoever applies a patch file."""
    where = f"in {plain(block.tensor.name)}, {error}"
    if isinstance(error, Malformed):
        return BadPatch(f"The patch cannot be read: {where}.")
    return WrongBase(
        f"The patch was made from other weights: {where}. Apply it once, to those that it was made from."
    )


def _with_common_ties(old: Layout, new: Layout) -> Layout:
    """Two tensors that become one still need a segment each, or they could not be patched in place."""
    if old.ties == new.ties:
        return new
    ties = {
        tie.alias: tie.target
        for tie in new.ties
        if tie.alias not in old.specs or old.specs[tie.alias] == old.specs.get(tie.target)
    }
    return Layout.of((TensorSpec(name, spec.dtype, spec.shape) for name, spec in new.specs.items()), ties)
