"""Checks that a module's live tensors hold what the replica holds, without moving them."""

from collections import Counter
from collections.abc import Iterable

import torch

import cuda_ops
from cuda_ops.checksum import MODULUS
from pulse_p2p.codec import checksum, pool
from pulse_p2p.records.layout import Block, Layout
from pulse_p2p.weights.replica import Replica
from pulse_p2p.weights.tensors import dtype_code, flat_bits, is_on_host


def replica_sums(replica: Replica) -> Counter[str]:
    """Each tensor's checksum, not yet reduced by the modulus."""
    blocks = replica.layout.blocks
    return by_tensor(
        zip(blocks, pool.run(lambda b: checksum.of(replica.read(b), b.start), blocks, None), strict=True)
    )


def by_tensor(parts: Iterable[tuple[Block, int]]) -> Counter[str]:
    sums: Counter[str] = Counter()
    for block, part in parts:
        sums[block.tensor.name] += part
    return sums


def first_wrong(layout: Layout, targets: list[tuple[str, torch.Tensor]], sums: Counter[str]) -> str | None:
    """The name of a tensor whose checksum is off. One that was cast has other bits, and is passed over."""
    targets = [(name, tensor) for name, tensor in targets if dtype_code(tensor) == layout.specs[name].dtype]
    on_host = [(name, tensor) for name, tensor in targets if is_on_host(tensor)]
    elsewhere = [(name, tensor) for name, tensor in targets if not is_on_host(tensor)]
    found = pool.run(lambda target: checksum.of(flat_bits(target[1]), 0), on_host, None)
    found += cuda_ops.checksum([tensor for _, tensor in elsewhere])
    wrong = (
        name
        for (name, _), total in zip(on_host + elsewhere, found, strict=True)
        if (total - sums[name]) % MODULUS
    )
    return next(wrong, None)
