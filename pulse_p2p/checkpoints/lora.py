"""LoRA adapters, which travel as tensors of their own beside the base model's.

Nothing is ever merged. In bf16 that would round small updates away, alter the trainer's base weights, and
make each version a patch of the whole model.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from pulse_p2p.checkpoints.names import adapted_module, from_peft_module
from pulse_p2p.errors import InputError
from pulse_p2p.records.files import ADAPTER_CONFIG
from pulse_p2p.text import plain

# All that a volunteer hands to peft. Other settings can make it import modules, or rewrite the base weights.
_SETTINGS = (
    "r",
    "lora_alpha",
    "rank_pattern",
    "alpha_pattern",
    "use_rslora",
    "use_dora",
    "lora_bias",
    "fan_in_fan_out",
)
_UNSUPPORTED = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "megatron_config",
    "monteclora_config",
    "trainable_token_indices",
    "use_bdlora",
    "use_qalora",
)


def active_adapter(model: Any) -> str | None:
    """The name of a peft model's adapter; None for any other module."""
    if not (configs := getattr(model, "peft_config", None)):
        return None
    for config in configs.values():
        _check(config.to_dict())
    layers = [each for each in model.modules() if "lora_A" in each._modules]
    if not layers:  # it has been merged and unloaded
        return None
    if any(layer.merged or layer.disable_adapters or len(layer.active_adapters) != 1 for layer in layers):
        raise InputError("A LoRA model must have exactly one active adapter, which is not merged.")
    return layers[0].active_adapters[0]


def config_file(settings: Mapping[str, Any], names: Iterable[str]) -> dict[str, bytes]:
    """What is published of an adapter's config, given the published names of the tensors."""
    _check(settings)
    kept = _kept(settings, names) | {"peft_type": "LORA", "task_type": "CAUSAL_LM"}
    return {ADAPTER_CONFIG: json.dumps(kept, indent=2, sort_keys=True).encode()}


def attach(model: torch.nn.Module, tensors: dict[str, torch.Tensor], config: bytes) -> None:
    """Adds an adapter to a model, which keeps these tensors."""
    import peft

    settings = _kept(json.loads(config), tensors)
    ranks = [settings.get("r", 0), *settings.get("rank_pattern", {}).values()]
    if max(ranks) > max(size for tensor in tensors.values() for size in tensor.shape):
        raise ValueError("the adapter's config names a rank that its tensors do not have")
    endings = tuple(f".{name}" for name in settings.get("target_parameters", ()))
    holders = {
        name.rpartition(".")[0] for name, _ in model.named_parameters() if f".{name}".endswith(endings)
    }
    # The published list has these too, as it names whatever has an adapter's tensors.
    settings["target_modules"] = [
        name for name in settings["target_modules"] if name.partition(".base_layer")[0] not in holders
    ]
    with torch.device("meta"):  # or its first values would be drawn from a trainer's random numbers
        peft.inject_adapter_in_model(peft.LoraConfig(**settings), model)
    parameters = dict(model.named_parameters())
    own = {
        name: found for name, found in from_peft_module(parameters, "default").items() if adapted_module(name)
    }
    for name in sorted(own.keys() | tensors.keys()):
        given, wanted = tensors.get(name), parameters.get(own.get(name, ""))
        if given is None or wanted is None or given.shape != wanted.shape:
            shapes = ("absent" if each is None else tuple(each.shape) for each in (given, wanted))
            raise ValueError("{} is {}, where the adapter's config makes it {}".format(plain(name), *shapes))
    for name, found in own.items():
        module, _, leaf = found.rpartition(".")
        setattr(model.get_submodule(module), leaf, torch.nn.Parameter(tensors[name], requires_grad=False))


def _check(settings: Mapping[str, Any]) -> None:
    kind = getattr(settings.get("peft_type"), "value", settings.get("peft_type"))
    if kind != "LORA":
        raise InputError(
            f"Of peft's methods only LoRA can be published, not {plain(kind, 40)}. Merge it first."
        )
    if key := next((key for key in _UNSUPPORTED if settings.get(key)), None):
        raise InputError(f"A LoRA adapter with {key} cannot be published. Merge it first.")


def _kept(settings: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    kept = {key: settings[key] for key in _SETTINGS if key in settings}
    modules = {module for name in names if (module := adapted_module(name))}
    if parameters := sorted(map(str, settings.get("target_parameters") or ())):  # such as fused experts
        kept["target_parameters"] = parameters
    return kept | {"target_modules": sorted(modules)}
