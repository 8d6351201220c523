"""Lets every rank of a torch.distributed run ask for rollouts, although only one is in the swarm."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import torch.distributed as dist

from pulse_p2p.errors import PulseError
from pulse_p2p.text import plain

# A rank that hears nothing dies at its process group's time-out, and a first download can take longer.
_HEARTBEAT_SECONDS = 1.0


def gather(own: list[Any]) -> tuple[list[Any], slice]:
    """The items of all ranks, and where this rank's are among them."""
    if not _is_distributed():
        return own, slice(None)
    asked: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(asked, own)
    first = sum(map(len, asked[: dist.get_rank()]))
    return [item for items in asked for item in items], slice(first, first + len(own))


def broadcast(value: Any, sender: int) -> Any:
    """The sender's value, on every rank."""
    box = [value]
    if _is_distributed():
        dist.broadcast_object_list(box, sender)
    return box[0]


def broadcast_outcome(start: Callable[[], Future[Any]], sender: int) -> Any:
    """Calls `start` on the sender. Every rank gets the future's result or error, however late."""
    if _is_distributed() and dist.get_rank() != sender:
        while (outcome := broadcast(None, sender)) is None:
            pass
        if isinstance(outcome, PulseError):
            raise outcome
        return outcome
    future = None
    try:
        future = start()
        while not wait([future], _HEARTBEAT_SECONDS).done:
            broadcast(None, sender)
        result = future.result()
    except Exception as error:
        is_known = isinstance(error, PulseError)
        broadcast(
            error if is_known else PulseError(f"Rank {sender} failed: {plain(repr(error), 300)}"), sender
        )
        raise
    finally:
        if future:
            future.cancel()  # after Ctrl-C
    return broadcast(result, sender)


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()
