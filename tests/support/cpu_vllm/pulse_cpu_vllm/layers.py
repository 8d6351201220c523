"""The kernels that a forward pass calls. Their names and arguments are vLLM's."""

import itertools
import math

import torch


def init_cpu_memory_env(_nodes):
    """There is no memory to place."""


def get_scheduler_metadata(*_):
    """The attention below needs no plan."""


def rotary_embedding(positions, query, key, head_size, table, is_neox, *_):
    assert is_neox, "only rotations between the two halves of a head"
    half = table.shape[-1] // 2
    rows = table[positions.reshape(-1), None].float()
    turn = torch.complex(rows[..., :half], rows[..., half:])
    for tensor in [query] if key is None else [query, key]:
        heads = tensor.view(len(turn), -1, head_size)
        turned = torch.complex(heads[..., :half].float(), heads[..., half : 2 * half].float()) * turn
        heads[..., : 2 * half] = torch.cat([turned.real, turned.imag], -1)


def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, cells, *_):
    """A cache is (block, head, place in the block, channel). Padding has a negative cell."""
    is_real, block_size = cells >= 0, key_cache.shape[2]
    cells = cells[is_real]
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache.transpose(1, 2)[cells // block_size, cells % block_size] = new[: len(is_real)][is_real]


def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, output, bounds, lengths, scale, is_causal, alibi, window, blocks, cap, *_
):
    assert is_causal and alibi is None and window <= 0 and not cap, "only plain causal attention"
    block_size, group = key_cache.shape[2], query.shape[1] // key_cache.shape[1]
    for request, (first, end) in enumerate(itertools.pairwise(bounds.tolist())):
        past = torch.arange(int(lengths[request]))
        keys, values = (
            cache[blocks[request, past // block_size], :, past % block_size].float()
            for cache in (key_cache, value_cache)
        )
        queries = query[first:end].float().unflatten(1, (-1, group))
        scores = torch.einsum("qhgc,khc->hgqk", queries, keys) * scale
        scores.masked_fill_(past > past[len(past) - len(queries) :, None], -math.inf)
        output[first:end] = torch.einsum("hgqk,khc->qhgc", scores.softmax(-1), values).flatten(1, 2)


def prepack_moe_weight(weight, packed, _isa):
    packed.copy_(weight)


def cpu_fused_moe(output, hidden, gates_and_ups, downs, bias, _bias, weights, experts, is_weighted, kind, _):
    assert kind == "silu" and bias is None and not is_weighted, "only experts like Qwen3's"
    gates, ups = torch.einsum("tc,tkic->tki", hidden, gates_and_ups[experts]).chunk(2, -1)
    results = torch.einsum("tki,tkci->tkc", torch.nn.functional.silu(gates) * ups, downs[experts])
    output.copy_((results * weights[..., None]).sum(1))
