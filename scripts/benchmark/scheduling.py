"""The trainer's scheduler under a large swarm. The volunteers and the clock are simulated; its work is real.

Each call that the network thread would make is timed, with the decoding of a result.
"""

import gc
import math
import random
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import transformers

import pulse_p2p
from benchmark import table
from benchmark.fleet import World
from pulse_p2p.nodes.trainer.publisher import parts_of
from pulse_p2p.rollouts import protocol
from pulse_p2p.rollouts.trainer.scheduling.outputs import Answer, Output

_VOLUNTEERS, _WAITING = 2000, 100_000
_STEP, _SPREAD, _PLACES = 0.04, 2.0, (4, 8, 16)  # seconds a token, from half to twice that
_SHORTEST, _LONGEST, _GROUP = 10, 300, 4  # seconds at the middle speed
_VERSION_SECONDS, _ARRIVAL_SECONDS = 30, (3, 10)
_WARMING, _WINDOW, _LEAVING = 300, 300, 0.1
_CONTROL_SECONDS = 120


class _Swarm(World):
    def __init__(self, volunteers: int, waiting: int, *, spans: bool) -> None:
        super().__init__(delay=0.05)
        self.seconds: list[float] = []
        self.capacity = self.answered = 0.0
        self._random, self._spans = random.Random(1), spans
        self._is_counting, self._wanted, self._asked = False, waiting, 0
        for _ in range(volunteers):
            self.at(self.now + self._random.uniform(0, 60), self._come)
        for _ in range(round(_LEAVING * volunteers)):
            self.at(self.now + _WARMING + self._random.uniform(0, _WINDOW), self._swap)
        self.at(self.now, self._publish)

    def measure(self) -> None:
        for second in range(_WARMING + _WINDOW):
            while self.scheduler.state.lanes.rows < self._wanted:
                seconds = _SHORTEST * (_LONGEST / _SHORTEST) ** self._random.random()
                self.ask(_GROUP, tokens=round(seconds / _STEP), spans=self._spans)
            self._is_counting = second >= _WARMING
            self.run(1)
            self.capacity += self._is_counting * sum(v.size / v.step for v in self.volunteers.values())

    def call(self, name: str, *arguments: Any) -> Any:
        started = time.thread_time()
        found = super().call(name, *arguments)
        if name == "poll":
            for message in (each.message for each in found if hasattr(each, "message")):
                protocol.MESSAGES.encode(message)
        self.seconds.append(time.thread_time() - started)
        return found

    def hear(self, name: str, message: protocol.FromVolunteer) -> None:
        if isinstance(message, protocol.Results):
            raw, started = protocol.MESSAGES.encode(message), time.thread_time()
            decoded: Any = protocol.MESSAGES.decode(raw)
            super().hear(name, decoded)
            self.seconds[-1] = time.thread_time() - started
        else:
            super().hear(name, message)

    def put_out(self, output: Output) -> None:
        assert isinstance(output, Answer), output
        self.answered += self._is_counting * sum(draft.count for draft in output.bundle.drafts)

    def _come(self) -> None:
        step = _STEP * _SPREAD ** self._random.uniform(-1, 1)
        self.join(f"v{next(self._numbers)}", step, self._random.choice(_PLACES))

    def _swap(self) -> None:
        self.leave(self._random.choice(list(self.volunteers)))
        self._come()

    def _publish(self) -> None:
        self.head += 1
        for name in self.volunteers:
            self.at(self.now + self._random.uniform(*_ARRIVAL_SECONDS), partial(self.upgrade, name))
        self.at(self.now + _VERSION_SECONDS, self._publish)


def report(work: Path) -> None:
    table.heading(
        "volunteers",
        "waiting",
        "`span_versions`",
        "of capacity",
        "99.9% of calls",
        "longest",
        "over 10 ms",
        "of a core",
    )
    _simulate(_VOLUNTEERS // 10, _WAITING // 10, spans=False)
    _simulate(_VOLUNTEERS // 10, _WAITING // 10, spans=True)
    _simulate(_VOLUNTEERS, _WAITING, spans=True)
    _control()
    table.heading("`submit` calls", "all queued after", "processor time while they wait")
    for calls in (2_000, 20_000):
        _submit(calls, work)


def _simulate(volunteers: int, waiting: int, *, spans: bool) -> None:
    swarm = _Swarm(volunteers, waiting, spans=spans)
    gc.disable()  # or the simulated volunteers' objects would be swept on the scheduler's time
    try:
        swarm.measure()
    finally:
        gc.enable()
    calls = sorted(swarm.seconds)
    table.row(
        f"{volunteers:,}",
        f"{waiting:,}",
        "on" if spans else "off",
        f"**{swarm.answered / swarm.capacity:.0%}**",
        *_tail(calls),
        f"{sum(calls) / (_WARMING + _WINDOW):.0%}",
    )


def _control() -> None:
    """One fixed sum, again and again. Whatever makes that slow is the machine's doing."""
    calls, until = [], time.monotonic() + _CONTROL_SECONDS
    while time.monotonic() < until:
        started = time.thread_time()
        sum(range(20_000))
        calls.append(time.thread_time() - started)
    table.row("a fixed sum instead", "", "", "", *_tail(sorted(calls)), "")


def _tail(calls: list[float]) -> tuple[str, str, str]:
    usual, slow = calls[math.floor(0.999 * len(calls))], sum(seconds > 0.01 for seconds in calls)
    return f"{1000 * usual:.1f} ms", f"{1000 * calls[-1]:.1f} ms", f"**{slow}** of {len(calls):,}"


def _submit(calls: int, work: Path) -> None:
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes))
    with tempfile.TemporaryDirectory(dir=work) as home, pulse_p2p.Publisher(home, "127.0.0.1:0") as publisher:
        publisher.publish(model.bfloat16()).result()
        lanes, started = parts_of(publisher).gateway.dispatcher.scheduler.state.lanes, time.monotonic()
        pending = [publisher.submit([1, 2, 3], max_tokens=8) for _ in range(calls)]
        while lanes.rows < len(pending):
            time.sleep(0.01)
        queued, before = time.monotonic() - started, time.process_time()
        time.sleep(10)
        table.row(f"{calls:,}", f"{queued:.1f} s", f"{(time.process_time() - before) / 10:.1%} of a core")
