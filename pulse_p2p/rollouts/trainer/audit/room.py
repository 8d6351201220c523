"""Where the audit may compute, and with how much memory, so that training never runs short."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch

from pulse_p2p.limits import GIB, MIB
from pulse_p2p.machine import free_memory

CPU = torch.device("cpu")
_LEAST_ON_HOST, _MOST_ON_GPU = 128 * MIB, 8 * GIB  # beside one layer's weights


class Room(NamedTuple):
    device: torch.device
    bytes: int  # for activations, caches and logits
    is_borrowed: bool = False  # training will want it back
    is_stopgap: bool = False  # until training lends its GPU


class Evicted(Exception):
    """The room has to be given up, or a better one has come free."""


class Rooms:
    """On a GPU it takes half of what training has never needed, or of what is free while training waits.

    `chosen` is the user's device. Without one, it is the GPU that this process trains on, or else the CPU.
    """

    def __init__(self, chosen: torch.device | None) -> None:
        self._chosen, self._steps, self._trainer = chosen, 0, 0
        self._is_lent, self._borrowing, self._scale = False, threading.Lock(), 1.0

    def published(self) -> None:
        """On the thread that publishes."""
        self._steps, self._trainer = self._steps + 1, threading.get_ident()

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Around a wait for rollouts. Only the thread that publishes can say that training waits too."""
        if self._is_lent or threading.get_ident() != self._trainer:
            yield
            return
        self._is_lent = True
        try:
            yield
        finally:
            self._is_lent = False
            with self._borrowing:  # until it is given back, which takes one rollout's turn at one layer
                pass

    def offers(self, model_bytes: int, weights: int) -> Iterator[Room]:
        """The best first. The last is on the host. `weights` is the size of the largest layer."""
        device, is_lent = self._chosen or _training_card(), self._is_lent
        if device and device.type == "cuda":
            free, reserved = torch.cuda.mem_get_info(device)[0], torch.cuda.memory_reserved(device)
            peak = torch.cuda.max_memory_reserved(device)

            def share(spare: int) -> int:
                return int(self._scale * min(spare // 2 - weights, _MOST_ON_GPU))

            if is_lent:
                yield Room(device, share(free + reserved - torch.cuda.memory_allocated(device)), True)
            elif self._steps > 1 or (self._chosen and device != _training_card()):  # or its peak is to come
                yield Room(device, share(free + reserved - peak))
        host = self._chosen if self._chosen and self._chosen.type != "cuda" else CPU
        spare = max(min(model_bytes // 24, free_memory() // 4), _LEAST_ON_HOST)
        yield Room(host, spare, is_stopgap=device not in (None, host) and not is_lent)

    @contextmanager
    def using(self, room: Room) -> Iterator[Callable[[], None]]:
        """Gives a function that raises `Evicted` once the room has to be left."""

        def check() -> None:
            if room.is_stopgap if self._is_lent else room.is_borrowed:
                raise Evicted

        is_card = room.device.type == "cuda"
        with self._borrowing if room.is_borrowed else nullcontext():
            check()
            before = torch.cuda.memory_reserved(room.device) if is_card else 0
            try:
                yield check
                self._scale = min(1.1 * self._scale, 1.0)
            except torch.OutOfMemoryError:
                if not is_card:
                    raise
                self._scale /= 2
                raise Evicted from None
            finally:
                if is_card and torch.cuda.memory_reserved(room.device) > before:
                    torch.cuda.empty_cache()  # NCCL and other processes cannot use torch's cache


def _training_card() -> torch.device | None:
    """It starts CUDA nowhere, since that alone takes memory."""
    cards = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    used = [card for card in cards if torch.cuda.memory_reserved(card)]
    return torch.device("cuda", max(used, key=torch.cuda.memory_reserved)) if used else None
