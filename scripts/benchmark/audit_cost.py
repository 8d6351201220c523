"""The audit in real swarms, with default settings: the cheats that get past it, and its memory and time."""

import logging
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any

import torch
import transformers

import pulse_p2p
from benchmark import table
from benchmark.memory import mark, process_bytes
from benchmark.runs import SMOL
from pulse_p2p.demo.process import NodeProcess
from pulse_p2p.engines.hf.engine import TransformersEngine
from pulse_p2p.nodes.events import Event
from pulse_p2p.nodes.trainer.publisher import parts_of
from pulse_p2p.nodes.volunteer.node import Volunteer
from pulse_p2p.records.address import Contact
from pulse_p2p.records.work import GUMBEL, Part, Row, Sampling
from pulse_p2p.rollouts.trainer.audit.picking import LEAST_SHARE
from pulse_p2p.rollouts.trainer.scheduling.drafts import Draft
from pulse_p2p.text import size

_LOOPBACK = "127.0.0.1:0"
_IDENTITIES, _HONEST_ROLLOUTS, _ROUNDS = 10, 1000, 4
_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
_TEN_TIMES = {"hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 34, "head_dim": 128}
_TEN_TIMES |= {"num_attention_heads": 24, "num_key_value_heads": 8}
_TINY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}


def report(work: Path) -> None:
    transformers.logging.disable_progress_bar()
    cheating(work)
    memory(work)
    speed(work)


class _Forger(TransformersEngine):
    """Once it forges, it draws from seeds of its own, and reports true log-probabilities."""

    forges = False

    def add(self, rows: Mapping[int, Row], **options: Any) -> None:
        super().add({n: replace(row, seed=row.seed + self.forges) for n, row in rows.items()}, **options)


def cheating(work: Path) -> None:
    """Each rollout is a request of its own, so that none is checked again for being beside one that fails."""
    logging.getLogger("pulse_p2p").setLevel(logging.ERROR)
    config = transformers.LlamaConfig(vocab_size=1000, initializer_range=0.2, **_TINY)
    bans: dict[str, Event] = {}

    def hear(event: Event) -> None:
        bans.update({event["volunteer"]: event} if event["event"] == "banned" else {})

    with tempfile.TemporaryDirectory(dir=work) as folder, ExitStack() as stack:
        publisher = stack.enter_context(pulse_p2p.Publisher(f"{folder}/trainer", _LOOPBACK, on_event=hear))
        publisher.publish(transformers.LlamaForCausalLM(config).bfloat16())

        @contextmanager
        def joined(name: str, engine: _Forger) -> Iterator[str]:
            follower = pulse_p2p.Follower(publisher.invite, f"{folder}/{name}", _LOOPBACK, role="volunteer")
            with follower, Volunteer(follower, engine, lambda _: None):
                yield Contact.parse(follower.addresses[0]).id

        def ask(peer: str, count: int = 64) -> list[int]:
            """The ids of those that this volunteer had a part in."""
            pending = [publisher.submit([n % 7], max_tokens=32, ignore_eos=True) for n in range(count)]
            return [
                each.id for some in pending for each in some.result() if peer in each.tokens_by_volunteer()
            ]

        stack.enter_context(joined("honest", _Forger(torch.device("cpu"), 4)))
        table.heading(
            "a volunteer that forges", "identities", "forged rollouts returned: mean, most", "named"
        )
        for title, honest in (
            ("from the start", 0),
            (f"after {_HONEST_ROLLOUTS:,} rollouts", _HONEST_ROLLOUTS),
        ):
            counts, named = [], 0
            for number in range(_IDENTITIES):
                (engine := _Forger(torch.device("cpu"))).forges = not honest
                with joined(f"{honest}-{number}", engine) as peer:
                    left, forged = honest, list[int]()
                    while left > 0:
                        left -= len(ask(peer, Random(left).randint(16, 64)))
                    engine.forges = True
                    while peer not in bans:
                        forged += ask(peer)
                counts.append(len(forged))
                named += len(set(forged) & set(bans[peer]["rollouts"]))
            returned = f"{statistics.mean(counts):.1f}, {max(counts)}"
            table.row(title, _IDENTITIES, returned, f"{named} of {sum(counts)}")


