"""An inference node: keeps an engine on the newest version, and runs requests between updates."""

import asyncio
import threading
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Self

import torch

from pulse_p2p.engines.base import Engine, Request, Started, Token
from pulse_p2p.errors import Closed, EngineError, InputError, PulseError, WaitTimeout
from pulse_p2p.limits import MAX_WAITING_GENERATIONS
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.roles.events import OnEvent, event
from pulse_p2p.roles.follower import Follower
from pulse_p2p.roles.node import as_pulse_error
from pulse_p2p.text import plain
from pulse_p2p.weights.replica import Replica
from pulse_p2p.weights.tensors import Weights

_IDLE_SECONDS = 0.02

_Answer = Started | Token | PulseError | None  # None ends a request


@dataclass(eq=False)
class _Job:
    request: Request
    deadline: float  # for its version to arrive
    deliver: Callable[[_Answer], None]
    abandoned: bool = False


class _Supply:
    def __init__(self, follower: Follower) -> None:
        self._follower = follower

    @property
    def newest(self) -> VersionInfo | None:
        return self._follower.keeper.synced

    @contextmanager
    def frozen(self) -> Iterator[tuple[VersionInfo, Replica]]:
        with self._follower.keeper.frozen(timeout=0) as info:
            yield info, self._follower.keeper.replica

    def update(self, model: Weights) -> int:
        return self._follower.update(model, timeout=0)

    def is_sound(self, model: torch.nn.Module) -> bool:
        return self._follower.keeper.feed.is_bound(model)


class Volunteer:
    """One thread owns the engine, so each request is answered on exactly one version."""

    def __init__(
        self, follower: Follower, engine: Engine, on_event: OnEvent, version_timeout: float = 60.0
    ) -> None:
        self.error: PulseError | None = None
        self._supply, self._engine, self._on_event = _Supply(follower), engine, on_event
        self._version_timeout = version_timeout
        self._jobs: list[_Job] = []
        self._changed = threading.Condition()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="pulse-engine", daemon=True)
        self._thread.start()

    @property
    def version(self) -> int:
        return self._engine.version

    @property
    def model_name(self) -> str:
        return plain(info.announcement.swarm_name) if (info := self._supply.newest) else "pulse"

    async def generate(self, request: Request) -> AsyncGenerator[Started | Token, None]:
        answers: asyncio.Queue[_Answer] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def deliver(answer: _Answer) -> None:
            with suppress(RuntimeError):  # the server has gone
                loop.call_soon_threadsafe(answers.put_nowait, answer)

        job = _Job(request, time.monotonic() + self._version_timeout, deliver)
        with self._changed:
            if self._stopping:
                raise Closed("The node is shutting down.")
            if len(self._jobs) >= MAX_WAITING_GENERATIONS:
                raise WaitTimeout(f"{len(self._jobs)} requests are already waiting. Try again later.")
            self._jobs.append(job)
            self._changed.notify()
        try:
            while (answer := await answers.get()) is not None:
                if isinstance(answer, PulseError):
                    raise answer
                yield answer
        finally:
            job.abandoned = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping = True
        self._thread.join()

    def _run(self) -> None:
        try:
            while not self._stopping:
                self._sync()
                if job := self._next_job():
                    self._answer(job)
        except Exception as error:  # noqa: BLE001 - handed to whoever runs this volunteer
            self.error = as_pulse_error(error)
        with self._changed:
            self._stopping = True
            for job in self._jobs:
                job.deliver(self.error or Closed("The node is shutting down."))

    def _sync(self) -> None:
        newest = self._supply.newest
        if newest and newest.version > self.version:
            with suppress(WaitTimeout):  # a full copy is needed, and the replica is between versions again
                self._engine.sync(self._supply)
                self._on_event(event("serving", version=self.version))

    def _next_job(self) -> _Job | None:
        with self._changed:
            for job in self._jobs:
                needed = max(job.request.min_version, 1)
                if needed <= self.version:
                    self._jobs.remove(job)
                    return job
                if job.abandoned or time.monotonic() > job.deadline:
                    self._jobs.remove(job)
                    held = f"version {self.version}" if self.version else "no version yet"
                    job.deliver(
                        WaitTimeout(f"The request needs version {needed}, and this node serves {held}.")
                    )
                    return None
            self._changed.wait(_IDLE_SECONDS)
            return None

    def _answer(self, job: _Job) -> None:
        try:
            for answer in self._engine.generate(job.request):
                if job.abandoned or self._stopping:
                    raise Closed("The node is shutting down.")
                job.deliver(answer)
            job.deliver(None)
        except (InputError, Closed) as error:
            job.deliver(error)
        except Exception as error:  # noqa: BLE001 - one request that fails must not stop the node
            job.deliver(EngineError(f"The engine failed on this request: {plain(repr(error), 300)}"))
