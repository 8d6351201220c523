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


def gumbel_sample_cpu(logits, rows, temperatures, seeds, positions, divides, *_):
    """The noise depends on the seed and the position alone, as vLLM's does, but is not the same noise."""
    assert not divides, "the sampler has applied the temperature"
    keys = zip(seeds[rows].tolist(), positions.tolist(), strict=False)
    noise = [np.random.default_rng([seed % 2**64, at]).gumbel(size=logits.shape[1]) for seed, at in keys]
    return (logits + torch.from_numpy(np.stack(noise)) * (temperatures[rows, None] > 0)).argmax(-1)
