"""Keeps to the contract of vLLM's file of this name."""

from collections import namedtuple
from unittest import mock

import torch

CheckpointWeightPatch = namedtuple("CheckpointWeightPatch", "name shape dtype values indices")


def load_checkpoint_weight_patches(model, patches, *, max_chunk_bytes, validate_unique_indices):
    def write_numbers(target, source):
        target[~source.isnan()] = source[~source.isnan()].to(target.dtype)

    if any(patch.values.isnan().any() for patch in patches):
        raise ValueError("Sparse checkpoint patches contain NaN values")
    tensors = [
        (p.name, torch.full(p.shape, torch.nan, dtype=p.dtype).put(p.indices.long(), p.values))
        for p in patches
    ]
    with mock.patch.object(torch.Tensor, "copy_", write_numbers):
        return model.load_weights(tensors)
