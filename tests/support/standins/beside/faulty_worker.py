"""A worker extension of a user's own, for the real vLLM. It breaks the loader while the file `FAULT` exists.

With "once" in the file, it does so once. The loader always gets as far as the second layer.
"""

import os
from pathlib import Path

from vllm.model_executor.models.transformers import TransformersForCausalLM

_load = TransformersForCausalLM.load_weights


def _failing(weights):
    for name, tensor in weights:
        if "layers.1." in name and (fault := Path(os.environ["FAULT"])).exists():
            if fault.read_text() == "once":
                fault.unlink()
            raise RuntimeError("CUDA out of memory")
        yield name, tensor


TransformersForCausalLM.load_weights = lambda model, weights: _load(model, _failing(weights))


class Extension:
    pass
