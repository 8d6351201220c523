"""The model that a config calls for, built on the meta device, and whether given weights fit it.

A model on the meta device has every name and shape, and no memory, so even a very large one is built in
moments. Laying a checkpoint's names over it by transformers' rules (`conversion.py`) shows what a volunteer's
load would: tensors that are missing, that have another shape, or that would be dropped without a word.
"""

import copy
import math
import re
from collections.abc import Collection, Mapping
from typing import Any

import torch

from pulse_p2p.checkpoints import conversion, lora, quantised
from pulse_p2p.checkpoints.cast import FLOATS
from pulse_p2p.checkpoints.config import CONFIG, IMPORTING, read_config, settings_of
from pulse_p2p.checkpoints.names import adapted_module, has_peft_name
from pulse_p2p.errors import BadCheckpoint, IncompleteCheckpoint, Unservable
from pulse_p2p.records.files import ADAPTER_CONFIG
from pulse_p2p.records.layout import Layout, TensorSpec
from pulse_p2p.text import counted, plain

_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn)
_MULTIMODAL_LAYER = re.compile(rb"\b(language_model|visual|vision_\w+)\.")


def family(files: Mapping[str, bytes]) -> str:
    return plain(settings_of(files).get("model_type", "of no stated type"), 60)


def model_class(files: Mapping[str, bytes]) -> tuple[Any, Any]:
    """The class that generates text from this model, and a config of its own for it, as one of floats."""
    try:
        config = copy.deepcopy(read_config(files[CONFIG]))
    except Exception as error:  # noqa: BLE001 - transformers has no error class of its own
        reason = plain(" ".join(str(error).partition("\n\n")[0].split()), 300)  # its first paragraph
        raise Unservable(
            f"transformers cannot read the config of this model ({family(files)}): {reason.rstrip('.')}."
        ) from None
    with IMPORTING:
        import transformers

        tables = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING]
        if _MULTIMODAL_LAYER.search(files.get(ADAPTER_CONFIG, b"")):
            tables.reverse()  # an adapter fits only the class that it was trained on
        kind = next((table[type(config)] for table in tables if type(config) in table), None)
    if kind is None or getattr(config, "is_encoder_decoder", False) or _looks_ahead(config):
        raise Unservable(f"This model ({family(files)}) is not a decoder that generates text.")
    if own := _own_code(settings_of(files), kind):
        raise Unservable(
            f"This model ({family(files)}) has code of its own, {plain(own, 80)}, and volunteers run none."
            f" If transformers' {kind.__name__} computes the same, remove auto_map from its config."
        )
    for level in (config, config.get_text_config()):
        vars(level).pop(quantised.KEY, None)
    runs_by_itself = kind.config_class is config.sub_configs.get("text_config")  # the language model does
    return kind, config.get_text_config() if runs_by_itself else config


def _own_code(settings: dict[str, Any], kind: Any) -> str | None:
    """Many configs still name the code that transformers has since taken in, which is no other model."""
    table = settings.get("auto_map")
    for auto in ("AutoModelForCausalLM", "AutoModelForImageTextToText") if isinstance(table, dict) else ():
        if own := settings["auto_map"].get(auto):
            module, _, name = str(own).rpartition("--")[2].rpartition(".")
            is_built_in = kind.__module__.rpartition(".")[2].startswith(module)
            if not (is_built_in and name.lower() == kind.__name__.lower()):
                return str(own)
    return None


def _looks_ahead(config: Any) -> bool:
    """As BERT and its kin do, unless they are told that they are decoders."""
    import transformers

    return type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
        config, "is_decoder", False
    )


class _InBf16(torch.overrides.TorchFunctionMode):
    """As changing torch's default dtype would, but on this thread alone."""

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if function in _FACTORIES and kwargs.get("dtype") is None:
            kwargs["dtype"] = torch.bfloat16
        return function(*args, **kwargs)


def build(files: Mapping[str, bytes]) -> Any:
    """Its floats are bf16, but for those that the model insists on having in fp32."""
    kind, config = model_class(files)
    try:
        with torch.device("meta"), _InBf16():
            return kind(config)
    except Exception as error:  # noqa: BLE001 - transformers has no error class of its own
        raise Unservable(
            f"transformers cannot build this model ({family(files)}): {plain(repr(error), 200)}."
        ) from None


def for_names(own: Collection[str], layout: Layout | None, files: Mapping[str, bytes]) -> Any | None:
    """The model whose state dict has these names, unless they are just the layout's or there is none."""
    if CONFIG not in files or (layout and all(name in layout.specs for name in own)):
        return None
    try:
        model = build(files)
    except Unservable:
        return None
    return model if model.state_dict().keys() >= {name for name in own if not adapted_module(name)} else None


