"""A trainer's model in memory, on its way to a version: read, named as its checkpoint would be, and cast.

The result is a `Source`, which `weights/capture.py` compares and `versions/author.py` encodes.
"""

import math

import torch

from pulse_p2p.checkpoints import conversion, rotary, sharded, skeleton
from pulse_p2p.checkpoints.cast import Cast
from pulse_p2p.checkpoints.conversion import Conversion, Piece
from pulse_p2p.checkpoints.model_files import Description, describe
from pulse_p2p.checkpoints.source import Source
from pulse_p2p.checkpoints.tensors import (
    TensorSource,
    Weights,
    dtype_code,
    is_spread,
    published_tensors,
    rules_of,
)
from pulse_p2p.checkpoints.vetting import Vetter
from pulse_p2p.errors import InputError
from pulse_p2p.records.layout import TensorSpec
from pulse_p2p.text import plain


class LiveModel:
    """The weights of one step. If it `is_spread`, `weights/ranks/` makes the source in place of `cast`."""

    def __init__(self, weights: Weights) -> None:
        self.weights, self.tensors = weights, published_tensors(weights)
        self.shapes, self.is_spread = sharded.whole_shapes(self.tensors), is_spread(self.tensors)
        # Unless every rank is sure to be here, their buffers would come to differ, which breaks DDP.
        self.flaw = rotary.mend(weights, may_change=self.is_spread or sharded.is_only_rank())

    @property
    def count(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def name(self, vetter: Vetter, last: "Naming | None") -> "Naming":
        """`last`, for as long as the model keeps its names, shapes, dtypes and config."""
        vetter.flaw, described = self.flaw, describe(self.weights, self.tensors)
        key = described, self.shapes, [tensor.dtype for tensor in self.tensors.values()]
        return last if last and last.key == key else Naming(self, described, vetter, key)

    def cast(self, naming: "Naming", cast: Cast) -> Source:
        return TensorSource(naming.tensors(self), cast)


class Naming:
    """The tensors and files of the checkpoint that saving the model would give. It holds no weights."""

    def __init__(self, model: LiveModel, described: Description, vetter: Vetter, key: object) -> None:
        self.key, self.files, self._skeleton = key, vetter.own_files(described), None
        self.conversion = Conversion({name: Piece(name, shape) for name, shape in model.shapes.items()})
        # A swarm that began under the module's own names keeps them, or all would be fetched again.
        if vetter.last_names != model.shapes.keys():
            if not (rules := rules_of(model.weights)):
                files = vetter.last_files | self.files | vetter.given
                rules = self._skeleton = skeleton.for_names(model.shapes, None, files)
            if rules:
                self.conversion = conversion.for_saving(rules, model.shapes)
        if model.is_spread and self.conversion.computed:
            raise InputError(
                f"{plain(min(self.conversion.computed))} is made of several of this model's tensors, which"
                " cannot be done while they are sharded. Save checkpoints, and use `pulse publish`."
            )
        self.specs = {
            name: TensorSpec(name, dtype_code(model.tensors[piece.whole]), piece.shape)
            for name, piece in self.conversion.pieces.items()
        } | {name: TensorSpec(name, dtype_code(t), tuple(t.shape)) for name, t in self._made(model).items()}

    def tensors(self, model: LiveModel) -> dict[str, torch.Tensor]:
        pieces = self.conversion.pieces.items()
        return {name: piece.of(model.tensors[piece.whole]) for name, piece in pieces} | self._made(model)

    def _made(self, model: LiveModel) -> dict[str, torch.Tensor]:
        """The few that are no view of one of the module's."""
        if not self.conversion.computed:
            return {}
        return conversion.computed(self._skeleton or rules_of(model.weights), self.conversion, model.tensors)
