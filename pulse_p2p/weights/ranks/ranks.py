"""A publisher's way to a live model's weights, whether they are in this process or spread over the ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from pulse_p2p.checkpoints.cast import Cast
from pulse_p2p.checkpoints.live import LiveModel, Naming
from pulse_p2p.checkpoints.sharded import Shard
from pulse_p2p.checkpoints.source import Source
from pulse_p2p.checkpoints.tensors import Weights, find_ties
from pulse_p2p.records.layout import TensorSpec
from pulse_p2p.weights.ranks.source import Plan, ShardedSource
from pulse_p2p.weights.ranks.team import Team


class Ranks:
    def __init__(self, sender: int, gpu_copy: bool | None) -> None:
        self._team = Team(sender, gpu_copy)
        self._plan: Plan | None = None
        self._is_spread = False  # at the last step
        self._cast: tuple[Naming, Cast, list[TensorSpec]] | None = None

    def read(self, weights: Weights) -> LiveModel:
        """If that fails in a run that has been sharded so far, the other ranks are not left waiting."""
        try:
            model = LiveModel(weights)
        except Exception as error:
            if self._is_spread:
                self._team.withdraw(error)
            raise
        self._is_spread = model.is_spread
        return model

    def assist(self, model: LiveModel) -> None:
        """On any rank but the sender, for as long as that needs it."""
        if model.is_spread:
            self._team.assist(model.tensors)

    @contextmanager
    def leading(self, model: LiveModel) -> Iterator[Callable[[Naming, Cast], Source]]:
        """On the sender. It gives what makes a source of the model, which can be read until this ends."""
        if not model.is_spread:
            yield model.cast
            return
        with self._team.leading(model.tensors) as (shard, plans):
            yield partial(self._source, model, shard, plans)

    def _source(self, model: LiveModel, shard: Shard, plans: list[int], naming: Naming, cast: Cast) -> Source:
        pieces, plan = naming.conversion.pieces, self._plan
        if not (
            plan and set(plans) == {plan.number} and (plan.pieces, plan.shapes) == (pieces, model.shapes)
        ):
            plan = self._plan = Plan(self._team, pieces, model.shapes)
        if not self._cast or self._cast[:2] != (naming, cast):
            self._cast = naming, cast, [cast.of(spec) for spec in naming.specs.values()]
        entire = {name: shard.local[piece.whole] for name, piece in pieces.items() if piece.stride is None}
        return ShardedSource(self._team, plan, self._cast[2], find_ties(entire))
