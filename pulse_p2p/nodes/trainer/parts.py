"""Puts a running trainer together."""

import atexit
import logging
from contextlib import AbstractContextManager, ExitStack

from pulse_p2p.checkpoints.model_files import files_from
from pulse_p2p.checkpoints.vetting import Vetter
from pulse_p2p.nodes.events import EventThread
from pulse_p2p.nodes.ports import Ports
from pulse_p2p.nodes.trainer.bookkeeper import Bookkeeper
from pulse_p2p.nodes.trainer.history import Wishes, rebuild
from pulse_p2p.nodes.trainer.node import TrainerNode
from pulse_p2p.nodes.trainer.options import PublisherOptions
from pulse_p2p.nodes.trainer.resume import Resumed
from pulse_p2p.nodes.trainer.rollout_service import RolloutService, audit_device
from pulse_p2p.nodes.trainer.runs import Runs
from pulse_p2p.nodes.trainer.versions import VersionMaker
from pulse_p2p.records.figures import CHUNKS, UPLOADED
from pulse_p2p.records.manifest import Manifest
from pulse_p2p.store.clerk import Clerk
from pulse_p2p.store.logbook import Logbook
from pulse_p2p.store.roster import Roster
from pulse_p2p.swarm.sync.pace import Pace
from pulse_p2p.weights.history import History
from pulse_p2p.weights.rebuilt import Rebuilt

log = logging.getLogger(__name__)


class Parts:
    """Closing `stack` stops them, in the reverse of this order."""

    def __init__(self, options: PublisherOptions, stack: ExitStack) -> None:
        # What can be refused without a home comes first, so that none is made in vain.
        given, has_api = {} if options.files is None else files_from(options.files), options.api is not None
        if options.audit_device and options.audit != 0:
            audit_device(options.audit_device)
        if options.audit_calibrate:
            log.warning(
                "--audit-calibrate has no effect. To give prompts only to those you trust, use --approve."
            )
        ports = Ports(stack, options.metrics, options.api)
        stack.callback((on_event := EventThread(options.on_event)).close)
        home = stack.enter_context(options.folder().lock())
        own = Resumed(home, options, stack)
        self.author, self.core = author, core = own.author, own.core
        runs = Runs(home, author.last, options)
        self.node = node = TrainerNode(own, options)
        stack.callback(node.close)
        node.hear_the_swarm()
        atexit.register(node.flush)  # after the last step is written, and before the node closes
        stack.callback(atexit.unregister, node.flush)
        if author.last:
            own.archive.fit_past(author.last)
        self._own, self._mirror = own, options.mirror
        history = None if options.audit == 0 else History(author.replica, author.last)
        ledger, roster = node.call(lambda: core.cache.ledger), Roster(home.path)
        self.books = books = Bookkeeper(Logbook(home.path), runs.number, author.last, self._uploads)
        stack.callback((clerk := Clerk()).close)
        atexit.register(clerk.work)
        stack.callback(atexit.unregister, clerk.work)
        self.rollouts = RolloutService(
            node, ledger, lambda: author.last, own.signer, roster, runs.protections, history, books, on_event
        )
        self.gateway = gateway = self.rollouts.gateway
        stack.callback(self.rollouts.close)
        stack.callback(node.close)  # first, which ends the requests that the gateway waits for
        self.rollouts.members.hurry = clerk.wake
        clerk.start(self.rollouts.members.keep, books.save)
        vetter, pace, app = Vetter(given=given, generates=has_api), Pace(*options.intervals), None
        self.versions = VersionMaker(
            own, node, runs, vetter, gateway, self.rollouts.auditor, books, pace, on_event
        )
        stack.callback(self.versions.close)
        runs.start()
        self.controls = None
        own.remember(options)
        Wishes(home, self.roll_back, stack)
        if has_api:
            from pulse_p2p.rollouts.api.prime_rl import Controls
            from pulse_p2p.rollouts.api.routes import make_app

            self.controls = Controls(gateway.load, options.files if isinstance(options.files, str) else None)
            backend = gateway.for_api(options.api_timeout, options.max_staleness)
            app = make_app(backend, options.api_key, self.controls)
        self.urls = ports.open(node, app, self.rollouts.metrics)

    def rebuild(self, version: int | None, mirror: str | None = None) -> AbstractContextManager[Rebuilt]:
        return rebuild(self._own.home.path, self._own.invite, mirror or self._mirror, version)

    def roll_back(self, version: int, mirror: str | None = None) -> Manifest:
        with self.rebuild(version, mirror) as rebuilt:
            return self.versions.roll_back(rebuilt)

    def _uploads(self) -> dict[str, int]:
        return {UPLOADED: self.node.summary.latest.traffic.sent, CHUNKS: self.node.telemetry.patches_sent}
