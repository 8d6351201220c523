"""A tiny random model of each family that docs/models.md lists as tested."""

import copy
from contextlib import ExitStack

import pytest
import torch
import transformers

from pulse_p2p.checkpoints.config import is_at_least

# With an older release, the engine takes a slower way, and no reply is parsed.
HAS_NEW_TRANSFORMERS = is_at_least(5, 25)
needs_new_transformers = pytest.mark.skipif(not HAS_NEW_TRANSFORMERS, reason="it needs transformers 5.25")

SHAPE = {
    "vocab_size": 272,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": 256,
}
TEXT = SHAPE | {"num_key_value_heads": 2, "head_dim": 16}
EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
ROUTED = EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
SHARED = EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32}
LATENT = {
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 16,
}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [8.0] * 8}
QWEN_EYE = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
EYE = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}

FAMILIES = {
    "llama": TEXT,
    "qwen3": TEXT | {"tie_word_embeddings": True},
    "gpt_neox": SHAPE,
    "phi3": SHAPE | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 16},
    "qwen3_moe": TEXT | EXPERTS | {"num_experts": 4},
    "mixtral": TEXT | {"num_local_experts": 4},
    "glm4_moe": TEXT | ROUTED,
    "deepseek_v3": SHAPE | ROUTED | LATENT | {"num_key_value_heads": 4},
    "gpt_oss": TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8},
    "qwen3_next": TEXT | SHARED | LINEAR,
    "granitemoehybrid": SHAPE
    | MAMBA
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 4, "shared_intermediate_size": 32},
    "mamba2": {"vocab_size": 272, "hidden_size": 64, "num_hidden_layers": 2, "eos_token_id": 256}
    | {"num_heads": 8, "head_dim": 16, "n_groups": 1, "state_size": 8, "chunk_size": 8},
    "gemma3": {
        "text_config": TEXT | {"sliding_window": 8},
        "vision_config": EYE | {"image_size": 28, "patch_size": 14},
        "mm_tokens_per_image": 4,
    },
    "mistral3": {"text_config": TEXT | {"model_type": "mistral"}, "vision_config": EYE | {"head_dim": 16}},
    "qwen2_5_vl": {"text_config": TEXT | MROPE, "vision_config": QWEN_EYE},
    "qwen3_vl": {"text_config": TEXT | MROPE, "vision_config": QWEN_EYE | {"deepstack_visual_indexes": [0]}},
    "qwen3_vl_moe": {
        "text_config": TEXT | MROPE | EXPERTS | {"num_experts": 4},
        "vision_config": QWEN_EYE | {"deepstack_visual_indexes": [0]},
    },
    "qwen3_5": {"text_config": TEXT | LINEAR, "vision_config": QWEN_EYE},
    "qwen3_5_moe": {"text_config": TEXT | LINEAR | SHARED, "vision_config": QWEN_EYE},
}


def auto_class(config):
    has_eyes = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if has_eyes else transformers.AutoModelForCausalLM


def family_model(family, **settings):
    """In fp32. Biases and norms are random too, since a zero hides what padding or rounding does."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(FAMILIES[family]) | settings)
    model = auto_class(config).from_config(config).eval()
    nudge(model, 1.0, lambda tensor: tensor.ndim == 1)
    return model


def nudge(model, share=0.02, chosen=lambda tensor: True):
    """Changes this share of the elements, of buffers as well."""
    for tensor in {t.data_ptr(): t for t in model.state_dict().values()}.values():
        if tensor.is_floating_point() and chosen(tensor):
            tensor += ((torch.rand(tensor.shape) < share) * torch.randn(tensor.shape) * 0.1).to(tensor.device)


def load_like(model, folder, dtype):
    return auto_class(model.config).from_pretrained(folder, dtype=dtype).eval()


@torch.no_grad()
def routed_by(model, tokens):
    """The experts that a plain pass hands each layer's tokens to, sorted, as (positions, layers, top-k)."""
    found, layers = {}, model.get_decoder().layers
    with ExitStack() as stack:
        for number, layer in enumerate(layers):
            for experts in (each for name, each in layer.named_modules() if name.endswith(".experts")):
                hook = experts.register_forward_pre_hook(
                    lambda _, given, n=number: found.update({n: given[1]})
                )
                stack.enter_context(hook)
        model(input_ids=torch.tensor([tokens]), use_cache=False)
    dense = torch.zeros_like(next(iter(found.values())))
    return torch.stack([found.get(n, dense) for n in range(len(layers))], 1).sort().values.numpy()
