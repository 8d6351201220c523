"""The ranks within one call of `publish`. The sender calls each one's `Holder`, until it lets them go.

Every call gets one answer, and only the sender waits for several ranks. So it can always tell the others how
the step has ended, also when one of them has died.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any

from pulse_p2p.checkpoints.sharded import Shard, own_rank
from pulse_p2p.errors import PulseError
from pulse_p2p.text import plain
from pulse_p2p.weights.ranks.holder import Holder
from pulse_p2p.weights.ranks.link import Link, RankLost


class Team:
    def __init__(self, sender: int, gpu_copy: bool | None) -> None:
        self.sender, self._holder = sender, Holder(gpu_copy)
        self._owed: dict[int, Callable[[], Any]] = {}  # what gets each rank's next answer

    @cached_property
    def _link(self) -> Link:
        return Link()

    @property
    def ranks(self) -> list[int]:
        """The sender first, so that it works while the others do."""
        return [self.sender, *(rank for rank in range(self._link.size) if rank != self.sender)]

    def assist(self, tensors: Mapping[str, Any]) -> None:
        """On any rank but the sender. It raises if a rank is lost, but not for the sender's own errors."""
        call: Callable[[], Any] = lambda: self._holder.enter(Shard(tensors))  # noqa: E731
        link = self._link  # if that fails, leaving must not try to make it again
        try:
            while True:
                link.send(self.sender, _outcome(call))
                if not isinstance(order := link.receive(self.sender), tuple):
                    break
                call = partial(getattr(self._holder, order[0]), *order[1:])
        finally:
            self._leave()
        if order:
            raise order

    @contextmanager
    def leading(self, tensors: Mapping[str, Any]) -> Iterator[tuple[Shard, list[int]]]:
        """On the sender. Gives its shard, and the plan that each rank follows."""
        self._expect_all()
        try:
            plan = self._holder.enter(shard := Shard(tensors))
            yield shard, [plan, *map(self.answer, self.ranks[1:])]
        except Exception as error:
            self._release(error if isinstance(error, RankLost) else None)
            raise
        self._release(None)

    def withdraw(self, error: Exception) -> None:
        """In place of `assist` or `leading`, on a rank that has no tensors to give them."""
        if own_rank() == self.sender:
            self._expect_all()
            self._release(None)
        else:
            with suppress(RankLost):
                self._link.send(self.sender, _failure(error))
                self._link.receive(self.sender)

    def ask(self, rank: int, method: Callable[..., Any], *arguments: object) -> None:
        """Of `Holder`. Another rank begins at once, and the sender when its answer is wanted."""
        if rank in self._owed:
            self.answer(rank)
        if rank == self.sender:
            self._owed[rank] = partial(method, self._holder, *arguments)
        else:
            self._link.send(rank, (method.__name__, *arguments))
            self._owed[rank] = partial(self._link.receive, rank)

    def answer(self, rank: int) -> Any:
        if isinstance(found := self._owed.pop(rank)(), PulseError):
            raise found
        return found

    def call(self, method: Callable[..., Any], arguments: Mapping[int, tuple[object, ...]]) -> dict[int, Any]:
        for rank, own in arguments.items():
            self.ask(rank, method, *own)
        return {rank: self.answer(rank) for rank in self.ranks if rank in arguments}

    def call_all(self, method: Callable[..., Any], *arguments: object) -> dict[int, Any]:
        return self.call(method, dict.fromkeys(self.ranks, arguments))

    def _leave(self) -> None:
        self._holder.leave()
        self._link.release()

    def _expect_all(self) -> None:
        self._owed = {rank: partial(self._link.receive, rank) for rank in self.ranks[1:]}

    def _release(self, failure: PulseError | None) -> None:
        self._owed.pop(self.sender, None)
        self._leave()
        for rank in list(self._owed):
            try:
                self.answer(rank)
            except PulseError as error:
                failure = failure or error
        for rank in self.ranks[1:]:
            with suppress(RankLost):
                self._link.send(rank, failure)


def _outcome(call: Callable[[], Any]) -> Any:
    try:
        return call()
    except Exception as error:  # noqa: BLE001 - every rank raises it
        return _failure(error)


def _failure(error: Exception) -> RankLost:
    reason = str(error) if isinstance(error, PulseError) else repr(error)
    return RankLost(f"Rank {own_rank()} failed: {plain(reason, 400)}")
