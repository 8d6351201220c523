"""The demo's script: train on volunteers' rollouts, kill one, add another, and ask a question."""

import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from queue import SimpleQueue

import torch

from pulse_p2p.demo.engine import Choice, Watch
from pulse_p2p.demo.grpo import Grpo
from pulse_p2p.demo.process import NodeProcess
from pulse_p2p.errors import InputError, PulseError
from pulse_p2p.nodes.events import Event, event
from pulse_p2p.nodes.trainer.publisher import Publisher
from pulse_p2p.rollouts.rollout import Rollout

LEARNING_RATE = 3e-6
QUESTION = "What is the capital of France?"

_LOOPBACK = "127.0.0.1:0"
_ENGINE_SECONDS = 1800  # a server's first start on a GPU compiles kernels


def run(model: str, steps: int, report: Callable[[Event], None], engine: Choice | None = None) -> None:
    """Raises if any volunteer's weights ever differ from the trainer's. Volunteer A runs `engine`."""
    started = time.monotonic()
    with ExitStack() as stack:
        report(
            event(
                "note", text=f"Loading {model}: fp32 master, bf16 published, learning rate {LEARNING_RATE:g}."
            )
        )
        trainer = Grpo(model, LEARNING_RATE)
        if not trainer.tokenizer.chat_template:
            raise InputError(
                f"{model} has no chat template, which the demo's question needs. Use a chat model."
            )
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pulse-demo-")))
        swarm = stack.enter_context(_Swarm(folder, report, engine))
        report(
            event("note", text="Starting three volunteers, each a process with its own daemon, on loopback.")
        )
        if engine:
            report(
                event("note", text=f"A runs {engine.title} on {engine.device}, which takes a while to start.")
            )
        swarm.start("A", "B", "C")
        swarm.publish(trainer, 0, None)
        for step in range(1, steps + 1):
            if step == steps // 2:
                swarm.volunteers.pop("C").stop(kill=True)
                report(event("note", text="Killed volunteer C with SIGKILL."))
            if step == steps // 2 + 2:
                report(event("note", text="Restarting C from its home folder, and adding volunteer D."))
                swarm.catch_up("C", "D")
            swarm.publish(trainer, step, trainer.step(swarm.generate))
        swarm.ask()
        if swarm.watch:
            report(swarm.watch.summary())
    report(event("note", text=f"Done in {time.monotonic() - started:.0f} s. Every digest matched."))


def _threads() -> int:
    """For each volunteer. Threads that outnumber the cores wait for each other."""
    return max(torch.get_num_threads() // 4, 1)


class _Swarm(ExitStack):
    def __init__(self, folder: Path, report: Callable[[Event], None], engine: Choice | None) -> None:
        super().__init__()
        self.watch = Watch("A", engine) if engine else None
        self.volunteers: dict[str, NodeProcess] = {}
        self._folder, self._report = folder, report
        self._events, self._digest = SimpleQueue[Event](), ""  # the trainer's, and its last version's
        self._rollouts: list[Rollout] = []  # of the last step
        self._publisher = self.enter_context(
            Publisher(folder / "trainer", _LOOPBACK, torch.bfloat16, name="demo", on_event=self._events.put)
        )
        self.callback(self._stop_all)

    def start(self, *names: str) -> None:
        for name in names:
            arguments = ["serve", "--home", str(self._folder / name), "--listen", _LOOPBACK, "--name", name]
            # With --verify, the digest that a volunteer reports is hashed from its own memory.
            arguments += ["--verify"]
            arguments += [] if torch.accelerator.is_available() else ["--device=cpu"]
            arguments += self.watch.engine.arguments if self.watch and name == self.watch.name else []
            environment = {"PULSE_INVITE": self._publisher.invite, "OMP_NUM_THREADS": str(_threads())}
            self.volunteers[name] = NodeProcess(f"Volunteer {name}", arguments, environment)
        for name in names:
            self.volunteers[name].wait("ready")

    def publish(self, trainer: Grpo, step: int, reward: float | None) -> None:
        version = self._publisher.publish(trainer.model, step).result()
        while (published := self._events.get())["event"] != "published":
            pass
        self._digest = published["digest"]
        synced = [self._synced(name, version) for name in self.volunteers]
        self._report(
            event(
                "spread",
                **{
                    key: published[key]
                    for key in ("version", "step", "digest", "changed", "patch_bytes", "full_bytes")
                },
                reward=reward,
                rollouts=dict(sorted(Counter(self._names(self._rollouts)).items())),
                seconds=max(each["time"] for each in synced) - published["time"],
                bytes_from_trainer=sum(each["bytes_from_trainer"] for each in synced),
                bytes_from_peers=sum(each["bytes_from_peers"] for each in synced),
                matching=len(synced),
            )
        )
        serving = {
            name: each.wait("serving", version, _ENGINE_SECONDS) for name, each in self.volunteers.items()
        }
        if watch := self.watch:
            watch.see(serving[watch.name], trainer.model, self._names(self._rollouts).count(watch.name))

    def catch_up(self, *names: str) -> None:
        self.start(*names)
        for name in names:
            last = self._synced(name, self._publisher.version)
            self.volunteers[name].wait("serving", last["version"])
            fetched = sum(
                e.get("bytes_from_trainer", 0) + e.get("bytes_from_peers", 0)
                for e in self.volunteers[name].events
            )
            self._report(
                event("caught_up", name=name, version=last["version"], via=last["via"], bytes=fetched)
            )

    def generate(self, prompt: list[int], count: int, length: int) -> list[list[int]]:
        self._rollouts = self._publisher.generate(prompt, n=count, max_tokens=length)
        return [rollout.token_ids for rollout in self._rollouts]

    def ask(self) -> None:
        chat = [{"role": "user", "content": QUESTION}]
        (reply,) = self._publisher.generate(chat, temperature=0, max_tokens=16)
        (name,) = self._names([reply])
        self._report(
            event("answered", name=name, version=reply.version, question=QUESTION, answer=reply.text)
        )

    def _names(self, rollouts: list[Rollout]) -> list[str]:
        names = {volunteer.id: volunteer.name for volunteer in self._publisher.volunteers}
        return [names[rollout.volunteer] for rollout in rollouts]

    def _synced(self, name: str, version: int) -> Event:
        synced = self.volunteers[name].wait("synced", version)
        if synced["digest"] != self._digest:
            raise PulseError(f"Volunteer {name} holds other weights than the trainer at version {version}.")
        return synced

    def _stop_all(self) -> None:
        with ThreadPoolExecutor() as threads:
            list(threads.map(NodeProcess.stop, self.volunteers.values()))
