"""The CPU's twin of `cuda_ops.attention.attend_in_place`."""

import math

import numpy as np
import torch

from cuda_ops.attention import PAGE, Scoring, Sight, joined
from cuda_ops.changes import as_bits
from pulse_p2p.codec import pool
from pulse_p2p.codec.jit import summing_kernel

DTYPES = (torch.bfloat16, torch.float32)  # the one is the upper half of the other
_THREAD_PRODUCTS = 1 << 22  # fewer are done before a thread has started


def attend_in_place(
    query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, sight: Sight, scoring: Scoring
) -> torch.Tensor:
    (count, heads, key), value = query.shape, values.shape[-1]
    asked = (query.float() * scoring.scale).contiguous().view(count, keys.shape[1], -1, key).numpy()
    means, logs = np.empty((*asked.shape[:-1], value), np.float32), np.empty(asked.shape[:-1], np.float32)
    table, owners, firsts, lasts = (each.numpy() for each in sight)
    given = asked, _flat(keys), _flat(values), keys.stride(0), table, owners, firsts, lasts, scoring.cap
    products = int((lasts - firsts).sum()) * heads * (key + value)
    threads = min(torch.get_num_threads(), products // _THREAD_PRODUCTS + 1)
    pool.run(lambda start: _attend(*given, means, logs, start, threads), range(threads), threads)
    found = torch.from_numpy(means).view(count, heads, value)
    if scoring.sinks is not None:
        found = joined(found[:, :, None], torch.from_numpy(logs).view(count, heads, 1), scoring.sinks)
    return found.to(query.dtype)


def _flat(pages: torch.Tensor) -> np.ndarray:
    """From the first element to the last, with the other layers' that lie between."""
    length = (len(pages) - 1) * pages.stride(0) + pages.shape[1:].numel()
    return as_bits(pages).as_strided((length,), (1,)).numpy()


@summing_kernel
def _attend(
    query: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    page_stride: int,
    table: np.ndarray,
    owners: np.ndarray,
    firsts: np.ndarray,
    lasts: np.ndarray,
    cap: float,
    means: np.ndarray,
    logs: np.ndarray,
    start: int,
    step: int,
) -> None:
    count, key_heads, group, key = query.shape
    value, shift = means.shape[-1], np.int32(32 - 8 * keys.itemsize)
    bits = np.empty(PAGE * max(key, value), np.int32)
    wide = bits.view(np.float32)
    longest = 0
    for token in range(count):  # operations on whole arrays would take Numba seconds to compile
        longest = max(longest, lasts[token] - firsts[token])
    scores = np.empty((group, longest + 1), np.float32)
    weights = np.empty(group, np.float32)
    for task in range(start, count * key_heads, step):
        token, head = divmod(task, key_heads)
        pages, first, stop = table[owners[token]], firsts[token], lasts[token] + 1
        asked, mean = query[token, head], means[token, head]
        for column in range(first // PAGE, -(-stop // PAGE)):
            low, high = max(column * PAGE, first), min(column * PAGE + PAGE, stop)
            at = pages[column] * page_stride + (head * PAGE + low % PAGE) * key
            _widen(keys[at : at + (high - low) * key], shift, bits)
            for member in range(group):
                _products(asked[member], wide, scores[member, low - first : high - first])
        for member in range(group):
            top, weights[member] = _weigh(scores[member, : stop - first], cap, shift)
            logs[token, head, member] = top + np.log(weights[member])
        mean[:] = 0
        for column in range(first // PAGE, -(-stop // PAGE)):
            low, high = max(column * PAGE, first), min(column * PAGE + PAGE, stop)
            at = pages[column] * page_stride + (head * PAGE + low % PAGE) * value
            _widen(values[at : at + (high - low) * value], shift, bits)
            for member in range(group):
                _add_weighted(scores[member, low - first : high - first], wide, mean[member])
        for member in range(group):
            for index in range(value):
                mean[member, index] /= weights[member]


@summing_kernel
def _widen(narrow: np.ndarray, shift: np.int32, bits: np.ndarray) -> None:
    for index in range(len(narrow)):
        bits[index] = np.int32(narrow[index]) << shift


@summing_kernel
def _products(query: np.ndarray, keys: np.ndarray, scores: np.ndarray) -> None:
    width = np.uint64(len(query))  # signed indices would be checked for counting from the end
    for slot in range(np.uint64(len(scores))):
        total = np.float32(0)
        for index in range(width):
            total += query[index] * keys[slot * width + index]
        scores[slot] = total


@summing_kernel
def _weigh(scores: np.ndarray, cap: float, shift: np.int32) -> tuple[np.float32, np.float32]:
    """Turns scores into weights. Returns the highest score, whose weight is 1, and the weights' sum."""
    if cap:
        for slot in range(len(scores)):
            scores[slot] = cap * math.tanh(scores[slot] / cap)
    top, total = scores[0], np.float32(0)
    for slot in range(len(scores)):
        top = max(top, scores[slot])
    for slot in range(len(scores)):
        scores[slot] = np.exp(scores[slot] - top)
        total += scores[slot]
    if shift:  # as torch's attention rounds them, so that a trainer's own pass comes out nearer
        bits = scores.view(np.int32)
        for slot in range(len(bits)):
            bits[slot] = (bits[slot] + 0x7FFF + (bits[slot] >> 16 & 1)) >> 16 << 16
    return top, total


@summing_kernel
def _add_weighted(shares: np.ndarray, values: np.ndarray, mean: np.ndarray) -> None:
    width = np.uint64(len(mean))
    for slot in range(np.uint64(len(shares))):
        share = shares[slot]
        for index in range(width):
            mean[index] += share * values[slot * width + index]
