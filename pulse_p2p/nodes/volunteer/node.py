"""An inference node: keeps an engine on the newest version, and decides when each order may start.

One thread owns the engine. Round and round, it takes the newest whole version, starts the orders that there
is room for, and lets the engine take a step. Orders come from the trainer and from this node's own API.

A version waits while any running order must end on the old one. Meanwhile the node *drains*: it starts only
orders that span versions, or that another volunteer began on this version. An order that needs a later
version waits in the queue while others pass it. A version that cannot be loaded is skipped, and the last good
one is served. While the node is paused or the run is over, it *rests*: the engine lets go of the device.
"""

import logging
import threading
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import contextmanager
from itertools import repeat
from pathlib import Path
from typing import Self

import torch

from pulse_p2p.checkpoints.tensors import Weights
from pulse_p2p.engines.interface import Engine
from pulse_p2p.errors import Closed, EngineError, PulseError, Returned, Unloadable, WaitTimeout
from pulse_p2p.limits import MAX_CONTEXT, MAX_WAITING_GENERATIONS
from pulse_p2p.net.loop import Mailbox
from pulse_p2p.nodes.events import OnEvent, event, guarded
from pulse_p2p.nodes.follower import Follower
from pulse_p2p.nodes.node import as_pulse_error
from pulse_p2p.records.manifest import Manifest
from pulse_p2p.records.peers import FINISHED, PAUSED
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.rollouts.protocol import Ready
from pulse_p2p.rollouts.request import Request, Started, Token
from pulse_p2p.rollouts.text.language import Language
from pulse_p2p.rollouts.text.transcript import Narrator
from pulse_p2p.rollouts.volunteer.client import TrainerClient
from pulse_p2p.rollouts.volunteer.orders import Begun, Order, Report
from pulse_p2p.rollouts.volunteer.runner import Runner
from pulse_p2p.store.signals import PAUSE, SERVING, WORKING, Signals
from pulse_p2p.text import plain
from pulse_p2p.weights.packing import Packed
from pulse_p2p.weights.replica import Replica

log = logging.getLogger(__name__)

_IDLE_SECONDS, _RESTING_SECONDS = 0.02, 0.25
_RESTING = {
    PAUSED: "This node is paused, until `pulse resume`.",
    FINISHED: "The run is over, so this node generates nothing until the next.",
}


class _Supply:
    def __init__(self, follower: Follower, withdraw: Callable[[], None]) -> None:
        self._follower, self._withdraw = follower, withdraw

    @property
    def newest(self) -> VersionInfo | None:
        return self._follower.writer.synced

    @contextmanager
    def frozen(self) -> Iterator[tuple[VersionInfo, Replica]]:
        with self._follower.writer.frozen(timeout=0) as info:
            yield info, self._follower.writer.replica

    def update(self, model: Weights) -> int:
        return self._follower.update(model, timeout=0)

    def scatter(self, model: torch.nn.Module) -> int | None:
        return self._follower.writer.feed.scatter(model)

    def upload_ahead(self, device: torch.device | None) -> None:
        self._follower.writer.feed.upload_to = device

    def is_sound(self, model: torch.nn.Module) -> bool:
        return self._follower.writer.feed.is_bound(model)

    def follow(self, holder: object, version: int | None) -> None:
        self._follower.writer.feed.follow(holder, version)

    def changes(self, holder: object) -> tuple[VersionInfo, list[Packed]] | None:
        info = self.newest
        changes = self._follower.writer.feed.changes(holder, info.version) if info else None
        return None if info is None or changes is None else (info, changes)

    def folder(self, nbytes: int) -> Path:
        self._follower.writer.finish_saving()
        return self._follower.store.lend(nbytes)

    def withdraw(self) -> None:
        self._withdraw()


