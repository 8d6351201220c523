"""A swarm's model in llama.cpp's terms: its settings, and a slot for every stored weight.

Anything that llama.cpp would compute in another way than transformers is refused.
"""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from pulse_p2p.checkpoints.config import CONFIG
from pulse_p2p.checkpoints.quantised import quantiser_of
from pulse_p2p.engines.llama.slots import F32, Q8_0, Slot, Target
from pulse_p2p.engines.llama.tensors import Plan
from pulse_p2p.engines.loadable import check_version
from pulse_p2p.engines.model_config import NO_CONFIG, ModelConfig
from pulse_p2p.errors import Unservable
from pulse_p2p.records.files import ADAPTER_CONFIG
from pulse_p2p.records.layout import SCALES, Block, Layout, TensorSpec
from pulse_p2p.records.run import family_of
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.text import plain

FAMILIES = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "qwen3_moe": "qwen3moe"}
OTHER_ENGINE = "Use --engine transformers."

_SLOT = 1 << 22  # elements, about; a card's tensors cross to the host a slot at a time
_NAME = re.compile(r"(?:model\.)?(?:layers\.(\d+)\.)?(?:mlp\.experts\.(\d+)\.)?(.+?)(\.weight|\.bias)?")
_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    "mlp.gate": "ffn_gate_inp",
    **{f"self_attn.{each}_proj": f"attn_{each}" for each in "qkv"},
    **{f"self_attn.{each}_norm": f"attn_{each}_norm" for each in "qk"},
    **{f"mlp.{each}_proj": f"ffn_{each}" for each in ("gate", "up", "down")},
    **{f"{each}_proj": f"ffn_{each}_exps" for each in ("gate", "up", "down")},
    "mlp.experts.down_proj": "ffn_down_exps",
}
_FUSED = "mlp.experts.gate_up_proj"
_YARN = {"beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow"}
_OTHER_YARN = ("attention_factor", "mscale", "mscale_all_dim")


def refusal(what: str) -> Unservable:
    return Unservable(f"llama.cpp cannot serve {what}. {OTHER_ENGINE}")


def check_family(name: str) -> None:
    if name not in FAMILIES:
        raise refusal(f"models of this family ({plain(name, 40)}), only {', '.join(FAMILIES)}")


def plan_for(info: VersionInfo) -> Plan:
    """Raises `Unservable`, or `Unloadable` if the config and the tensors do not agree."""
    if CONFIG not in (files := info.files()):
        raise Unservable(NO_CONFIG)
    check_family(family_of(files))
    if ADAPTER_CONFIG in files or quantiser_of(files):
        raise refusal(
            "a LoRA adapter" if ADAPTER_CONFIG in files else "a checkpoint that is quantised already"
        )
    check_version(info)  # which bounds every size below
    try:
        return _plan(info, ModelConfig.of(info))
    except (LookupError, TypeError, ValueError, ArithmeticError) as error:
        raise refusal(f"a model with this config ({plain(repr(error), 100)})") from None


def _plan(info: VersionInfo, config: ModelConfig) -> Plan:
    # A scale for each row does not fit Q8_0's, so such codes come as the weights that they stand for.
    text, layout = config.text, info.layout if info.layout.group else info.served
    arch = FAMILIES[text.model_type]
    head = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    if difference := _difference(text, head):
        raise refusal(f"a model with {difference}")
    settings = {
        "vocab_size": config.vocabulary,
        "context_length": config.context,
        "embedding_length": text.hidden_size,
        "block_count": text.num_hidden_layers,
        "feed_forward_length": text.intermediate_size,
        "attention.head_count": text.num_attention_heads,
        "attention.head_count_kv": text.num_key_value_heads,
        "attention.key_length": head,
        "attention.value_length": head,
        "attention.layer_norm_rms_epsilon": float(text.rms_norm_eps),
        "rope.dimension_count": head,
        **_rope(text),
    }
    if arch == "qwen3moe":
        settings["expert_count"], settings["expert_used_count"] = text.num_experts, text.num_experts_per_tok
        settings["expert_feed_forward_length"] = text.moe_intermediate_size
    return Plan(
        {f"{arch}.{key}": value for key, value in settings.items()}
        | {"general.architecture": arch, "tokenizer.ggml.model": "none"},
        _all_slots(layout, head if arch == "llama" else 0),
        _frequency_factors(text.rope_parameters, head),
        config.vocabulary,
        4 * text.num_hidden_layers * text.num_key_value_heads * head,
    )


