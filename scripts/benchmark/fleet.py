"""The real scheduler with modelled volunteers, on a fake clock.

A volunteer draws one token for each of its rows every `step` seconds. A token is its place in the rollout,
modulo 9, and its log-probability is minus its version. So a rollout shows whether it was pieced together
rightly.
"""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from pulse_p2p.errors import PeerError
from pulse_p2p.limits import MAX_CONTEXT
from pulse_p2p.records.work import Part, Row, Sampling, scored
from pulse_p2p.rollouts.protocol import Ended, FromVolunteer, HandedBack, Ready, Results, Task, Withdraw
from pulse_p2p.rollouts.trainer.scheduling.bundles import Bundle, Versions
from pulse_p2p.rollouts.trainer.scheduling.outputs import Output, Tell
from pulse_p2p.rollouts.trainer.scheduling.scheduler import Scheduler
from pulse_p2p.rollouts.trainer.standing import Standing

VOCABULARY, END = 10, 9


@dataclass(eq=False)
class _Job:
    task: Task
    rows: dict[int, tuple[int, int]]  # the places of the first token that is unsent, and of the end
    started: dict[int, int] = field(default_factory=dict)  # the volunteer's step at that token


class Volunteer:
    def __init__(
        self,
        world: "World",
        name: str,
        step: float,
        size: int,
        *,
        error: str = "",
        context: int = MAX_CONTEXT,
    ) -> None:
        self.name, self.step, self.size, self.error = name, step, size, error
        self.version = self.arrived = world.head
        self.jobs: dict[int, _Job] = {}
        self.sizes: list[int] = []  # of the tasks that it was given
        self.drawn, self.context = 0, context
        self._world, self._ready = world, Ready(0, 0)
        self._waiting: deque[tuple[_Job, int]] = deque()
        self._ends: list[tuple[int, int, int]] = []  # the step, task and row
        self._running = self._steps = self._alarms = 0
        self._stepped_at = self._sent_at = world.now
        self._seconds = 1.0

    def told(self, message: Task | Withdraw) -> None:
        self._advance()
        if isinstance(message, Withdraw):
            if job := self.jobs.get(message.task):
                for row in message.rows:
                    job.rows.pop(row, None)
                    self._running -= job.started.pop(row, None) is not None
                self._end_if_empty(job)
        else:
            self._take(message)
        self.work()

    def hand_back(self, task: int, row: int) -> None:
        self._advance()
        self._report([job := self.jobs[task]])
        if job.rows.pop(row, None):
            self._running -= job.started.pop(row, None) is not None
            self._world.say(self, HandedBack(task, (row,)))
            self._end_if_empty(job)

    def work(self) -> None:
        self._advance()
        while self._ends and self._ends[0][0] <= self._steps:
            _, task, row = heapq.heappop(self._ends)
            if task in self.jobs:
                self.hand_back(task, row)  # unless it has ended, as the report will show
        if self._world.now >= self._sent_at + self._seconds - 1e-9:
            self._report(list(self.jobs.values()))
            self._sent_at = self._world.now
        is_held = self.arrived > self.version and any(
            j.started and not j.task.spans for j in self.jobs.values()
        )
        if self.arrived > self.version and not is_held:
            self._report(list(self.jobs.values()))
            self.version = self.arrived
        ready = Ready(self.version, self.size, is_held, (), self.context)
        if ready != self._ready:
            self._ready = ready
            self._world.say(self, ready)
        self._admit(is_held=is_held)
        self._alarms += 1
        if self._running and self.step < math.inf:
            ends_at = self._stepped_at + (self._ends[0][0] - self._steps) * self.step
            reports_at = max(self._sent_at + self._seconds, self._stepped_at + self.step)
            self._world.at(min(ends_at, reports_at), partial(self._wake, self._alarms))

    def _wake(self, alarm: int) -> None:
        if alarm == self._alarms and self._world.volunteers.get(self.name) is self:
            self.work()

    def _advance(self) -> None:
        if not self._running:
            self._stepped_at = self._world.now
        elif steps := int((self._world.now - self._stepped_at) / self.step + 1e-6):
            self._steps, self._stepped_at = self._steps + steps, self._stepped_at + steps * self.step
            self.drawn += steps * self._running

    def _take(self, message: Task) -> None:
        # Prompts have two tokens, so what is beyond them was drawn before.
        spans = ((len(row.prompt) - 2, row.sampling.max_tokens) for row in message.rows())
        rows = {n: (start, start + left) for n, (start, left) in enumerate(spans)}
        job, self._seconds = _Job(message, rows), 0.0 if message.streamed else message.report_seconds
        self.sizes.append(len(rows))
        if self.error:
            self._world.say(self, Ended(job.task.id, self.error))
        else:
            self.jobs[job.task.id] = job
            self._waiting.extend((job, row) for row in rows)

    def _admit(self, *, is_held: bool) -> None:
        while self._waiting:
            job, row = self._waiting[0]
            is_outrun = job.task.pinned and job.task.min_version != self.version
            if row not in job.rows or row in job.started:
                self._waiting.popleft()
            elif not (job.task.alone or job.started) and (
                is_outrun or (is_held and not job.task.spans and not job.task.pinned)
            ):
                self._world.say(self, HandedBack(job.task.id, tuple(job.rows)))
                job.rows.clear()
                self._end_if_empty(job)
            elif self._running and (
                job.task.alone
                or any(other.task.alone and other.started for other in self.jobs.values())
                or (self._running >= self.size and not job.started)
            ):
                return
            else:
                for row, (start, stop) in job.rows.items():
                    job.started[row] = self._steps
                    heapq.heappush(
                        self._ends, (self._steps + min(stop, self.context - 2) - start, job.task.id, row)
                    )
                self._running += len(job.rows)

    def _report(self, jobs: list[_Job]) -> None:
        if drawn := [(job, part) for job in jobs for part in self._parts(job)]:
            tasks, parts = tuple(job.task.id for job, _ in drawn), tuple(part for _, part in drawn)
            self._world.say(self, Results(tasks, parts, (bytes(64),) * len(parts)))
        for job in dict.fromkeys(job for job, _ in drawn):
            self._end_if_empty(job)

    def _parts(self, job: _Job) -> list[Part]:
        parts = []
        for row, since in list(job.started.items()):
            start, stop = job.rows[row]
            if count := min(self._steps - since, min(stop, self.context - 2) - start):
                drawn = scored(np.arange(start, start + count) % 9, -self.version)
                parts.append(Part(row, drawn, last=start + count == stop, version=self.version))
                job.rows[row], job.started[row] = (start + count, stop), self._steps
                if start + count == stop:
                    del job.rows[row], job.started[row]
                    self._running -= 1
        return parts

    def _end_if_empty(self, job: _Job) -> None:
        if not job.rows:
            self._world.say(self, Ended(self.jobs.pop(job.task.id).task.id))


