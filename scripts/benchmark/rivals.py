"""The encodings that ours is compared with, vectorised with numpy and using zstd at level 1."""

import hashlib

import msgpack
import numpy as np
import zstandard

from benchmark.runs import Tensors
from pulse_p2p.checkpoints.tensors import to_numpy


def paper_diff(old: Tensors, new: Tensors) -> bytes:
    """PULSE (arXiv 2602.03839): for each tensor, gaps between rows, gaps between columns, and the new values.

    Row gaps are uint8 and column gaps uint16, or wider where they do not fit.
    """
    index, arrays = [], []
    for name, tensor in new.items():
        bits = to_numpy(tensor).ravel()
        changed = np.flatnonzero(to_numpy(old[name]).ravel() != bits)
        if len(changed):
            rows, columns = np.divmod(changed, tensor.shape[-1])
            row_gaps = np.diff(rows, prepend=0)
            column_gaps = np.where(row_gaps > 0, columns, np.diff(columns, prepend=0))
            gaps = [_narrow(row_gaps, np.uint8), _narrow(column_gaps, np.uint16)]
            index.append((name, len(changed), gaps[0].itemsize, gaps[1].itemsize))
            arrays += [*gaps, bits[changed]]
    head = msgpack.packb(index)
    return zstandard.compress(b"".join([len(head).to_bytes(4, "little"), head, *(a.data for a in arrays)]), 1)


def paper_apply(tensors: Tensors, patch: bytes, *, sha256: bool = False) -> None:
    raw = zstandard.decompress(patch)
    offset = 4 + int.from_bytes(raw[:4], "little")
    for name, count, row_width, column_width in msgpack.unpackb(raw[4:offset]):
        bits, parts = to_numpy(tensors[name]).ravel(), []
        for width in (row_width, column_width, bits.itemsize):
            parts.append(np.frombuffer(raw, f"<u{width}", count, offset))
            offset += count * width
        row_gaps, column_gaps, values = parts
        running = np.cumsum(column_gaps, dtype=np.int64)
        row_starts = np.maximum.accumulate(np.where(row_gaps > 0, running - column_gaps, 0))
        bits[np.cumsum(row_gaps, dtype=np.int64) * tensors[name].shape[-1] + running - row_starts] = values
    digest = hashlib.sha256()
    for tensor in tensors.values() if sha256 else ():
        digest.update(to_numpy(tensor).data)


def xor_diff(old: Tensors, new: Tensors) -> bytes:
    compressor = zstandard.ZstdCompressor(1)
    return msgpack.packb([compressor.compress((to_numpy(old[n]) ^ to_numpy(t)).data) for n, t in new.items()])


def xor_apply(tensors: Tensors, patch: bytes) -> None:
    decompressor = zstandard.ZstdDecompressor()
    for tensor, frame in zip(tensors.values(), msgpack.unpackb(patch), strict=True):
        bits = to_numpy(tensor).ravel()
        bits ^= np.frombuffer(decompressor.decompress(frame), bits.dtype)


def assign(target: Tensors, source: Tensors) -> None:
    for name, tensor in source.items():
        np.copyto(to_numpy(target[name]), to_numpy(tensor))


def same(one: Tensors, other: Tensors) -> bool:
    return all(np.array_equal(to_numpy(tensor), to_numpy(other[name])) for name, tensor in one.items())


def _narrow(gaps: np.ndarray, least: type[np.integer]) -> np.ndarray:
    return gaps.astype(np.promote_types(least, np.min_scalar_type(gaps.max())))