class Volunteer:
    def __init__(
        self,
        follower: Follower,
        engine: Engine,
        on_event: OnEvent,
        version_timeout: float = 60.0,
        *,
        has_api: bool = False,
    ) -> None:
        """If it `has_api` of its own, it goes on serving the last weights once the run is over."""
        self._has_api = has_api
        self.error: PulseError | None = None
        self._follower, self._supply = follower, _Supply(follower, lambda: self._offer(0))
        self._engine, self._on_event = engine, guarded(on_event)
        self._signals = Signals(follower.node.home.path)
        self._version_timeout = version_timeout
        self._orders: dict[Order, float] = {}  # with the time by which its version must have arrived
        self._changed = threading.Condition()
        self._stopping = False
        self._served: Manifest | None = None  # of the engine's version, or of one just before it
        self._voids, self._is_draining = 0, False
        self._refused = 0, ""  # the last version that could not be loaded, and why
        self._work = follower.node.telemetry.work
        self._work.engine, self._work.device = engine.name, plain(engine.device_name)
        self._runner = Runner(engine, self._work, self._interruption)
        self._client = TrainerClient(
            follower.node, follower.node.setup, follower.node.summary, self.take, self._work
        )
        follower.node.attach(self._client)
        self._thread = threading.Thread(target=self._run, name="pulse-engine", daemon=True)
        self._thread.start()

    @property
    def version(self) -> int:
        return self._engine.version

    @property
    def model_name(self) -> str:
        return plain(info.announcement.swarm_name) if (info := self._supply.newest) else "pulse"

    @property
    def info(self) -> VersionInfo | None:
        return self._engine.built_from or self._supply.newest

    def obstacle(self) -> str | None:
        if interruption := self._interruption():
            return str(interruption)
        return None if self._work.serving else "This node has no model loaded."

    def take(self, order: Order) -> None:
        """Queues it, from any thread. Whatever happens is reported to it."""
        with self._changed:
            if self._stopping:
                order.report(Closed("The node is shutting down."))
            elif len(self._orders) >= MAX_WAITING_GENERATIONS:
                order.report(
                    WaitTimeout(f"{len(self._orders)} requests are already waiting. Try again later.")
                )
            else:
                self._orders[order] = time.monotonic() + self._version_timeout
                self._changed.notify()

    async def answer(self, request: Request) -> AsyncGenerator[Started | Token, None]:
        """For this node's own HTTP API."""
        needed, head = request.min_version or 0, self._follower.head
        if head and request.max_staleness is not None:
            needed = max(needed, head.version - request.max_staleness)
        reports, is_started = Mailbox[Report](), False
        order = Order(lambda language: language.rows(request), needed, reports.put)
        order.spans, order.min_step = request.span_versions, request.min_step
        self.take(order)
        try:
            while (report := await reports.get()) is not None:
                if isinstance(report, PulseError):
                    raise report
                if isinstance(report, Begun):
                    begun, narrators = report, [Narrator(report.language, row) for row in report.rows]
                    continue
                assert isinstance(report, list), "this order hands nothing back"
                if not is_started:
                    is_started = True
                    version, served = report[0].version, self._served
                    more = {"policy_step": served.step} if served and served.version == version else {}
                    yield Started(version, begun.language, begun.rows, more)
                for part in report:
                    for token in narrators[part.row].tell(part.row, part, repeat(part.version)):
                        yield token
        finally:
            order.abandon()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping = True
        self._engine.close()
        self._thread.join()
        self._client.finish()

    def _run(self) -> None:
        try:
            with self._signals.holding(SERVING):
                while not self._stopping:
                    self._rest() if self._why_resting() else self._serve()
        except Exception as error:  # noqa: BLE001 - handed to whoever runs this volunteer
            self.error = as_pulse_error(error, self._follower.node.home)
        self._offer(0)
        reason = self.error or Closed("The node is shutting down.")
        self._runner.end_all(reason)
        with self._changed:
            self._stopping = True
            for order in self._orders:
                order.report(reason)

    def _why_resting(self) -> str:
        if self._signals.is_set(PAUSE):
            return PAUSED
        if self._has_api:
            return ""
        newest = self._supply.newest  # which may still be of the last run when the next is announced
        known = self._follower.head, newest and newest.manifest
        return FINISHED if any(manifest and manifest.is_finished for manifest in known) else ""

    def _interruption(self) -> PulseError | None:
        if self._stopping:
            return Closed("The node is shutting down.")
        return Closed(_RESTING[reason]) if (reason := self._why_resting()) else None

    def _serve(self) -> None:
        with self._signals.holding(WORKING):
            while not (self._stopping or self._why_resting()):
                self._sync()
                while order := self._next_order():
                    self._runner.start(order)
                    if not self._runner.load:
                        break  # a fixed batch has taken its time, so look for a version first
                self._runner.step()
                self._offer(self.version)
            if not self._stopping:
                self._offer(0)
                self._runner.end_all(Closed("The node has stopped generating for now."))
                self._engine.release(self._supply)

    def _rest(self) -> None:
        """Until there is no reason to. Meanwhile the engine holds nothing."""
        self._is_draining, self._refused = False, (0, "")
        while not self._stopping and (reason := self._why_resting()):
            self._note_rest(reason)
            with self._changed:
                for order in self._orders:
                    order.report(Closed(_RESTING[reason]))
                self._orders.clear()
                self._changed.wait(_RESTING_SECONDS)
        if not self._stopping:
            self._note_rest("")

    def _note_rest(self, reason: str) -> None:
        before, self._work.rests = self._work.rests, reason
        if (before == PAUSED) != (reason == PAUSED):
            self._on_event(event("paused" if reason == PAUSED else "resumed"))

    def _sync(self) -> None:
        if self._voids != (voids := self._follower.writer.voids):
            self._voids, self._engine.version, self._refused = voids, 0, (0, "")
            self._offer(0)
            self._runner.end_all(EngineError("The swarm's owner has taken this version back."))
        if not self.version and self._runner.holds_version:
            self._runner.end_all(EngineError("The engine has stopped."))
        newest, before = self._supply.newest, self._engine.built_from
        is_due = newest is not None and newest.version > max(self.version, self._refused[0])
        self._is_draining = is_due and (self._is_version_needed() or self._would_cut(newest, before))
        if newest and is_due and not self._is_draining:
            try:
                _check_tokenizer(newest, self._engine)
                more = self._engine.sync(self._supply) or {}
            except WaitTimeout:
                pass  # a full copy is needed, and the replica is between versions again
            except Unloadable as error:
                self._pass_over(newest.version, str(error))
            else:
                latest = self._supply.newest or newest
                self._refused, self._served = (
                    (0, ""),
                    (latest if latest.version == self.version else newest).manifest,
                )
                self._on_event(event("serving", version=self.version, **more))
            self._offer(self.version)
            if not self.version or self._would_cut(self._engine.built_from, before):
                self._runner.end_all(EngineError("The model was replaced while this rollout ran."))

    def _is_version_needed(self) -> bool:
        """By a rollout that runs, or by one that has begun on it and waits for a place."""
        with self._changed:
            is_awaited = any(order.pinned and order.min_version == self.version for order in self._orders)
        return is_awaited or self._runner.holds_version

    def _would_cut(self, new: VersionInfo | None, old: VersionInfo | None) -> bool:
        """No rollout goes on under another config or tokenizer, where its tokens may mean something else."""
        return bool(self._runner.load and new and old and new.manifest.files != old.manifest.files)

    def _pass_over(self, version: int, reason: str) -> None:
        if reason != self._refused[1]:
            meanwhile = f"serves version {self.version}" if self.version else "only passes weights on"
            log.warning(
                "Version %d cannot be served. %s Until one can, this node %s.", version, reason, meanwhile
            )
        self._refused = version, reason

    def _offer(self, version: int) -> None:
        self._work.serving = version
        places = self._engine.batch_size if version else 0
        self._client.offer(
            Ready(
                version,
                places,
                self._runner.is_continuous,
                self._is_draining,
                tuple(sorted(self._engine.abilities)),
                self._engine.context if self._engine.built_from else MAX_CONTEXT,
            )
        )

    def _next_order(self) -> Order | None:
        """The first that may start now. With nothing to do, it waits a moment for one."""
        with self._changed:
            load, is_blocked = self._runner.load, False
            for order, deadline in list(self._orders.items()):
                if refusal := self._refusal(order, deadline):
                    del self._orders[order]
                    order.report(refusal)
                elif not is_blocked and not self._awaited(order) and self._is_welcome(order):
                    if not load or (not order.is_fixed and load < self._engine.batch_size):
                        del self._orders[order]
                        return order
                    is_blocked = True  # later ones would starve it
            if not load:
                self._changed.wait(_IDLE_SECONDS)
            return None

    def _awaited(self, order: Order) -> str | None:
        if (needed := max(order.min_version, 1)) > self.version:
            return f"version {needed}"
        is_reached = order.min_step is None or (self._served and self._served.has_reached(order.min_step))
        return None if is_reached else f"step {order.min_step}"

    def _is_welcome(self, order: Order) -> bool:
        if not self._is_draining or order.pinned:
            return True
        return order.spans and not self._would_cut(self._supply.newest, self._engine.built_from)

    def _refusal(self, order: Order, deadline: float) -> PulseError | None:
        needed = max(order.min_version, 1)
        is_hopeless = (order.pinned and needed != self.version) or not self._is_welcome(order)
        if order.is_abandoned or (order.is_shared and is_hopeless):
            return Returned("It was handed back.")
        if time.monotonic() > deadline and (awaited := self._awaited(order)):
            held = f"version {self.version}" if self.version else "no version yet"
            reason = f"The request needs {awaited}, and this node serves {held}."
            return WaitTimeout(f"{reason} {self._refused[1]}".strip())
        return None


def _check_tokenizer(info: VersionInfo, engine: Engine) -> None:
    try:
        Language.of(info)
    except EngineError as error:
        engine.admit(info)  # a family that it cannot serve has its own words
        raise Unloadable(str(error)) from None
