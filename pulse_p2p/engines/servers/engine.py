"""Keeps a server on the newest version: sparsely if it can, else by a reload, else by a restart.

A server is another program, whose loader may fuse, shard or quantise weights in ways that the node cannot
see. So the node assumes little. A probe shows whether sparse updates come out right for this model, every
rank reports each update itself, and after any doubt the node claims no version until it has reloaded or
restarted the server. docs/engines.md says which versions take which way.
"""

import logging
import os
import socket
import threading
import time
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager

from pulse_p2p.checkpoints.cast import main_dtype
from pulse_p2p.engines.interface import Supply
from pulse_p2p.engines.loadable import check_family, check_version
from pulse_p2p.engines.model_config import ModelConfig
from pulse_p2p.engines.servers import edits, probe, streams
from pulse_p2p.engines.servers.installation import Installation
from pulse_p2p.engines.servers.process import Process
from pulse_p2p.engines.servers.server import Server, is_scaled
from pulse_p2p.engines.servers.workspace import LoaderFailed, Workspace
from pulse_p2p.errors import Closed, EngineError, InputError, Returned, Unloadable, Unservable
from pulse_p2p.limits import MAX_ROWS
from pulse_p2p.records.files import ADAPTER_CONFIG
from pulse_p2p.records.layout import DTYPES
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.records.work import Failure, Part, Row
from pulse_p2p.text import plain

log = logging.getLogger(__name__)

