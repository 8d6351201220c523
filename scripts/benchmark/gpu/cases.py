"""The models that the job runs on. Their weights are random."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from pulse_p2p.machine import free_memory

_LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
_EXPERTS = _LLAMA_8B | {
    "model_type": "qwen3_moe",
    "vocab_size": 32000,
    "hidden_size": 1024,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "num_experts": 32,
    "num_experts_per_tok": 4,
}
_TINY = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "moe_intermediate_size": 32,
    "num_experts": 4,
    "num_experts_per_tok": 2,
}
# For each weight: the trainer's, its copy for the diff, and the engine's; and both nodes' replicas.
_GPU_BYTES, _HOST_BYTES, _GPU_SPARE = 6, 5, 3e9


@dataclass(frozen=True)
class Case:
    shape: dict[str, Any]
    is_on_grid: bool = False
    has_targets: bool = True
    places: int = 32
    prompt: int = 2000
    steps: int = 24  # that are timed, and again after the update
    rate: float = 1e-6  # at which a step changes a few bf16 weights in a hundred

    def model(self, device: torch.device | str) -> Any:
        import transformers

        config = transformers.AutoConfig.for_model(**self.shape, max_position_embeddings=8192)
        with torch.device(device):
            return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)

    @property
    def token_bytes(self) -> int:
        """Of cache."""
        return (
            4 * self.shape["num_hidden_layers"] * self.shape["num_key_value_heads"] * self.shape["head_dim"]
        )

    def tiny(self) -> "Case":
        shape = self.shape | {name: size for name, size in _TINY.items() if name in self.shape}
        return replace(self, shape=shape, has_targets=False, places=2, prompt=40, steps=3, rate=1e-4)

    def fitted(self, device: torch.device) -> "Case":
        """With as many layers as there is room for."""
        case, free = self, torch.cuda.mem_get_info(device)[0] - _GPU_SPARE
        while (layers := case.shape["num_hidden_layers"]) > 1:
            count, cache = (
                case.model("meta").num_parameters(),
                1.5 * case.places * case.prompt * case.token_bytes,
            )
            if _GPU_BYTES * count + cache <= free and _HOST_BYTES * count <= free_memory():
                break
            case = replace(case, shape=case.shape | {"num_hidden_layers": layers * 3 // 4}, has_targets=False)
        return case


CASES = {
    "bf16": Case(_LLAMA_8B),
    "int8": Case(_LLAMA_8B, is_on_grid=True),
    "experts": Case(_EXPERTS, has_targets=False),
}
