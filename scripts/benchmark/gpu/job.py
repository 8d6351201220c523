"""The stages of the job, in their order. Version 2 warms up the kernels, and version 3 is timed."""

import gc
import logging
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from random import Random
from timeit import timeit
from typing import Any
from unittest import mock

import torch
import transformers

import cuda_ops
from benchmark.gpu.cases import CASES, Case
from benchmark.gpu.pair import Pair
from benchmark.gpu.report import HOST, MEMORY, PCIE, Report, Skipped
from cuda_ops import attention, dispatch
from cuda_ops.changes import as_bits
from pulse_p2p.engines.hf.engine import TransformersEngine
from pulse_p2p.engines.hf.loading import targets_in
from pulse_p2p.nodes.volunteer.updater import Updater
from pulse_p2p.records.work import GUMBEL, Failure, Row, Sampling
from pulse_p2p.rollouts.trainer.audit.measuring import Measured
from pulse_p2p.rollouts.trainer.audit.reader import Reader, Sample
from pulse_p2p.rollouts.trainer.audit.room import Rooms
from pulse_p2p.rollouts.trainer.audit.suspicion import WITH_EXPERTS, Reading, Scores, Thresholds, judge
from pulse_p2p.rollouts.trainer.audit.verdicts import turns_of
from pulse_p2p.rollouts.trainer.scheduling.drafts import Draft
from pulse_p2p.text import size

_STAGES = "begin", "load", "warm_up", "train", "publish", "generate", "update", "compare", "audit"
_PAUSE_SECONDS, _STEP_LIMITS, _PINNED_BYTES = 0.05, 2, 256 * 10**6
_SLICE = 1 << 25  # weights whose optimizer state is held at once
_MOST_TOKENS, _AUDITED = 256, 7
_GRID_ERROR = 0.02  # of a tensor's largest weight: half of the grid's widest step, and bf16's rounding


def run(name: str) -> bool:
    """Whether every stage was right, and met its target."""
    logging.basicConfig(level=logging.WARNING)
    torch.manual_seed(0)
    with ExitStack() as stack:
        if torch.cuda.is_available():
            device = torch.device("cuda", torch.cuda.current_device())
            case, where = CASES[name].fitted(device), torch.cuda.get_device_name(device)
        else:
            device, case = torch.device("cpu"), CASES[name].tiny()
            where = "no GPU, so a tiny model in Triton's interpreter, whose times say nothing about one"
            stack.enter_context(mock.patch.object(dispatch, "DEVICES", {"cpu"}))
            stack.enter_context(mock.patch("pulse_p2p.updates.sites.is_on_host", lambda _: False))
            stack.enter_context(mock.patch("pulse_p2p.engines.drawing.sampling.draw", cuda_ops.gumbel_argmax))
        layers, most = (each.shape["num_hidden_layers"] for each in (case, CASES[name]))
        print(f"\n## {name}, with {layers} of {most} layers: {where}")
        print(f"torch {torch.__version__}, transformers {transformers.__version__}")
        stack.enter_context((job := Job(case, device)).pair.history.keeping(1))
        for stage in _STAGES:
            with job.report.stage(stage):
                getattr(job, stage)()
        return job.report.is_clean