def memory(work: Path) -> None:
    table.heading(
        "model", "rollouts, and their tokens", "added host memory", "of the model", "tokens a second"
    )
    for shape, lengths in (({}, [128] * 16), ({}, [2000]), (_TEN_TIMES, [64, 192])):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            nbytes, added, seconds = pool.submit(_memory, work, shape, lengths).result()
        cells = size(added), f"**{added / nbytes:.2f}**", f"{2 * sum(lengths) / seconds:.0f}"
        table.row(size(nbytes), f"{len(lengths)}, {sum(lengths):,}", *cells)


def _memory(work: Path, shape: dict[str, int], lengths: list[int]) -> tuple[int, int, float]:
    """The rollouts are made up, so each is read in both precisions. They span a step that changes 1%."""
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(_360M, **shape)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    values = 0.02 * torch.randn(1 << 20).bfloat16()
    for piece in (piece for each in model.parameters() for piece in each.data.view(-1).split(len(values))):
        piece.copy_(values[: len(piece)])
    with (
        tempfile.TemporaryDirectory(dir=work) as home,
        pulse_p2p.Publisher(home, _LOOPBACK, merge=False) as publisher,
    ):

        def step() -> None:
            for each in model.parameters():
                each.data.view(-1)[::100].mul_(1.01)
            publisher.publish(model).result()

        step()
        step()  # so that what publishing takes without an audit is in the mark
        auditor, before = parts_of(publisher).rollouts.auditor, mark("self")
        assert auditor
        with auditor.history.keeping(2):
            step()
            mark("self")
            began, findings = time.monotonic(), []
            for length in lengths:
                draft, tokens = Draft(), Random(length).choices(range(config.vocab_size), k=length - 16)
                for version, own in ((2, tokens[:24]), (3, tokens[24:])):
                    part = replace(Part.of(0, own, [-1.0] * len(own)), version=version)
                    draft.add(part, "made up", is_first=version == 2, noise=GUMBEL)
                findings.append(auditor.check(Row(tuple(range(16)), 0, Sampling(length)), draft, []))
            assert {each.result().name for each in findings} == {"DOUBTED"}
        nbytes = sum(each.nbytes for each in model.parameters())
        return nbytes, process_bytes("self", "VmHWM") - before, time.monotonic() - began


def speed(work: Path) -> None:
    """The trainer shares the volunteers' cores, so all that the audit computes is taken from them."""
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.bfloat16)
    rates: dict[float | None, list[float]] = {0: [], None: []}
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(dir=work) as folder, ExitStack() as stack:
        for turn, (audit, rounds) in enumerate([(0, _ROUNDS // 2), (None, _ROUNDS), (0, _ROUNDS // 2)]):
            with pulse_p2p.Publisher(f"{folder}/trainer", _LOOPBACK, audit=audit) as publisher:
                version = publisher.publish(model).result()
                for name in () if turn else "abcd":
                    serve = ["serve", publisher.invite, "--home", f"{folder}/{name}", "--listen", _LOOPBACK]
                    stack.callback(NodeProcess(name, serve, {"OMP_NUM_THREADS": "1"}).stop)
                while [each.version for each in publisher.volunteers] != [version] * 4:
                    time.sleep(0.5)
                _rate(publisher, 4)
                members = parts_of(publisher).rollouts.members
                while audit is None and any(e.record.share > LEAST_SHARE for e in members.standings()):
                    _rate(publisher, 64)
                rates[audit] += [_rate(publisher, 32) for _ in range(rounds)]
    without, audited = map(statistics.mean, rates.values())
    table.heading("rollouts a second with --audit 0", "by default", "of that")
    table.row(f"{without:.2f}", f"{audited:.2f}", f"**{audited / without:.0%}**")


def _rate(publisher: pulse_p2p.Publisher, tokens: int) -> float:
    began, prompts = time.monotonic(), [f"Chapter {n}. It was late in the evening when" for n in range(16)]
    return len(publisher.generate(prompts, n=8, max_tokens=tokens, ignore_eos=True)) / (
        time.monotonic() - began
    )
