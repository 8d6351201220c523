"""An engine that is another program, such as vLLM or SGLang.

Its loader may fuse, shard or quantise weights in ways that the node cannot see. So the node assumes little.
A probe shows whether sparse updates come out right for this model, every rank reports each update itself,
and after any doubt the engine claims no version until it has loaded one.
"""

import logging
import os
import socket
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from pulse_p2p.checkpoints.cast import main_dtype
from pulse_p2p.engines.interface import Crashed
from pulse_p2p.engines.loadable import check_family, is_same_model
from pulse_p2p.engines.model_config import ModelConfig
from pulse_p2p.engines.servers import edits, probe, streams
from pulse_p2p.engines.servers.installation import Installation
from pulse_p2p.engines.servers.process import Process
from pulse_p2p.engines.servers.server import NotFinite, Server, is_scaled
from pulse_p2p.engines.servers.workspace import LoaderFailed, Workspace
from pulse_p2p.errors import Closed, EngineError, InputError, Returned
from pulse_p2p.limits import MAX_ROWS
from pulse_p2p.records.layout import DTYPES
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.records.work import ROUTED_EXPERTS, Failure, Part, Row
from pulse_p2p.text import plain
from pulse_p2p.updates.changes import Changes
from pulse_p2p.updates.snapshot import Snapshot

log = logging.getLogger(__name__)