def _difference(text: Any, head: int) -> str | None:
    rope, kind = text.rope_parameters, text.model_type
    scaling = rope.get("rope_type", "default")
    known = ("default", "dynamic", "linear", "yarn", *["llama3"] * (kind == "llama"))
    is_mixture = kind == "qwen3_moe"
    found = {
        "another activation than SiLU": text.hidden_act != "silu",
        "a sliding window": getattr(text, "sliding_window", None)
        and "sliding_attention" in getattr(text, "layer_types", ["sliding_attention"] * is_mixture),
        f"{plain(scaling, 20)} positions": scaling not in known,
        "its own settings for YaRN": any(map(rope.get, _OTHER_YARN)) or not rope.get("truncate", True),
        "partly rotated heads": rope.get("partial_rotary_factor", 1) != 1,
        "biases in its attention": kind.startswith("qwen3") and text.attention_bias,
        "heads of another width": kind == "qwen2" and head * text.num_attention_heads != text.hidden_size,
        "dense layers among its experts": is_mixture
        and (text.mlp_only_layers or text.decoder_sparse_step != 1),
        "experts whose weights are not normalised": is_mixture and not text.norm_topk_prob,
    }
    return next((words for words, holds in found.items() if holds), None)


def _rope(text: Any) -> dict[str, int | float | str]:
    rope = text.rope_parameters
    found: dict[str, int | float | str] = {"rope.freq_base": float(rope["rope_theta"])}
    if (scaling := rope.get("rope_type")) in ("linear", "yarn"):
        original = rope.get("original_max_position_embeddings") or text.max_position_embeddings
        factor = rope.get("factor") or text.max_position_embeddings / original
        found |= {"rope.scaling.type": scaling, "rope.scaling.factor": float(factor)}
        found |= {"rope.scaling.original_context_length": original}
        found |= {f"rope.scaling.{own}": float(rope[key]) for key, own in _YARN.items() if rope.get(key)}
    return found


def _frequency_factors(rope: dict[str, Any], head: int) -> np.ndarray:
    """That each rotary frequency is divided by. Llama 3 slows those that turn seldom in its first context."""
    if rope.get("rope_type") != "llama3":
        return np.ones(head // 2, np.float32)
    frequencies = float(rope["rope_theta"]) ** -(np.arange(0, head, 2) / head)
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return (1 / (kept + (1 - kept) / rope["factor"])).astype(np.float32)


def _all_slots(layout: Layout, head: int) -> list[Slot]:
    """`head` is that of a `Slot`, for queries and keys."""
    named = {name: spec for name, spec in layout.specs.items() if name != SCALES and "inv_freq" not in name}
    if embedding := next((named[name] for name in named if name.endswith("embed_tokens.weight")), None):
        named = {"lm_head.weight": embedding} | named
    slots = [slot for name, spec in named.items() for slot in _slots(layout, name, spec, head)]
    targets = {slot.target for slot in slots}
    if len({target.name for target in targets}) < len(targets):  # it holds a layer's experts as one tensor
        raise refusal("a model whose experts differ in precision")
    return slots


def _slots(layout: Layout, name: str, spec: TensorSpec, head: int) -> Iterator[Slot]:
    match = _NAME.fullmatch(name)
    if not match or match[3] not in (*_NAMES, _FUSED) or spec.served.dtype not in ("BF16", "F16", F32):
        raise refusal(f"a model with the tensor {plain(name, 80)}")
    layer, expert, part, ending = match.groups()
    is_matrix = len(spec.shape) > 1
    kind = Q8_0 if spec.is_codes else spec.dtype if is_matrix and part != "mlp.gate" else F32
    head = head if part in ("self_attn.q_proj", "self_attn.k_proj") else 0
    unit = (spec.shape[-1] if is_matrix else 1) * (head or 1)
    step = max(_SLOT // unit, 1) * unit
    if part == _FUSED:  # each expert has its gate, and then its up
        size = spec.count // (2 * spec.shape[0])
        ranges = [
            (("ffn_gate_exps", "ffn_up_exps")[n % 2], n * size, n // 2 * size)
            for n in range(2 * spec.shape[0])
        ]
    else:
        size, ranges = spec.count, [(_NAMES[part], 0, int(expert or 0) * spec.count)]
    for own, first, place in ranges:
        target = Target(f"{f'blk.{layer}.' if layer else ''}{own}{ending or '.weight'}", kind)
        for start in range(0, size, step):
            source = Block(spec, first + start, first + min(start + step, size))
            first_scale = layout.scales_of(source).start if spec.is_codes else 0
            yield Slot(source, first_scale, target, target.nbytes(place + start), head)