_START_SECONDS = 3600  # a first start compiles kernels
_CONTEXT_STEP = 1024  # see `Engine.context`
_MOST_FAILURES = 3  # in a row, with no batch or update that worked in between
# A node contacts nobody but its swarm.
_QUIET = {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


class ServerEngine:
    def __init__(
        self, installation: Installation, batch_size: int | None = None, verify: bool = False
    ) -> None:
        """With `verify`, each `serving` event has the engine's own checksums."""
        self.name, self.device_name = installation.kind.package, installation.device_name
        self._most, self.abilities = batch_size or MAX_ROWS, installation.kind.abilities
        self.hardware, self.context = installation.hardware, 0
        self.built_from: VersionInfo | None = None
        self.obstacle: str | None = None  # to sparse updates
        self.server: Server | None = None
        self.process: Process | None = None
        self._installation, self._title = installation, installation.kind.title
        self._verify = verify
        self._workspace: Workspace | None = None
        self._version = self._failures = 0
        self._probed: object = None  # the recipe that `obstacle` is about
        self._salt = ""
        self._streams: streams.Streams | None = None  # of the running server
        self._waiting: dict[int, Row] = {}  # not sent to it yet
        self._room = self._most  # rows that its cache is thought to hold
        self._is_scaled: bool | None = False  # unknown after a switch has failed
        self._starting, self._closed = threading.Lock(), False

    @property
    def version(self) -> int:
        return self._version if self.process and self.process.is_running else 0

    @version.setter
    def version(self, version: int) -> None:
        self._version = version

    @property
    def batch_size(self) -> int:
        queued = self._streams.queued if self._streams else 0
        return min(max(len(self._streams or ()) - queued, 1), self._room) if queued else self._room

    def admit(self, info: VersionInfo) -> None:
        check_family(info)
        if ADAPTER_CONFIG in info.files():
            raise Unservable("This swarm trains a LoRA adapter, which needs --engine transformers.")
        self.hardware.admit(info, has_served=self.built_from is not None)

    def sync(self, supply: Supply) -> dict[str, object]:
        while True:
            if self.process and not self.process.is_running:
                self._fail(self.process.last_words())
            via = "sparse" if self._update(supply) else self._load(supply)
            if not (self._verify and (server := self.server)):
                return {"via": via}
            try:
                return {"via": via, "checksums": server.checksums()}
            except EngineError as error:
                self._fail(error)

    def add(self, number: int, row: Row) -> None:
        self._waiting[number] = row

    def abort(self, number: int) -> None:
        self._waiting.pop(number, None)
        if self._streams is not None:
            self._streams.abort(number)
            self._close_if_idle()

    def step(self) -> list[Part | Failure]:
        news = self._step(self._most)
        ended = sum(isinstance(each, Part) and each.last for each in news)
        self._room = min(self._room + ended, self._most) if self._streams else self._most
        if self._streams and (starved := self._streams.drop_starved()):
            self._room = max(len(self._streams) - self._streams.queued, 1)
            news += [Failure(number, Returned(f"{self._title}'s cache is full.")) for number in starved]
            self._close_if_idle()
        return news

    def generate(self, rows: Sequence[Row], dropped: Container[int]) -> Iterator[list[Part]]:
        """A server forms its own batches, so this only gives it the rows together."""
        going, failures = set(range(len(rows))), []
        self._waiting = dict(enumerate(rows))
        try:
            while going:
                for number in [number for number in going if number in dropped]:
                    self.abort(number)
                    going.remove(number)
                news = self._step(len(rows))
                going -= {each.row for each in news if isinstance(each, Failure) or each.last}
                failures += [each.error for each in news if isinstance(each, Failure)]
                yield [each for each in news if isinstance(each, Part)]
        finally:
            for number in going:
                self.abort(number)
        if failures:  # a row that is refused does not keep the others from finishing
            raise failures[0]

    def release(self, supply: Supply) -> None:
        self._version = 0
        self._recall()
        self._stop_process()
        self.process = None  # or the next `sync` would take it for a crash
        supply.follow(self, None)

    def close(self) -> None:
        with self._starting:
            self._closed = True
        self._stop_process()
        if self._workspace:
            self._workspace.drop_model()

    def _step(self, most: int) -> list[Part | Failure]:
        if not ((server := self.server) and self.version):
            raise EngineError("The engine holds no whole version.")
        if self._streams is None:
            self._streams = streams.Streams(server)
        news: list[Part | Failure] = []
        try:
            for number, row in list(self._waiting.items()):
                lacking = row.sampling.needs - self.abilities
                refusal = f"follow {min(lacking)}" if lacking else None
                if refusal := refusal or server.refusal(row.sampling, is_sparse=not self.obstacle):
                    news.append(Failure(number, InputError(f"{self._title} cannot {refusal}.")))
                elif self._streams and (
                    len(self._streams) >= most or is_scaled(row.sampling) != self._is_scaled
                ):
                    break  # the scaling is one setting for the whole server
                else:
                    self._scale(server, is_scaled(row.sampling))
                    self._streams.start(number, row, self._version, self._salt)
                del self._waiting[number]
            news += self._streams.take()
        except streams.Unreachable:
            self._stop_process()
            raise
        if any(isinstance(each, Part) and each.last for each in news):
            self._failures = 0
        self._close_if_idle()
        return news

    def _recall(self, *, keep_begun: bool = False) -> None:
        """Rows that are taken off the server go on later, from the tokens that have come."""
        if self._streams is not None:
            self._waiting = self._streams.recall(keep_begun=keep_begun) | self._waiting
            self._close_if_idle()

    def _close_if_idle(self) -> None:
        """No step may follow, and only a step would close the connections of streams that have ended."""
        if self._streams is not None and not self._streams:
            self._streams.close()
            self._streams = None

    @contextmanager
    def _paused(self, server: Server, version: int, *, keeps: bool = False) -> Iterator[None]:
        self._recall(keep_begun=keeps and server.keeps_streams)
        if self._streams:
            with server.hold():
                yield
                server.label(version)
        else:
            server.pause()
            yield
            server.label(version)
            server.resume()

    def _update(self, supply: Supply) -> bool:
        """Whether a sparse update was enough."""
        taken = supply.changes(self) if self.version and not self.obstacle else None
        if not (taken and (server := self.server)):
            return False
        info, changes = taken
        if self.built_from and info.manifest.files != self.built_from.manifest.files:
            self.admit(info)
            check_version(info)
        if _recipe(info) != self._probed:
            return False
        if obstacle := edits.obstacle(info.served, changes):
            log.info("Version %d takes a dense reload, since %s.", info.version, plain(obstacle))
            return False
        try:
            with server.workspace.job(info.served, changes):
                self._version = 0
                with self._paused(server, info.version, keeps=True):
                    if changes:
                        server.run_job()
        except LoaderFailed as error:
            log.warning("%s failed on version %d: %s. Reloading it.", self._title, info.version, error)
            return False
        except EngineError as error:
            self._fail(error)
            return False
        self._hold(info, supply)
        self._failures = 0
        return True

    def _load(self, supply: Supply) -> str:
        if not self.version:
            supply.withdraw()
        with supply.frozen() as (info, replica):
            self.admit(info)
            check_version(info)
            recipe = _recipe(info)
            supply.withdraw()
            self._version = 0
            self._recall()
            folder = supply.folder(sum(spec.nbytes for spec in info.served.specs.values()))
            workspace = self._workspace = self._workspace or Workspace(folder)
            try:
                workspace.write_model(info, replica)
            except OSError as error:
                workspace.drop_model()
                raise EngineError(
                    f"{self._title}'s checkpoint cannot be written to {folder}: {error.strerror}."
                ) from None
            supply.follow(self, info.version)
        try:
            if not (is_reloaded := recipe == self._probed and self._reload(info.version)):
                self._start(workspace, info)
        finally:
            workspace.drop_model()
        self._hold(info, supply)
        return "reload" if is_reloaded else "start"

    def _reload(self, version: int) -> bool:
        if not (server := self.server):
            return False
        try:
            with self._paused(server, version):
                server.reload()
        except EngineError as error:
            self._fail(error)
            return False
        return True

    def _start(self, workspace: Workspace, info: VersionInfo) -> None:
        try:
            server = self._launch(workspace, info)
            if _recipe(info) != self._probed:
                try:
                    self.obstacle = probe.examine(server, info)
                except probe.Crashed as error:
                    self.obstacle = probe.examine(self._launch(workspace, info), info, str(error))
                self._probed = _recipe(info)
                if self.obstacle:
                    log.warning("%s will reload each version in full: %s.", self._title, self.obstacle)
                else:
                    log.info("%s takes sparse updates of this model exactly.", self._title)
            (server := self.server or server).label(info.version)
            self.context = self._context(server, info)
            server.noise = (
                probe.noise(server, info) if server.steady_noise(is_sparse=not self.obstacle) else None
            )
            self.abilities = server.abilities.union(filter(None, [server.noise]))
            if not server.noise:
                log.warning(
                    "%s draws with noise that a trainer cannot replay, and some refuse that.", self._title
                )
        except EngineError as error:
            self._stop_process()
            self.process, fatal = None, self._fatal(error)
            # Once it has served with these arguments, the fault is more likely the version's.
            raise (Unloadable(str(fatal)) if self.built_from and not self._closed else fatal) from None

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
            if self._closed:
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

    def _hold(self, info: VersionInfo, supply: Supply) -> None:
        supply.follow(self, None if self.obstacle else info.version)
        self._version, self.built_from, self._salt = info.version, info, streams.new_salt()

    def _scale(self, server: Server, scaled: bool) -> None:
        if scaled == self._is_scaled:
            return
        assert self.built_from is not None
        try:
            self._is_scaled = None
            server.scale_logprobs(scaled)
            if probe.scales(server, self.built_from) != scaled:
                raise EngineError("its sampler ignores the setting")
        except EngineError as error:
            if not scaled:  # it would go on scaling them
                self._stop_process()
            raise EngineError(
                f"{self._title} cannot switch to {'scaled' if scaled else 'raw'} log-probabilities: {error}."
            ) from None
        self._is_scaled = scaled

    def _fail(self, reason: object) -> None:
        """Whatever state the engine is in, a new process has none of it."""
        self._stop_process()
        self.process, self._version, self._failures = None, 0, self._failures + 1
        if self._closed or self._failures > _MOST_FAILURES:
            raise self._fatal(reason)
        log.warning("%s failed (%s), and will be started again.", self._title, reason)

    def _fatal(self, reason: object) -> Closed | EngineError:
        if self._closed:
            return Closed("The node is shutting down.")
        where = f" Its log is {self._workspace.log}." if self._workspace else ""
        given = " with these --engine-args" if self._installation.arguments.words else ""
        stop = "" if str(reason).endswith(".") else "."
        return EngineError(f"{self._title} cannot serve{given}: {reason}{stop}{where}")

    def _stop_process(self) -> None:
        self.server = None
        with self._starting:
            if self.process:
                self.process.stop()


def _recipe(info: VersionInfo) -> object:
    """When this changes, the engine has to be started again."""
    return info.manifest.layout, ModelConfig.of(info).file