class World:
    """A message takes `delay` seconds each way. Every call to the scheduler goes through `call`."""

    def __init__(self, delay: float = 0.0) -> None:
        self.now, self.head, self.delay = 100.0, 1, delay
        self.volunteers: dict[str, Volunteer] = {}
        self.outputs: list[Output] = []
        self.standings: dict[str, Standing] = {}
        self.scheduler = Scheduler(lambda: Versions(self.head, self.head, lambda _: True))
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = itertools.count()
        self._polls_at = math.inf

    def at(self, when: float, event: Callable[[], None]) -> None:
        heapq.heappush(self._events, (max(when, self.now), next(self._numbers), event))

    def run(self, seconds: float) -> None:
        until = self.now + seconds
        while (soonest := min(self._polls_at, self._events[0][0] if self._events else math.inf)) <= until:
            self.now = max(self.now, soonest)
            if self._events and self._events[0][0] <= self._polls_at:
                heapq.heappop(self._events)[2]()
            else:
                self._poll()
        self.now = until

    def call(self, name: str, *arguments: Any) -> Any:
        self._polls_at = self.now
        return getattr(self.scheduler, name)(*arguments, self.now)

    def join(self, name: str, step: float = 0.1, size: int = 8, **options: Any) -> Volunteer:
        self.volunteers[name] = volunteer = Volunteer(self, name, step, size, **options)
        self.call("connected", self.standings.setdefault(name, Standing(name, name)))
        volunteer.work()
        return volunteer

    def leave(self, name: str) -> None:
        del self.volunteers[name]
        self.call("disconnected", name)

    def upgrade(self, name: str) -> None:
        if volunteer := self.volunteers.get(name):
            volunteer.arrived = self.head
            volunteer.work()

    def ask(self, count: int, rows: int = 1, tokens: int = 10, **options: Any) -> list[Bundle]:
        """Of one prompt."""
        prompt, sampling = (1, next(self._numbers)), Sampling(max_tokens=tokens, end_tokens=(END,))
        options = {"min_version": 1} | options
        bundles = [Bundle((Row(prompt, n, sampling),) * rows, VOCABULARY, **options) for n in range(count)]
        self.call("add", bundles)
        return bundles

    def say(self, volunteer: Volunteer, message: FromVolunteer) -> None:
        self._send(volunteer, lambda: self.hear(volunteer.name, message))

    def hear(self, name: str, message: FromVolunteer) -> None:
        try:
            self.call("received", name, message)
        except PeerError as error:
            self.ban(name, str(error))

    def ban(self, name: str, reason: str) -> None:
        self.standings[name].banned = self.standings[name].banned or reason
        self.call("review", self.standings[name])

    def put_out(self, output: Output) -> None:
        self.outputs.append(output)

    def _send(self, volunteer: Volunteer, deliver: Callable[[], None]) -> None:
        self.at(
            self.now + self.delay,
            lambda: deliver() if self.volunteers.get(volunteer.name) is volunteer else None,
        )

    def _poll(self) -> None:
        outputs = self.call("poll")
        self._polls_at = self.now + max(self.scheduler.tick, 1e-3)
        for output in outputs:
            if isinstance(output, Tell):
                volunteer = self.volunteers[output.peer]
                self._send(volunteer, partial(volunteer.told, output.message))
            else:
                self.put_out(output)
