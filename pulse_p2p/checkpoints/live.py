"""A trainer's model in memory, as the checkpoint that saving it would give."""

from collections.abc import Mapping
from typing import Any

import torch

from pulse_p2p.checkpoints import conversion
from pulse_p2p.checkpoints.conversion import Conversion, Piece, Shapes
from pulse_p2p.checkpoints.sharded import is_spread
from pulse_p2p.checkpoints.tensors import dtype_code
from pulse_p2p.errors import InputError
from pulse_p2p.records.layout import TensorSpec
from pulse_p2p.text import plain


class Saver:
    """Works the conversion out once, for as long as the module's names and shapes stay the same."""

    def __init__(self, model: Any | None, own: Shapes) -> None:
        """Without a `model` to take the rules from, the tensors keep their names."""
        self.own, self._skeleton = own, model if model is not None and model.device.type == "meta" else None
        same = Conversion({name: Piece(name, shape) for name, shape in own.items()})
        self._conversion = same if model is None else conversion.for_saving(model, own)

    def pieces(
        self, tensors: dict[str, torch.Tensor], model: Any | None
    ) -> tuple[dict[str, torch.Tensor], dict[str, Piece]]:
        """Tensors, and the piece of one that each of the checkpoint's names stands for."""
        pieces = self._conversion.pieces
        if not self._conversion.computed:
            return tensors, pieces
        if any(map(is_spread, tensors.values())):
            raise InputError(
                f"{plain(min(self._conversion.computed))} is made of several of this model's tensors, which"
                " cannot be done while they are sharded. Save checkpoints, and use `pulse publish`."
            )
        made = conversion.computed(model or self._skeleton, self._conversion, tensors)
        wholes = {f"computed:{name}": tensor for name, tensor in made.items()}
        return tensors | wholes, pieces | {n: Piece(f"computed:{n}", tuple(t.shape)) for n, t in made.items()}


def piece_specs(tensors: Mapping[str, torch.Tensor], pieces: Mapping[str, Piece]) -> dict[str, TensorSpec]:
    return {name: TensorSpec(name, dtype_code(tensors[p.whole]), p.shape) for name, p in pieces.items()}
