"""Anything that weights can be read from, a block at a time."""

import functools
import re
from collections.abc import Callable, Iterable
from typing import Protocol

import numpy as np

from pulse_p2p.errors import InputError, Malformed
from pulse_p2p.records import wire
from pulse_p2p.records.layout import Block, Layout, TensorSpec

_EMBEDDING = re.compile(r"embed(?!_out)|(^|\.)(wte|shared|tok_emb)\.")


class Source(Protocol):
    @property
    def layout(self) -> Layout: ...

    def read(self, block: Block) -> np.ndarray:
        """The block's bits, found by its tensor's name. May be a view: read it, and do not keep it."""


def base_of(source: Source, block: Block) -> np.ndarray | None:
    """What `source` has for a block of another layout, if it has that tensor in that dtype and shape."""
    spec = source.layout.specs.get(block.tensor.name)
    if spec is None or (spec.file_dtype, spec.shape) != (block.tensor.file_dtype, block.tensor.shape):
        return None
    return source.read(block)


@functools.lru_cache(maxsize=1 << 12)
def preference(name: str) -> tuple[bool, str]:
    """Of several names for one tensor, the lowest is stored: the embedding's, as checkpoints have it."""
    return not _EMBEDDING.search(name), name


def find_layout(
    specs: Iterable[TensorSpec],
    ties: dict[str, str],
    read: Callable[[Block], np.ndarray],
    are_equal: Callable[[TensorSpec, TensorSpec], bool | None] = lambda _first, _second: None,
) -> Layout:
    """Adds to the known `ties` every copy of an embedding, which is how a tied head looks once it is saved.

    Other equal tensors, such as fresh norms, are left apart: they would differ a step later. Two tensors are
    read only if `are_equal` cannot tell.
    """

    def is_copy(first: TensorSpec, second: TensorSpec) -> bool:
        if (is_equal := are_equal(first, second)) is not None:
            return is_equal
        return all(
            np.array_equal(read(a), read(b)) for a, b in zip(first.blocks(), second.blocks(), strict=True)
        )

    specs = sorted(specs, key=lambda spec: preference(spec.name))
    matrices = [spec for spec in specs if len(spec.shape) == 2 and spec.count and spec.name not in ties]
    copies: dict[str, str] = {}
    for place, embedding in enumerate(matrices):
        if not _EMBEDDING.search(embedding.name):
            break
        for other in matrices[place + 1 :]:
            if (
                (other.dtype, other.shape) == (embedding.dtype, embedding.shape)
                and not copies.keys() & {embedding.name, other.name}
                and is_copy(embedding, other)
            ):
                copies[other.name] = embedding.name
    ties = {alias: copies.get(target, target) for alias, target in ties.items()} | copies
    return _checked_layout(tuple(specs), tuple(ties.items()))


@functools.lru_cache(maxsize=2)  # one version after another has the same
def _checked_layout(specs: tuple[TensorSpec, ...], ties: tuple[tuple[str, str], ...]) -> Layout:
    try:
        # Through the reader's checks, so that nothing is written that could not be read back.
        return wire.unpack(Layout, wire.pack(Layout.of(specs, dict(ties))))
    except Malformed as error:
        raise InputError(f"These tensors are beyond the format's limits: {error}.") from None