class Fit:
    """How a set of tensors meets the model that their config calls for. Raises `Unservable`."""

    def __init__(self, shapes: conversion.Shapes, files: Mapping[str, bytes]) -> None:
        self.model, self._adapter = build(files), files.get(ADAPTER_CONFIG)
        self._own = self.model.state_dict(keep_vars=True)
        self.quantiser = quantised.quantiser_of(files)
        self._packed = self.quantiser.find(shapes) if self.quantiser else {}
        shapes = quantised.not_packed(shapes, self._packed) | {
            name: each.shape for name, each in self._packed.items()
        }
        base = {name: shape for name, shape in shapes.items() if not (self._adapter and adapted_module(name))}
        self.conversion = conversion.for_loading(self.model, conversion.shapes_of(self._own), base)

    def embedding_and_head(self) -> tuple[str, str]:
        """The module's names for their weights."""
        names = {module: f"{name}.weight" for name, module in self.model.named_modules()}
        return names.get(self.model.get_input_embeddings(), ""), names.get(
            self.model.get_output_embeddings(), ""
        )

    @property
    def is_tied(self) -> bool:
        embedding, head = map(self._own.get, self.embedding_and_head())
        return embedding is not None and embedding is head

    def kept_in_fp32(self, dtype: str) -> frozenset[str]:
        """The tensors that transformers does not round when it loads the model in this dtype."""
        named = [*(self.model._keep_in_fp32_modules_strict or ())]
        named += (self.model._keep_in_fp32_modules or ()) if dtype == "F16" else ()
        kept = {
            name
            for name, tensor in self._own.items()
            if tensor.dtype == torch.float32
            or any(re.search(word.replace("*", ".*"), name) for word in named)
        }
        return frozenset(name for name, piece in self.conversion.pieces.items() if piece.whole in kept)

    def unties(self, layout: Layout) -> bool:
        """Whether the weights have a head of their own, although the config ties it to the embedding."""
        both = self.embedding_and_head()
        stored = {
            layout.specs[name].name
            for name, piece in self.conversion.pieces.items()
            if piece.whole in both and name in layout.specs
        }
        return self.is_tied and len(stored) > 1

    def check(self, specs: Mapping[str, TensorSpec]) -> None:
        """Raises `BadCheckpoint` unless loading them gives the whole model, and leaves nothing out."""
        if not self._adapter and (name := next(filter(has_peft_name, specs), None)):
            raise BadCheckpoint(
                f"{plain(name)} has the name that peft gives it in a LoRA model, and no adapter config"
                " says how to apply the adapter. Save the adapter with save_pretrained, or merge it first."
            )
        specs = self._as_floats(specs)
        found = self.conversion
        wanted = {name: piece.shape for name, piece in found.pieces.items()} | found.computed
        for name, shape in wanted.items():
            is_flat = name in self._packed and specs[name].shape == (math.prod(shape),)
            if specs[name].shape != shape and not is_flat:
                raise BadCheckpoint(
                    f"{plain(name)} has the shape {specs[name].shape}, and the config calls for {shape}."
                    " Publish whole tensors, not one rank's shards, with the config of the trained model."
                )
        unused = [name for name in found.unused if not conversion.is_spare(self.model, specs[name], name)]
        missing = self._missing()
        if unused:
            instead = f", and lack {plain(missing[0])}" if missing else ""
            raise BadCheckpoint(
                f"The weights have {plain(unused[0])}, which their config has no place for{instead}."
                " Publish them under their checkpoint names, with the config of the trained model."
            )
        if missing:
            more = f" and {counted(len(missing) - 1, 'more tensor')}" if missing[1:] else ""
            raise IncompleteCheckpoint(
                f"The weights lack {plain(missing[0])}{more}, which their config calls for."
                " Volunteers need the whole model."
            )
        if self._adapter:
            self._check_adapter(specs, self._adapter)

    def _as_floats(self, specs: Mapping[str, TensorSpec]) -> Mapping[str, TensorSpec]:
        """Raises unless the config and the weights agree on how they are quantised."""
        quantiser, remedy = self.quantiser, "Publish the dequantised weights, or FP8, MXFP4 or NF4."
        if quantiser and not quantiser.is_known:
            raise BadCheckpoint(f"Weights that are quantised with {quantiser.name} are not served. {remedy}")
        floats = quantised.not_packed(specs, self._packed)
        for name, piece in self.conversion.pieces.items():
            if (
                name in floats
                and floats[name].dtype not in FLOATS
                and self._own[piece.whole].is_floating_point()
            ):
                raise BadCheckpoint(
                    f"{plain(name)} is quantised, and lacks the scales or the {quantised.KEY} to read it by."
                    f" {remedy}"
                )
        if quantiser and not self._packed:
            raise BadCheckpoint(
                f"The config says that the weights are quantised as {quantiser.name}, and they are not."
                f" Remove its {quantised.KEY}, or publish the quantised weights."
            )
        for name, packed in self._packed.items():
            assert quantiser
            quantiser.check(packed, specs)
            floats[name] = TensorSpec(name, "F32", packed.shape)
        return floats

    def _missing(self) -> list[str]:
        filled = {
            id(self._own[piece.whole]) for piece in self.conversion.pieces.values() if piece.stride is None
        }
        optional = self.model._keys_to_ignore_on_load_missing or ()
        return sorted(
            name
            for name, piece in self.conversion.missing.items()
            if id(self._own.get(piece.whole)) not in filled
            and not any(re.search(each, name) for each in optional)
        )

    def _check_adapter(self, specs: Mapping[str, TensorSpec], config: bytes) -> None:
        specs = {name: spec for name, spec in specs.items() if adapted_module(name)}
        try:
            with torch.device("meta"):
                lora.attach(
                    copy.deepcopy(self.model), {n: torch.empty(s.shape) for n, s in specs.items()}, config
                )
        except Exception as error:  # noqa: BLE001 - nor has peft
            raise BadCheckpoint(
                f"The LoRA adapter does not fit its base model: {plain(str(error).rstrip('.'), 300)}."
                " Name the model that it was trained on with --base, or merge it first."
            ) from None
