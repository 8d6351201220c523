"""An inference node: the thread that owns its engine.

Round and round, it takes the newest whole version, starts the orders that there is room for, and lets the
engine take a step. Orders come from the trainer and from this node's own API. While the node is paused or the
run is over, it *rests*: the engine lets go of the device.
"""

import threading
import time
from collections.abc import AsyncGenerator
from itertools import repeat
from typing import Self

from pulse_p2p.engines.fit import TooLarge
from pulse_p2p.engines.interface import Engine
from pulse_p2p.errors import Closed, EngineError, PulseError
from pulse_p2p.limits import MAX_CONTEXT
from pulse_p2p.net.loop import Mailbox
from pulse_p2p.nodes.events import OnEvent, event, guarded
from pulse_p2p.nodes.follower import Follower
from pulse_p2p.nodes.node import as_pulse_error
from pulse_p2p.nodes.volunteer.updater import Updater
from pulse_p2p.nodes.volunteer.waiting import Waiting
from pulse_p2p.records.peers import FINISHED, PAUSED
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.rollouts.protocol import Ready, TurnedAway
from pulse_p2p.rollouts.request import Request, Started, Token
from pulse_p2p.rollouts.text.transcript import Narrator
from pulse_p2p.rollouts.volunteer.client import TrainerClient
from pulse_p2p.rollouts.volunteer.orders import Order, Report
from pulse_p2p.rollouts.volunteer.runner import Runner
from pulse_p2p.store.signals import PAUSE, SERVING, WORKING, Signals
from pulse_p2p.text import plain

_RESTING_SECONDS = 0.25
_IDLE_OFFER_SECONDS = 1.0  # an idle engine may measure free memory whenever it is asked for its context
_STOPPING = "The node is shutting down."
_RESTING = {
    PAUSED: "This node is paused, until `pulse resume`.",
    FINISHED: "The run is over, so this node generates nothing until the next.",
}


