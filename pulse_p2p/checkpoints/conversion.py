"""Where each tensor of a checkpoint lies in a transformers module.

transformers renames tensors as it loads them, and fuses some: a checkpoint has a matrix for each expert, and
the module one tensor for all. Its rules can be run backwards, which is how it saves a model. Here they are
run backwards on meta tensors, with copying switched off, so that each of the checkpoint's tensors comes out
as a view of one of the module's. Reading through that view gives the checkpoint, and a sparse write through
it updates the module. The few rules that interleave or join tensors give no view, and must be computed.
"""

import copy
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from pulse_p2p.checkpoints.cast import FLOATS
from pulse_p2p.checkpoints.names import adapted_module
from pulse_p2p.records.layout import TensorSpec

Shapes = Mapping[str, tuple[int, ...]]

# Tables that older releases saved, and heads that only training uses.
_NOT_FOR_GENERATING = r"inv_freq$|(^|\.)(v_head|value_head|score|mtp)\."
_MISNAMED = "model.language_model.visual.", "model.visual."  # as transformers 5.5 would save Qwen3.5
_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")


@dataclass(frozen=True)
class Piece:
    """Part or all of the module's tensor `whole`."""

    whole: str
    shape: tuple[int, ...]
    stride: tuple[int, ...] | None = None  # None for all of it, as it is
    offset: int = 0

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        """A view, if `whole` is contiguous."""
        if self.stride is None:
            return whole
        whole = whole.contiguous()
        return whole.as_strided(self.shape, self.stride, whole.storage_offset() + self.offset)


@dataclass
class Conversion:
    pieces: dict[str, Piece] = field(default_factory=dict)  # by the checkpoint's names
    computed: dict[str, tuple[int, ...]] = field(default_factory=dict)  # the shapes of those that are no view
    unused: list[str] = field(default_factory=list)  # the checkpoint's, that the module has no place for
    missing: dict[str, Piece] = field(default_factory=dict)  # what the checkpoint lacks


def shapes_of(tensors: Mapping[str, torch.Tensor | TensorSpec]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def for_saving(model: Any, own: Shapes) -> Conversion:
    """To the names that `save_pretrained` would give the module's tensors. An adapter's stay as they are."""
    conversion = _backwards(model, {name: shape for name, shape in own.items() if not adapted_module(name)})
    conversion.pieces = {name.replace(*_MISNAMED): piece for name, piece in conversion.pieces.items()}
    conversion.pieces |= {name: Piece(name, shape) for name, shape in own.items() if adapted_module(name)}
    return conversion


def computed(
    model: Any, conversion: Conversion, tensors: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """The tensors of `for_saving` that are no view."""
    from transformers.core_model_loading import revert_weight_conversion

    viewed = {piece.whole for piece in conversion.pieces.values()}
    return revert_weight_conversion(model, {name: t for name, t in tensors.items() if name not in viewed})


def for_loading(model: Any, own: Shapes, stored: Shapes) -> Conversion:
    """From the names in `stored`, as `from_pretrained` would take them. A module's own names work too."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

    rules, prefix = get_model_conversion_mapping(model), model.base_model_prefix
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
    conversion, fused, used = Conversion(), {}, set()
    for name in sorted(stored, key=dot_natural_key):
        target, pattern = rename_source_key(name, renamings, converters, prefix, own)
        if name in own and (target not in own or adapted_module(name)):
            target, pattern = name, None
        if target not in own:
            conversion.unused.append(name)
        elif pattern is None:
            conversion.pieces[name] = Piece(target, own[target])
        else:
            fused[name] = rename_source_key(name, renamings, [], None, None)[0]
            used.add(pattern)

    filled = {piece.whole for piece in conversion.pieces.values()}
    model = copy.copy(model)
    model._weight_conversions = [rule for rule in converters if used.intersection(rule.source_patterns)]
    rest = _backwards(model, {name: shape for name, shape in own.items() if name not in filled})
    for name, renamed in fused.items():
        spellings = (renamed, f"{prefix}.{renamed}", renamed.removeprefix(f"{prefix}."))
        found = next((each for each in spellings if each in rest.pieces or each in rest.computed), None)
        if found is None:
            conversion.unused.append(name)
        elif found in rest.computed:
            conversion.computed[name] = rest.computed.pop(found)
        else:
            conversion.pieces[name] = _turned(rest.pieces.pop(found), stored[name], model._weight_conversions)
    conversion.missing = rest.pieces | {name: Piece(name, shape) for name, shape in rest.computed.items()}
    return conversion


def is_spare(model: Any, spec: TensorSpec, name: str) -> bool:
    """Whether the model is still the one that was trained without this tensor, which it has no place for."""
    config, layer = model.config.get_text_config(), _LAYER.search(name)
    predicts_further = getattr(config, "num_nextn_predict_layers", 0) or getattr(config, "num_mtp_layers", 0)
    ignored = [_NOT_FOR_GENERATING, *(model._keys_to_ignore_on_load_unexpected or ())]
    return bool(
        not (spec.dtype in FLOATS and 1 <= len(spec.shape) <= 3)  # masks and counters
        or any(re.search(pattern, name) for pattern in ignored)
        or (predicts_further and layer and int(layer[1]) >= config.num_hidden_layers)
    )


class _WithoutCopies(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if function is torch.Tensor.contiguous else function(*args, **kwargs or {})


def _backwards(model: Any, own: Shapes) -> Conversion:
    from transformers.core_model_loading import revert_weight_conversion

    wholes = {name: torch.empty(shape, device="meta") for name, shape in own.items()}
    owners = {whole.untyped_storage(): name for name, whole in wholes.items()}
    # Some rules ask for a parameter's shape, and ZeRO-3 has emptied the module's own.
    twin = object.__new__(type(model))  # FSDP2's classes cannot be copied
    vars(twin).update(
        vars(model), get_parameter=lambda n: wholes[n] if n in wholes else model.get_parameter(n)
    )
    with _WithoutCopies():
        stored = revert_weight_conversion(twin, dict(wholes))
    conversion = Conversion()
    for name, view in stored.items():
        if (whole := owners.get(view.untyped_storage())) is None:
            conversion.computed[name] = tuple(view.shape)
        elif (view.shape, view.stride()) == (wholes[whole].shape, wholes[whole].stride()):
            conversion.pieces[name] = Piece(whole, own[whole])
        else:
            conversion.pieces[name] = Piece(whole, tuple(view.shape), view.stride(), view.storage_offset())
    return conversion


def _turned(piece: Piece, stored: tuple[int, ...], rules: list[Any]) -> Piece:
    """One rule transposes a tensor only if it does not fit, which cannot be told when it is run backwards."""
    turn = next(
        (step for rule in rules for step in rule.operations if getattr(step, "check_dims", False)), None
    )
    if turn is None or piece.shape == stored or piece.stride is not None:
        return piece
    view = torch.empty(piece.shape, device="meta").transpose(turn.dim0, turn.dim1)
    return Piece(piece.whole, tuple(view.shape), view.stride())
