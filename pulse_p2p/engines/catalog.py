"""The engines that `pulse serve` knows, and the choice between them."""

import logging
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from pulse_p2p.engines.cards import engine_device
from pulse_p2p.engines.fit import LLAMA, Fit, TooLarge, fit
from pulse_p2p.engines.interface import Engine
from pulse_p2p.engines.llama.device import find_device, is_installed
from pulse_p2p.engines.llama.engine import LlamaEngine
from pulse_p2p.engines.llama.plan import OTHER_ENGINE
from pulse_p2p.engines.servers.engine import ServerEngine
from pulse_p2p.engines.servers.installation import find
from pulse_p2p.engines.servers.server import Server
from pulse_p2p.engines.servers.sglang import Sglang
from pulse_p2p.engines.servers.vllm import Vllm
from pulse_p2p.errors import EngineError, InputError, Unloadable
from pulse_p2p.machine import free_memory
from pulse_p2p.records.manifest import Manifest
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.text import plain
from pulse_p2p.updates.snapshot import Snapshot

log = logging.getLogger(__name__)

SERVERS: dict[str, type[Server]] = {"vllm": Vllm, "sglang": Sglang}
NAMES = ("transformers", LLAMA, *SERVERS)
_FRESH_SECONDS = 10.0  # for which a measure of free memory is believed


def make_engine(
    name: str,
    device: str | None = None,
    batch_size: int | None = None,
    python: Path | None = None,
    arguments: str | None = None,
) -> Engine:
    """Raises if it cannot run on this machine."""
    check_choice(name, python, arguments)
    if name in SERVERS:
        return ServerEngine(find(SERVERS[name], python, arguments, device), batch_size)
    if name == LLAMA:
        return LlamaEngine(find_device(device), batch_size)
    from pulse_p2p.engines.hf.engine import TransformersEngine  # transformers takes seconds

    return TransformersEngine(engine_device(device), batch_size)


def check_choice(name: str, python: Path | None, arguments: str | None) -> None:
    if name not in NAMES:
        raise InputError(f"There is no engine '{plain(name, 20)}'. Choose one of {', '.join(NAMES)}.")
    if name not in SERVERS and (python or arguments):
        raise InputError(f"--engine-python and --engine-args need --engine {' or '.join(SERVERS)}.")


class Chosen:
    """Stands in for the engine that is named, or else for the first that fits the swarm's model."""

    def __init__(self, name: str | None, *options: Any) -> None:
        """`options` are those of `make_engine`. Raises if no engine can run on this machine."""
        self._engines, self._absent = list[Engine](), list[EngineError]()
        for each in [name] if name else ["transformers", *[LLAMA] * is_installed()]:
            try:
                self._engines.append(make_engine(each, *options))
            except EngineError as error:
                self._absent.append(error)
        if not self._engines:
            raise self._absent[0]
        self._engine, self._memory = self._engines[0], free_memory()
        self._options, self._measured_at = options, time.monotonic()
        self.has_served, self._told = False, ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def choose(self, manifest: Manifest, info: VersionInfo | None = None) -> tuple[Engine, Fit]:
        """From any thread. The manifest alone tells the size and the family."""
        errors: list[EngineError] = []
        for has_served in dict.fromkeys([False, self.has_served]):
            fitting, errors = [], []
            for engine in self._engines:
                try:
                    found = fit(engine, manifest, self._memory, has_served=has_served)
                    if info:
                        engine.admit(info)
                    fitting.append((engine, found))
                except EngineError as error:
                    errors.append(error)
            if fitting:
                return min(fitting, key=lambda each: each[1].is_cramped(manifest))
        raise self._most_telling(errors)

    def host_bytes(self, manifest: Manifest) -> int:
        with suppress(EngineError):  # `admit` says why
            return self.choose(manifest)[1].host
        return 0

    def admit(self, info: VersionInfo) -> None:
        try:
            engine, found = self.choose(info.manifest, info)
        except EngineError:
            if self.has_served or time.monotonic() < self._measured_at + _FRESH_SECONDS:
                raise
            self._measure_again()
            engine, found = self.choose(info.manifest, info)
        if not self.has_served:
            self._engine = engine
        if self._told != (words := f"{engine.name} on {engine.device_name} {found.words()}."):
            self._told = words
            log.info("%s", words)

    def takes_codes(self, info: VersionInfo) -> bool:
        return self.choose(info.manifest, info)[0].takes_codes(info)

    def disk_bytes(self, info: VersionInfo) -> int:
        return self.choose(info.manifest, info)[0].disk_bytes(info)

    def load(self, snapshot: Snapshot) -> str:
        if (engine := self.choose(snapshot.info.manifest, snapshot.info)[0]) is not self._engine:
            self._engine.close()
            self._engine = engine
        via, self.has_served = engine.load(snapshot), True
        return via

    def interrupt(self) -> None:
        """All of them, since `load` may be about to change to another."""
        for engine in self._engines:
            engine.interrupt()

    def _measure_again(self) -> None:
        """A node may have been paused since its start, beside a game that has now ended."""
        for engine in self._engines:
            engine.hardware = make_engine(engine.name, *self._options).hardware
        self._memory, self._measured_at = max(self._memory, free_memory()), time.monotonic()

    def _most_telling(self, errors: list[EngineError]) -> EngineError:
        """Of each engine's reason not to serve a model."""
        first, last = errors[0], errors[-1]
        if self._absent and str(first).endswith(OTHER_ENGINE):  # which cannot run here as things are
            return type(first)(f"{str(first).removesuffix(OTHER_ENGINE)}{self._absent[0]}")
        # What llama.cpp lacks in memory says most, since it needs least.
        return last if isinstance(last, TooLarge) or not isinstance(last, Unloadable) else first
