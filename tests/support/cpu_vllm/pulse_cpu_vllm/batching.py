"""The kernels with which the CPU model runner lays out a batch. Their names and arguments are vLLM's.

Each request has a row in the runner's tables. `rows` lists those of the batch, and `bounds` says where each
one's tokens lie in it.
"""

import numpy as np
import torch


def _tokens(rows, bounds):
    """For each token of the batch: its request's row, and its place among that request's new tokens."""
    counts = bounds[: len(rows) + 1].diff()
    requests = torch.repeat_interleave(counts.long())
    return rows.long()[requests], torch.arange(len(requests)) - bounds[requests]


def gather_block_table_cpu(blocks, gathered, rows, counts, _padded):
    is_used = torch.arange(blocks.shape[1]) < counts[rows, None]
    gathered[: len(rows)] = blocks[rows] * is_used


def compute_slot_mapping_cpu(blocks, cells, rows, bounds, positions, block_size, is_enabled, padding):
    cells[:] = padding
    if is_enabled:
        owners, _ = _tokens(rows, bounds)
        at = positions[: len(owners)]
        cells[: len(owners)] = blocks[owners, at // block_size].long() * block_size + at % block_size


def prepare_prefill_inputs_cpu(input_ids, upcoming, rows, bounds, history, prompt_lengths, computed):
    owners, places = _tokens(rows, bounds)
    is_prompt = computed[owners] < prompt_lengths[owners]
    input_ids[: len(owners)][is_prompt] = history[owners, computed[owners] + places][is_prompt]
    reached = computed[rows] + bounds[: len(rows) + 1].diff()
    is_unfinished = reached < prompt_lengths[rows]
    upcoming[..., rows] = history[rows, reached * is_unfinished] * is_unfinished


def prepare_pos_seq_lens_cpu(rows, bounds, computed, positions, lengths):
    owners, places = _tokens(rows, bounds)
    positions[: len(owners)] = computed[owners] + places
    lengths[: len(rows)] = computed[rows] + bounds[: len(rows) + 1].diff()
    lengths[len(rows) :] = 0


def combine_sampled_and_draft_tokens_cpu(
    input_ids, rows, last_drawn, bounds, lengths, prompt_lengths, _drafts, _logit_bounds, logits, _new
):
    assert logits == len(rows), "no speculative decoding"
    lasts = bounds[1 : len(rows) + 1].long() - 1
    is_decoding = lengths[: len(rows)] > prompt_lengths[rows]
    input_ids[lasts[is_decoding]] = last_drawn.view(-1)[rows[is_decoding]].to(input_ids.dtype)
    return lasts


def post_update_cpu(rows, computed, last_drawn, tallies, drawn, counts, rejected, bounds, history, lengths):
    is_live = rows >= 0
    fed = 0 if bounds is None else bounds[: len(rows) + 1].diff()
    computed[rows[is_live]] += (fed - rejected)[is_live]
    has_drawn = is_live & (counts > 0)
    rows, tokens = rows[has_drawn], drawn[has_drawn, 0]
    last_drawn.view(-1)[rows] = tokens.to(last_drawn.dtype)
    history[rows, lengths[rows]] = tokens.to(history.dtype)
    lengths[rows] += 1
    if tallies is not None:
        tallies[rows, tokens] += 1


def get_prompt_logprobs_token_ids_cpu(_count, bounds, rows, computed, history):
    owners, places = _tokens(rows, bounds)
    return history[owners, computed[owners] + places + 1].long()


def apply_logit_bias_cpu(
    logits, rows, positions, allowed, _ids, counts, tokens, biases, least, ends, _, barred, __
):
    for place, row in enumerate(rows.tolist()):
        assert not allowed[row], "no allowed_token_ids"
        logits[place, tokens[row, : counts[row]].long()] += biases[row, : counts[row]]
        if positions[place] + 1 < least[row]:
            logits[place, barred[row, : ends[row]].long()] = -torch.inf


def _murmur3(seed, position, vocabulary):
    def turned(words, bits):
        return words << bits | words >> 32 - bits

    mixed = np.zeros(vocabulary, np.uint32)
    for word in (seed % 2**32, seed % 2**64 >> 32, position, np.arange(vocabulary)):
        word = np.atleast_1d(word).astype(np.uint32)
        mixed = turned(mixed ^ turned(word * 0xCC9E2D51, 15) * 0x1B873593, 13) * 5 + 0xE6546B64
    mixed ^= 16
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        mixed = (mixed ^ mixed >> shift) * factor
    return mixed


def gumbel_sample_cpu(logits, rows, temperatures, seeds, positions, divides, *_):
    """With the noise of vLLM's kernel for GPUs, which the other runner's tests meet itself."""
    assert not divides, "the sampler has applied the temperature"
    keys = zip(seeds[rows].tolist(), positions.tolist(), strict=False)
    uniform = (np.stack([_murmur3(seed, at, logits.shape[1]) for seed, at in keys]) + 0.5) / 2**32
    noise = torch.from_numpy(-np.log(-np.log1p(-uniform)))
    return (logits + noise * (temperatures[rows, None] > 0)).argmax(-1)