class Volunteer:
    def __init__(
        self,
        follower: Follower,
        engine: Engine,
        on_event: OnEvent,
        version_timeout: float = 60.0,
        *,
        has_api: bool = False,
        rollouts: bool = True,
    ) -> None:
        """If it `has_api` of its own, it goes on serving the last weights once the run is over.

        Without `rollouts`, it never calls the trainer.
        """
        self._has_api = has_api
        self.error: PulseError | None = None
        self._follower, self._engine, self._on_event = follower, engine, guarded(on_event)
        self._signals, self._stopping = Signals(follower.node.home.path), False
        self._offered_at = 0.0
        self._context = MAX_CONTEXT  # the engine's when it last had a version
        self._work = follower.node.telemetry.work
        self._work.takes_prompts = rollouts
        self._note_engine()
        self._runner = Runner(engine, self._work)
        self._updater = Updater(
            engine, follower.writer, self._make_way, lambda: follower.node.summary.latest.goal
        )
        self._waiting = Waiting(self._updater, self._runner, version_timeout)
        self.take = self._waiting.put
        self._client = TrainerClient(
            follower.node, follower.node.setup, follower.node.summary, self.take, self._work
        )
        if rollouts:
            follower.node.attach(self._client)
        self._thread = threading.Thread(target=self._run, name="pulse-engine", daemon=True)
        self._thread.start()

    @property
    def version(self) -> int:
        return self._engine.version

    @property
    def model_name(self) -> str:
        return plain(info.announcement.swarm_name) if (info := self._follower.writer.synced) else "pulse"

    @property
    def info(self) -> VersionInfo | None:
        return self._updater.info or self._follower.writer.synced

    def obstacle(self) -> str | None:
        if self._stopping:
            return _STOPPING
        if reason := self._why_resting():
            return _RESTING[reason]
        return None if self._work.serving else "This node has no model loaded."

    def turn_away(self, error: TooLarge) -> None:
        """Tells the trainer why this node is about to leave."""
        if self._work.takes_prompts:
            self._client.turn_away(TurnedAway(error.fits_with_int8))

    async def answer(self, request: Request) -> AsyncGenerator[Started | Token, None]:
        """For this node's own HTTP API."""
        needed, head = request.min_version or 0, self._follower.head
        if head and request.max_staleness is not None:
            needed = max(needed, head.version - request.max_staleness)
        reports, narrators = Mailbox[Report](), list[Narrator]()
        order = Order(lambda language: language.rows(request), needed, reports.put)
        order.spans, order.min_step = request.span_versions, request.min_step
        self.take(order)
        try:
            while (report := await reports.get()) is not None:
                if isinstance(report, PulseError):
                    raise report
                assert isinstance(report, list), "this order hands nothing back"
                if not narrators:
                    version = report[0].version
                    narrators = [Narrator(order.language, row) for row in order.rows]
                    # An update may have come before the first token.
                    steps = {info.version: info.manifest.step for info in (order.info, self.info) if info}
                    more = {"policy_step": steps[version]} if version in steps else {}
                    yield Started(version, order.language, order.rows, more)
                for part in report:
                    for token in narrators[part.row].tell(part.row, part, repeat(part.version)):
                        yield token
        finally:
            order.abandon()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping = True
        self._runner.interrupt(Closed(_STOPPING))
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
        reason = self.error or Closed(_STOPPING)
        self._runner.end_all(reason)
        self._stopping = True
        self._waiting.close(reason)

    def _why_resting(self) -> str:
        if self._signals.is_set(PAUSE):
            return PAUSED
        if self._has_api:
            return ""
        newest = self._follower.writer.synced  # which may still be of the last run when the next is announced
        known = self._follower.head, newest and newest.manifest
        return FINISHED if any(manifest and manifest.is_finished for manifest in known) else ""

    def _serve(self) -> None:
        with self._signals.holding(WORKING):
            while not (self._stopping or self._why_resting()):
                self._sync()
                while (order := self._waiting.next()) and (info := self._updater.info):
                    self._runner.start(order, info)
                is_busy = bool(self._runner.load)
                if self._runner.step():
                    self._updater.crashes = 0
                if is_busy or time.monotonic() > self._offered_at + _IDLE_OFFER_SECONDS:
                    self._offer(self.version)
            if not self._stopping:
                self._unload(Closed("The node has stopped generating for now."))

    def _rest(self) -> None:
        """Until there is no reason to. Meanwhile the engine holds nothing, and the replica lies on disk."""
        self._offer(0)
        while not self._stopping and (reason := self._why_resting()):
            if reason != self._work.rests:
                self._follower.rest(True)
            self._note_rest(reason)
            self._waiting.refuse_all(Closed(_RESTING[reason]), _RESTING_SECONDS)
        if not self._stopping:
            self._follower.rest(False)
            self._note_rest("")
            self._offer(0)

    def _note_rest(self, reason: str) -> None:
        before, self._work.rests = self._work.rests, reason
        if (before == PAUSED) != (reason == PAUSED):
            self._on_event(event("paused" if reason == PAUSED else "resumed"))

    def _sync(self) -> None:
        if self._updater.is_taken_back:
            self._unload(EngineError("The swarm's owner has taken this version back."))
        if not self.version and self._runner.holds_version:
            self._runner.end_all(EngineError("The engine has stopped."))
        if self._waiting.lets_update():
            before = self._updater.info
            if serving := self._updater.update():
                self._on_event(event("serving", **serving))
            self._offer(self.version)
            if not self.version or self._waiting.would_cut(before):
                self._runner.end_all(EngineError("The model was replaced while this rollout ran."))

    def _make_way(self) -> None:
        self._offer(0)
        self._runner.recall()

    def _unload(self, reason: PulseError) -> None:
        self._offer(0)
        self._runner.end_all(reason)
        self._updater.unload()

    def _note_engine(self) -> None:
        """It may be chosen only once the model is known."""
        self._work.engine, self._work.device = self._engine.name, plain(self._engine.device_name)

    def _offer(self, version: int) -> None:
        engine, self._work.serving, self._offered_at = self._engine, version, time.monotonic()
        if version:
            self._context = engine.context
            self._note_engine()
        abilities = tuple(sorted(engine.abilities))
        places = engine.places if version else 0
        is_resting = not version and (self._stopping or bool(self._why_resting()))
        draining = self._waiting.is_draining
        self._client.offer(
            Ready(version, places, draining, abilities, self._context, engine.name, is_resting)
        )
