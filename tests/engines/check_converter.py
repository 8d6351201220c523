"""Our model in llama.cpp against a file from its own converter. scripts/check-llama.sh runs this."""

import llama_cpp
import numpy as np
import pytest
import torch
from benchmark.converter import converted, from_source

from pulse_p2p.engines.batching.backend import Piece
from pulse_p2p.engines.llama.plan import plan_for
from tests.support.llama import KINDS, Followed, model_of

pytestmark = pytest.mark.slow

gguf = from_source("gguf")
TOKENS = list(range(40, 140))


def logits_from(path, vocabulary):
    options = llama_cpp.llama_model_default_params()
    model = llama_cpp.llama_model_load_from_file(bytes(path), options)
    context = llama_cpp.llama_init_from_model(model, llama_cpp.llama_context_default_params())
    tokens = (llama_cpp.llama_token * len(TOKENS))(*TOKENS)
    assert llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(tokens, len(TOKENS))) == 0
    return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(context, -1), (vocabulary,)).copy()


@pytest.mark.parametrize("family", KINDS)
def test_the_logits_are_those_of_the_converted_file(tmp_path, family):
    with Followed(tmp_path, model := model_of(family), torch.float32, grid=False) as followed:
        followed.update()
        cells = followed.engine._batcher.reader
        (found,) = cells.read([Piece(cells.open(), TOKENS)]).numpy()
        assert np.abs(found - logits_from(converted(tmp_path, model), len(found))).max() < 1e-3


@pytest.mark.parametrize(
    ("family", "is_fused"), [*((family, False) for family in KINDS), ("qwen3_moe", True)]
)
def test_the_codes_lie_where_the_converter_puts_their_weights(tmp_path, family, is_fused):
    with Followed(tmp_path, model := model_of(family), is_fused=is_fused) as followed:
        author, held = followed.swarm.trainer.author, {}
        for slot in sorted(plan_for(author.last).slots, key=lambda slot: slot.offset):
            source, raw = slot.source, np.empty(slot.nbytes, np.uint8)
            scales = (
                author.replica.read(author.last.layout.scales_of(source)) if source.tensor.is_codes else None
            )
            slot.fill(raw, author.replica.read(source), scales)
            weights = gguf.dequantize(raw, gguf.GGMLQuantizationType[slot.target.kind])
            held.setdefault(slot.target.name, []).append(weights)
        followed.reference()  # which saves the weights that the codes stand for
        theirs = {each.name: each.data for each in gguf.GGUFReader(converted(tmp_path, model)).tensors}
    theirs.setdefault("output.weight", theirs["token_embd.weight"])
    theirs.pop("rope_freqs.weight", None)
    assert held.keys() == theirs.keys()
    for name, parts in held.items():
        assert np.array_equal(
            torch.from_numpy(np.concatenate(parts)).bfloat16().float(), theirs[name].ravel()
        ), name