class Job:
    def __init__(self, case: Case, device: torch.device) -> None:
        self.case, self.device, self.report = case, device, Report(device)
        self.model = case.model(device)
        self.nbytes = sum(tensor.nbytes for tensor in self.model.parameters())
        self.engine: Any = TransformersEngine(device, case.places)
        self.pair = Pair(self.model, is_on_grid=case.is_on_grid)
        self.updater = Updater(self.engine, self.pair.writer, lambda: None)
        self.rows: list[Row] = []
        self.drafts: dict[int, Draft] = defaultdict(Draft)
        self._random = Random(0)

    def begin(self) -> None:
        seconds = self.report.seconds(lambda: self.pair.sign(self.pair.capture()))
        self.report.timed("the first version", seconds, self.nbytes, PCIE)
        self.report.timed("the join", self.report.seconds(self.pair.deliver), self.nbytes, PCIE)

    def load(self) -> None:
        self._need(self.pair.newest, "a version")
        self.report.timed("loading the engine", self.report.seconds(self._sync), self.nbytes, PCIE)
        reader = self.engine._batcher.reader
        self.report.check("attention's kernel", getattr(reader, "kernel", None) is attention.attend_in_place)
        if (
            self.device.type == "cuda" and "num_experts" in self.case.shape
        ):  # whose products may wait for the host
            self.report.note("CUDA graphs", "on" if reader.graphs else "off")
        elif self.device.type == "cuda":
            self.report.check("CUDA graphs", bool(reader.graphs))

    def warm_up(self) -> None:
        self._optimize()
        self.pair.sign(self.pair.capture())
        self.pair.deliver()
        self._sync()

    def train(self) -> None:
        """It reads each weight for the loss and for the gradient, and writes it."""
        self.report.timed("an optimizer step", self.report.seconds(self._optimize), 3 * self.nbytes, MEMORY)

    def publish(self) -> None:
        found: list[Any] = []
        held = self.pair.author.replica.layout.nbytes
        seconds = self.report.seconds(lambda: found.append(self.pair.capture()))
        self.report.timed("the diff, while training waits", seconds, self.nbytes + held, MEMORY)
        self.report.timed(
            "encoding and signing", self.report.seconds(lambda: self.pair.sign(*found)), held, HOST
        )
        self.report.check(
            "the GPU's changes lead to its checksums", bool(found[0].witness) and not found[0].fresh
        )
        manifest: Any = self.pair.author.last and self.pair.author.last.manifest
        share = manifest.changed / found[0].layout.count
        self.report.check(
            "the patch", share > 0, f"{size(manifest.patch.size)}, for {share:.3%} of the weights"
        )

    def generate(self) -> None:
        self._need(self.engine.version, "an engine")
        case, report = self.case, self.report
        for _ in range(case.places):
            self._add(case.prompt)
        seconds = report.seconds(lambda: self._step_until(lambda: len(self.drafts) == case.places))
        report.note("reading the prompts", f"{case.places * case.prompt / seconds:,.0f} tokens a second")
        seconds = report.median(self._step, case.steps)
        context = sum(case.prompt + draft.count - case.steps / 2 for draft in self.drafts.values())
        nbytes = self.nbytes - self.model.get_input_embeddings().weight.nbytes + context * case.token_bytes
        target = _STEP_LIMITS * report.limit(nbytes, MEMORY) if case.has_targets else None
        report.timed(f"a step of {case.places} rollouts", seconds, nbytes, MEMORY, target)

    def update(self) -> None:
        """The patch is decoded and uploaded on another thread, while the rollouts go on."""
        report, left = self.report, iter(range(2 * self.case.steps))
        with ThreadPoolExecutor(1) as network:
            delivery = network.submit(timeit, self.pair.deliver, number=1)
            self._step_until(lambda: delivery.done() or next(left, None) is None)
        report.timed(
            "the patch, into the replica", delivery.result(), self.pair.writer.replica.layout.nbytes, HOST
        )
        self._need(self.engine.version, "an engine")
        ways: list[str] = []
        seconds = report.seconds(lambda: ways.append(self._sync()))
        target = _PAUSE_SECONDS if self.case.has_targets else None
        report.timed("the pause: scatter and checksums", seconds, self.nbytes, MEMORY, target)
        report.check("the update is sparse", ways == ["sparse"])
        self.engine.abort(self.case.places - 1)
        self._add(self.case.prompt // 4, top_p=0.95)
        self._step_until(lambda: self.drafts[self.case.places].count >= self.case.steps)
        report.check("rollouts span it", len(set(self.drafts[0].versions())) == 2)
        if self.device.type == "cuda":
            pinned = torch.cuda.memory.host_memory_stats().get("allocated_bytes.peak", 0)
            report.check(f"at most {size(_PINNED_BYTES)} is pinned", pinned <= _PINNED_BYTES, size(pinned))

    @torch.no_grad()
    def compare(self) -> None:
        self._need(self.engine.version, "an engine")
        version, served = self.engine.version, self.engine.loaded.model
        layout = self.pair.history.reach()[0].served
        is_same = all(
            torch.equal(as_bits(tensor).cpu(), as_bits(self.pair.history.tensor(version, name)))
            for name, tensor in targets_in(served, layout)
        )
        self.report.check("the engine has the bits that were signed", is_same)
        pairs = zip(self.model.parameters(), served.parameters(), strict=True)
        error = max(
            float((own - other).abs().max() / own.abs().max())
            for pair in pairs
            for own, other in zip(*map(_slices, pair), strict=True)
        )
        allowed = _GRID_ERROR if self.case.is_on_grid else 0
        self.report.check("they are the trainer's weights", error <= allowed, f"off by at most {error:.2%}")

    def audit(self) -> None:
        """In the room that the trainer has left on the card, and in both precisions."""
        self._need(self.drafts, "rollouts")
        self.updater.unload()
        gc.collect()
        (rooms := Rooms(None)).published()
        reader, info = Reader(self.pair.history, rooms, None), self.pair.history.reach()[0]
        numbers = sorted({*sorted(self.drafts)[:_AUDITED], max(self.drafts)})
        samples = [Sample(self.rows[n], self.drafts[n].part(), self.drafts[n].stretches) for n in numbers]
        readings: list[list[list[Measured]]] = [[], []]
        dtype = None
        with rooms.lent():
            room = next(rooms.offers(self.nbytes, 0))
            self.report.check("the audit is on the trainer's device", room.device == self.device)
            for found in readings:
                began, unlike = time.perf_counter(), dtype
                while left := samples[len(found) :]:
                    some, dtype = reader.read(info, left, unlike=unlike)
                    found += some
                rate = sum(each.length for each in samples) / (time.perf_counter() - began)
                self.report.note(f"the audit in {dtype}", f"{rate:,.0f} tokens a second, prompts included")
        turns = [turns_of(*each)[0] for each in zip(samples, *readings, strict=True)]
        gaps, margins, *_ = Reading.joined([turn.first for turn in turns])
        count = sum(self.drafts[n].count for n in numbers)
        self.report.check("every token was replayed", len(margins) == count, f"{len(margins)} of {count}")
        self.report.note("honest gaps", f"mean {abs(gaps).mean():.3f}, largest {abs(gaps).max():.3f} nats")
        same = (margins == 0).mean()
        self.report.note("honest margins", f"{same:.1%} the same token, largest {margins.max():.3f} nats")
        limits = WITH_EXPERTS if "num_experts" in self.case.shape else Thresholds()
        self.report.check("the log-probabilities are the model's", abs(gaps).mean() <= limits.gap_allowance)
        judged = (judge(Scores(), limits, turn.first, turn.second) for turn in turns)
        self.report.check("every rollout passes", all(isinstance(each, Scores) for each in judged))

    def _optimize(self) -> None:
        """A first step of AdamW in fp32, a slice at a time, since no card has room for all its state."""

        def step(weights: torch.Tensor) -> None:
            assert weights.grad is not None
            for own, gradient in zip(_slices(weights), _slices(weights.grad), strict=True):
                master = own.float()
                master.grad = gradient.float()
                torch.optim.AdamW([master], self.case.rate).step()
                own.copy_(master)
            weights.grad = None

        tokens = torch.randint(self.case.shape["vocab_size"], (2, 64), device=self.device)
        with ExitStack() as hooks:
            for weights in self.model.parameters():
                hooks.enter_context(weights.register_post_accumulate_grad_hook(step))
            self.model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()

    def _sync(self) -> str:
        if not (serving := self.updater.update()):
            raise RuntimeError(self.updater.refusal or "No version was due.")
        return str(serving["via"])

    def _add(self, length: int, **settings: Any) -> None:
        prompt = tuple(self._random.choices(range(self.case.shape["vocab_size"]), k=length))
        self.rows.append(Row(prompt, len(self.rows), Sampling(_MOST_TOKENS, **settings)))
        self.engine.add({len(self.rows) - 1: self.rows[-1]})

    def _step(self) -> None:
        for part in self.engine.step():
            if isinstance(part, Failure):
                raise part.error
            draft = self.drafts[part.row]
            draft.add(part, "volunteer", is_first=not draft.count, noise=GUMBEL)

    def _step_until(self, is_done: Callable[[], object]) -> None:
        for _ in range(_MOST_TOKENS if self.rows else 0):
            if is_done():
                return
            self._step()

    def _need(self, thing: object, what: str) -> None:
        if not thing:
            raise Skipped(what)


def _slices(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tensor.detach().view(-1).split(_SLICE)