_START_SECONDS = 3600  # a first start compiles kernels
_UNKNOWN_NOISE = "%s draws with noise that cannot be replayed, so a trainer has to approve this node."
_CONTEXT_STEP = 1024  # see `Engine.context`
# A node contacts nobody but its swarm.
_QUIET = {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


class ServerEngine:
    def __init__(self, installation: Installation, batch_size: int | None = None) -> None:
        self.name, self.device_name = installation.kind.package, installation.device_name
        self._most, self.abilities = batch_size or MAX_ROWS, installation.kind.abilities
        self.hardware, self.context, self.takes_changes = installation.hardware, 0, False
        self.probed: VersionInfo | None = None  # the model that `takes_changes` is about
        self.server: Server | None = None
        self.process: Process | None = None
        self._installation, self._title = installation, installation.kind.title
        self._workspace: Workspace | None = None
        self._version, self._salt = 0, ""
        self._streams: streams.Streams | None = None  # of the running server
        self._waiting: dict[int, Row] = {}  # not sent to it yet
        self._room, self._is_fixed = self._most, False  # rows that its cache is thought to hold
        self._is_scaled: bool | None = False  # unknown after a switch has failed
        self._is_noise_due = False  # to be tried
        self._starting, self._is_interrupted = threading.Lock(), False

    @property
    def version(self) -> int:
        return self._version if (process := self.process) and process.is_running else 0

    @property
    def places(self) -> int:
        queued = self._streams.queued if self._streams else 0
        return min(max(len(self._streams or ()) - queued, 1), self._room) if queued else self._room

    def admit(self, info: VersionInfo) -> None:
        check_family(info)
        self._installation.kind.check_adapter(info)

    def takes_codes(self, info: VersionInfo) -> bool:
        return False

    def disk_bytes(self, info: VersionInfo) -> int:
        return sum(spec.nbytes for spec in info.served.specs.values())

    def load(self, snapshot: Snapshot) -> str:
        if self.process and not self.process.is_running:
            raise self._failed(self.process.last_words(), Crashed)
        assert snapshot.folder, "it has asked for room on disk"
        info, self._version = snapshot.info, 0
        workspace = self._workspace = self._workspace or Workspace(snapshot.folder)
        is_probed = bool(self.probed and is_same_model(info, self.probed))
        try:
            workspace.write_model(snapshot)
            if is_reloaded := is_probed and self.server:
                with self._paused(info.version) as server:
                    server.reload()
                    server.adapt()
            else:
                self._start(workspace, info, is_probed=is_probed)
        finally:
            workspace.drop_model()
        self._take(info.version)
        return "reload" if is_reloaded else "start"

    def stage(self, changes: Changes) -> None:
        """The ranks map the changes where they lie, and the server generates while their job is written."""

    def commit(self, steps: Sequence[Changes]) -> None:
        assert self.probed and self._workspace, "it holds a version"
        if obstacle := edits.obstacle(self.probed.served, steps):
            raise EngineError(plain(obstacle))
        with self._workspace.job(self.probed.served, steps):
            self._version = 0
            with self._paused(steps[-1].version) as server:
                server.update(steps)
        self._take(steps[-1].version)

    def checksums(self) -> dict[str, str]:
        with self._watched() as server:
            return server.checksums()

    def add(self, rows: Mapping[int, Row], *, is_fixed: bool = False) -> None:
        """A server forms its own batches, so a fixed one is only sent together, and never handed back."""
        self._waiting |= rows
        self._is_fixed = is_fixed

    def abort(self, number: int) -> None:
        self._waiting.pop(number, None)
        if self._streams is not None:
            self._streams.abort(number)
            self._close_if_idle()

    def step(self) -> list[Part | Failure]:
        if not ((server := self.server) and self.version):
            raise EngineError("The engine holds no whole version.")
        if (running := self._streams) is None:
            running = self._streams = streams.Streams(server)
        try:
            news = [*self._send(server, running), *running.take()]
        except streams.Unreachable:
            self._stop_process()
            raise
        ended = sum(isinstance(each, Part) and each.last for each in news)
        self._room = min(self._room + ended, self._most) if running else self._most
        if not self._is_fixed and (starved := running.drop_starved()):
            self._room = max(len(running) - running.queued, 1)
            news += [Failure(number, Returned(f"{self._title}'s cache is full.")) for number in starved]
        self._close_if_idle()
        return news

    def close(self) -> None:
        self._stop_process()
        self._version, self.process = 0, None  # or the next `load` would take it for a crash

    def interrupt(self) -> None:
        with self._starting:
            self._is_interrupted = True
        self._stop_process()
        if self._workspace:
            self._workspace.drop_model()

    def _send(self, server: Server, running: streams.Streams) -> Iterator[Failure]:
        """Starts the rows that may start, and yields those that never can."""
        for number, row in list(self._waiting.items()):
            lacking = row.sampling.needs - self.abilities
            refusal = f"follow {min(lacking)}" if lacking else None
            is_full = len(running) >= self._most and not self._is_fixed
            if refusal := refusal or server.refusal(row.sampling, is_sparse=self.takes_changes):
                yield Failure(number, InputError(f"{self._title} cannot {refusal}."))
            elif running and (is_full or is_scaled(row.sampling) != self._is_scaled):
                break  # the scaling is one setting for the whole server
            else:
                self._scale(server, is_scaled(row.sampling))
                running.start(number, row, self._version, self._salt)
            del self._waiting[number]

    def _close_if_idle(self) -> None:
        """No step may follow, and only a step would close the connections of streams that have ended."""
        if self._streams is not None and not self._streams:
            self._streams.close()
            self._streams = None

    @contextmanager
    def _watched(self) -> Iterator[Server]:
        """After a call that fails, its state is unknown, and a new process has none of it."""
        try:
            if not (server := self.server):
                raise EngineError("it has stopped")
            yield server
        except LoaderFailed:
            raise
        except EngineError as error:
            raise self._failed(error, Crashed) from None

    @contextmanager
    def _paused(self, version: int) -> Iterator[Server]:
        with self._watched() as server:
            if self._streams is not None:  # rows that are taken off it go on later, from their tokens
                self._waiting = self._streams.recall(keep_begun=server.keeps_streams) | self._waiting
                self._close_if_idle()
            with server.hold() if self._streams else server.emptied():
                yield server
                server.label(version)

    def _start(self, workspace: Workspace, info: VersionInfo, *, is_probed: bool) -> None:
        try:
            server = self._launch(workspace, info)
            if not is_probed:
                try:
                    obstacle = probe.examine(server, info, partial(probe.answer, server, info))
                except Crashed as error:
                    server = self._launch(workspace, info)
                    obstacle = probe.examine(server, info, partial(probe.answer, server, info), str(error))
                self.probed, self.takes_changes = info, not obstacle
                probe.tell(self._title, obstacle)
            server.adapt()
            server.label(info.version)
            self.context = self._context(server, info)
            self._is_noise_due = server.steady_noise(is_sparse=self.takes_changes)
        except EngineError as error:
            raise self._failed(error, EngineError) from None
        self.abilities = server.abilities | ({ROUTED_EXPERTS} if server.has_experts else set())
        if not self._is_noise_due:
            log.warning(_UNKNOWN_NOISE, self._title)

    def _take(self, version: int) -> None:
        """The server holds it. Its noise is tried on the first version that has not diverged."""
        if self._is_noise_due and self.probed and not self._streams:
            with self._watched() as server, suppress(NotFinite):
                self._scale(server, False)
                server.noise, self._is_noise_due = probe.noise(server, self.probed), False
                self.abilities = self.abilities.union(filter(None, [server.noise]))
                if not server.noise:
                    log.warning(_UNKNOWN_NOISE, self._title)
        self._version, self._salt = version, streams.new_salt()

    def _context(self, server: Server, info: VersionInfo) -> int:
        whole = ModelConfig.of(info).context
        if (context := server.context) >= whole:
            return whole
        if context > 4 * _CONTEXT_STEP and not self._installation.arguments.has(*server.context_flags):
            context -= context % _CONTEXT_STEP
        log.info("%s has room for a context of %d tokens, of the model's %d.", self._title, context, whole)
        return context

    def _launch(self, workspace: Workspace, info: VersionInfo) -> Server:
        self._stop_process()
        workspace.show_adapter()
        with socket.socket() as held:
            # Bound but not listening, the port is kept from other programs until the engine takes it.
            held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            held.bind(("127.0.0.1", 0))
            return self._run(self._installation.kind(workspace, held.getsockname()[1]), info)

    def _run(self, server: Server, info: VersionInfo) -> Server:
        workspace, environment = server.workspace, _QUIET | self._installation.environment
        environment["PYTHONPATH"] = os.pathsep.join(
            filter(None, [str(workspace.path), environment.get("PYTHONPATH")])
        )
        dtype = DTYPES[code][1] if (code := main_dtype(info.served)) else "auto"
        command = server.command(dtype, self._installation.all_arguments(info))
        with self._starting:
            if self._is_interrupted:
                raise Closed("The node is shutting down.")
            log.info("Starting %s, whose log is %s.", self._title, workspace.log)
            self.process = process = Process(
                [self._installation.python, *command],
                lambda scratch: environment | server.variables(scratch),
                workspace.log,
            )
        deadline = time.monotonic() + _START_SECONDS
        while not server.is_up():
            if not process.is_running or time.monotonic() > deadline:
                raise EngineError(process.last_words())
            time.sleep(0.1)
        server.meet()
        process.forget_errors()
        self.server, self._is_scaled = server, False
        return server

    def _scale(self, server: Server, scaled: bool) -> None:
        if scaled == self._is_scaled:
            return
        assert self.probed is not None
        try:
            self._is_scaled = None
            server.scale_logprobs(scaled)
            if probe.scales(server, self.probed) != scaled:
                raise EngineError("its sampler ignores the setting")
        except EngineError as error:
            if not scaled:  # it would go on scaling them
                self._stop_process()
            raise EngineError(
                f"{self._title} cannot switch to {'scaled' if scaled else 'raw'} log-probabilities: {error}."
            ) from None
        self._is_scaled = scaled

    def _failed(self, reason: object, kind: type[EngineError]) -> Closed | EngineError:
        self.close()
        if self._is_interrupted:
            return Closed("The node is shutting down.")
        where = f" Its log is {self._workspace.log}." if self._workspace else ""
        given = " with these --engine-args" if self._installation.arguments.words else ""
        what = "failed" if kind is Crashed else f"cannot serve{given}"
        return kind(f"{self._title} {what}: {str(reason).removesuffix('.')}.{where}")

    def _stop_process(self) -> None:
        self.server = None
        with self._starting:
            if self.process:
                self.process.stop()
