"""The orders that wait for a volunteer's engine, and which of them may start.

A version waits while any running order must end on the old one. Meanwhile the node *drains*: it starts only
orders that span versions, or that another volunteer began on this version. An order that needs a later
version waits while others pass it.
"""

import threading
import time

from pulse_p2p.errors import PulseError, Returned, WaitTimeout
from pulse_p2p.limits import MAX_WAITING_GENERATIONS
from pulse_p2p.nodes.volunteer.updater import Updater
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.rollouts.volunteer.orders import Order
from pulse_p2p.rollouts.volunteer.runner import Runner

_IDLE_SECONDS = 0.02


class Waiting:
    """Any thread may `put`. The rest is for the engine's."""

    def __init__(self, updater: Updater, runner: Runner, version_timeout: float) -> None:
        self._updater, self._runner, self._version_timeout = updater, runner, version_timeout
        self._orders: dict[Order, float] = {}  # with the time by which its version must have arrived
        self._changed = threading.Condition()
        self._closed: PulseError | None = None
        self.is_draining = False

    def put(self, order: Order) -> None:
        """Whatever happens is reported to it."""
        with self._changed:
            if self._closed:
                order.report(self._closed)
            elif (count := len(self._orders)) >= MAX_WAITING_GENERATIONS:
                order.report(WaitTimeout(f"{count} requests are already waiting. Try again later."))
            else:
                self._orders[order] = time.monotonic() + self._version_timeout
                self._changed.notify()

    def next(self) -> Order | None:
        """The first that may start. With nothing to do, it waits a moment for one."""
        with self._changed:
            is_blocked = False
            for order, deadline in list(self._orders.items()):
                if refusal := self._refusal(order, deadline):
                    del self._orders[order]
                    order.report(refusal)
                elif not is_blocked and not self._awaited(order) and self._is_welcome(order):
                    if self._runner.has_room_for(order):
                        del self._orders[order]
                        return order
                    is_blocked = True  # later ones would starve it
            if not self._runner.load:
                self._changed.wait(_IDLE_SECONDS)
            return None

    def refuse_all(self, reason: PulseError, seconds: float) -> None:
        """Then it waits that long for another."""
        with self._changed:
            for order in self._orders:
                order.report(reason)
            self._orders.clear()
            self._changed.wait(seconds)

    def close(self, reason: PulseError) -> None:
        self._closed = reason
        self.refuse_all(reason, 0)

    def lets_update(self) -> bool:
        """Whether a version is due, and may be taken. While one may not, the node drains."""
        due = self._updater.due
        self.is_draining = due is not None and (self._is_version_needed() or self.would_cut(due))
        return due is not None and not self.is_draining

    def would_cut(self, other: VersionInfo | None) -> bool:
        """No rollout goes on under another config or tokenizer, where its tokens may mean something else."""
        held = self._updater.info
        return bool(self._runner.load and held and other and held.manifest.files != other.manifest.files)

    def _is_version_needed(self) -> bool:
        """By a rollout that runs, or by one that has begun on it and waits for a place."""
        version = self._updater.version
        with self._changed:
            is_awaited = any(order.pinned and order.min_version == version for order in self._orders)
        return is_awaited or self._runner.holds_version

    def _awaited(self, order: Order) -> str | None:
        if (needed := max(order.min_version, 1)) > self._updater.version:
            return f"version {needed}"
        held = self._updater.info
        is_reached = order.min_step is None or (held and held.manifest.has_reached(order.min_step))
        return None if is_reached else f"step {order.min_step}"

    def _is_welcome(self, order: Order) -> bool:
        return not self.is_draining or order.pinned or (order.spans and not self.would_cut(self._updater.due))

    def _refusal(self, order: Order, deadline: float) -> PulseError | None:
        version = self._updater.version
        is_hopeless = (order.pinned and max(order.min_version, 1) != version) or not self._is_welcome(order)
        if order.is_abandoned or (order.is_shared and is_hopeless):
            return Returned("It was handed back.")
        if time.monotonic() > deadline and (awaited := self._awaited(order)):
            held = f"version {version}" if version else "no version yet"
            reason = f"The request needs {awaited}, and this node serves {held}."
            return WaitTimeout(f"{reason} {self._updater.refusal}".strip())
        return None
