"""What the audit catches, and how near an honest volunteer comes to a ban.

The engines generate real rollouts, and the auditor's own code measures and judges them. The measures are kept
in the work folder, so that other thresholds can be judged without generating again.
"""

import copy
import json
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import torch
import transformers

from benchmark import cheats, table
from benchmark.cheats import Draw, Drawn
from benchmark.runs import SMOL, cast, last_step
from pulse_p2p.engines.drawing import sampling
from pulse_p2p.records.work import GUMBEL, Row, Sampling, derive_seed
from pulse_p2p.rollouts.trainer.audit.margins import sensitivity
from pulse_p2p.rollouts.trainer.audit.measuring import measure
from pulse_p2p.rollouts.trainer.audit.suspicion import WITH_EXPERTS, Suspicion, Thresholds
from pulse_p2p.rollouts.trainer.scheduling.drafts import Stretch

_HONEST_TOKENS, _CALIBRATION_TOKENS, _CHEATS = 100_000, 10_000, 200
_LENGTH, _SHORT = 128, 32  # of an honest rollout and of a cheat's, at most
_TRIALS, _PATIENCE = 1000, 500  # volunteers that are drawn from a kind's rollouts, and the tokens of each
_TEXTS = [
    "The sum of 17 and 26 is",
    "It was late in the evening when",
    "def parse(line):",
    "The Roman Empire",
]
_QUESTIONS = [
    "What is 12 times 7? Show your work.",
    "Write a short story.",
    "Why is the sky blue?",
    "How do I sort a list?",
]
_SETTINGS: list[dict[str, Any]] = [
    {},
    {"temperature": 0.7, "top_p": 0.9},
    {"top_k": 20, "repetition_penalty": 1.1},
    {"temperature": 1.2, "min_p": 0.05},
]

_Measures = list[tuple[list[float], list[float]]]  # the gaps and margins of each rollout
_Kinds = Iterator[tuple[str, Callable[[], _Measures]]]


def report(work: Path) -> None:
    transformers.logging.disable_progress_bar()
    for name, kinds, default in (("SmolLM2", _smol, Thresholds()), ("experts", _experts, WITH_EXPERTS)):
        path = work / f"audit-{name}.json"
        found: dict[str, _Measures] = json.loads(path.read_text()) if path.exists() else {}
        for kind, measured in kinds(work) if "done" not in found else ():
            found[kind] = found.get(kind) or measured()
            path.write_text(json.dumps(found))
        path.write_text(json.dumps(found | {"done": []}))
        _judge(name, {kind: each for kind, each in found.items() if each}, default)
    _cost()


def _judge(name: str, found: dict[str, _Measures], default: Thresholds) -> None:
    first = next(iter(found.values()))
    gaps, margins = ([value for each in first for value in each[n]][:_CALIBRATION_TOKENS] for n in (0, 1))
    both = default, default.calibrated(gaps, margins)
    print(f"\n{name}: by default {both[0]}; calibrated {both[1]}")
    table.heading("honest", "tokens", "same token", "largest margin", "bans, highest score", "calibrated")
    for kind, rollouts in ((k, each) for k, each in found.items() if k.startswith("honest")):
        margins = [margin for _, each in rollouts for margin in each]
        same = f"{margins.count(0) / len(margins):.1%}"
        table.row(
            kind, f"{len(margins):,}", same, f"{max(margins):.2f}", *(_nearest(rollouts, t) for t in both)
        )
    table.heading("cheat", "rollouts", f"caught in the first, within {_PATIENCE} tokens", "calibrated")
    for kind, rollouts in ((k, each) for k, each in found.items() if not k.startswith("honest")):
        table.row(kind, str(len(rollouts)), *(_caught(rollouts, limits) for limits in both))


def _nearest(rollouts: _Measures, limits: Thresholds) -> str:
    """The score is the higher of the two, as a share of its limit."""
    suspicion, bans, highest = Suspicion(), 0, 0.0
    for gap, margin in (pair for each in rollouts for pair in zip(*each, strict=True)):
        is_proved = suspicion.add([gap], [margin], limits)
        highest = max(highest, suspicion.gaps / limits.gap_limit, suspicion.margins / limits.margin_limit)
        suspicion, bans = (Suspicion(), bans + 1) if is_proved else (suspicion, bans)
    return f"{bans}, {highest:.0%}"


def _caught(rollouts: _Measures, limits: Thresholds) -> str:
    def is_caught(random: Random) -> bool:
        suspicion = Suspicion()
        while (left := _PATIENCE - suspicion.tokens) > 0:
            gaps, margins = random.choice(rollouts)
            if suspicion.add(gaps[:left], margins[:left], limits):
                return True
        return False

    first = statistics.mean(bool(Suspicion().add(*each, limits)) for each in rollouts)
    return f"{first:.1%}, {statistics.mean(is_caught(Random(n)) for n in range(_TRIALS)):.1%}"


def _smol(work: Path) -> _Kinds:
    words = transformers.AutoTokenizer.from_pretrained(SMOL)
    chats = [[{"role": "user", "content": text}] for text in _QUESTIONS]
    prompts = words(_TEXTS).input_ids + words.apply_chat_template(chats, add_generation_prompt=True).input_ids
    hub = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.bfloat16).eval()
    behind, model = copy.deepcopy(hub), copy.deepcopy(hub)
    for each, weights in zip((behind, model), last_step(work), strict=True):
        each.load_state_dict(cast(weights), strict=False)
    trial = _Trial(model, prompts, words.eos_token_id, words.encode(" The answer is 4"))
    yield from trial.on_transformers(0.35, 0.15, 0.3)
    for name, other in (
        ("1 step behind", behind),
        ("16 steps behind", hub),
        ("4-bit", cheats.rounded(model, 7, 32)),
    ):
        yield name, partial(trial.drawn_by, other)
    with cheats.by_vllm(model, work) as draw:
        yield "honest: vLLM", lambda: trial.measured(trial.honest(draw, 0.2, mixed=True))
        yield from trial.cheating("vLLM", draw)


def _experts(work: Path) -> _Kinds:
    pages = sorted((Path(__file__).parents[2] / "docs").rglob("*.md"))
    paragraphs = [
        list(each) for page in pages for each in page.read_bytes().split(b"\n\n") if each[:1].isalpha()
    ]
    model = cheats.mixture_of_experts(paragraphs).bfloat16()
    trial = _Trial(model, [each[:24] for each in paragraphs[:40]], cheats.END, list(b" 42.\n"))
    yield from trial.on_transformers(0.5, 0.5, 0.5)


class _Trial:
    def __init__(self, model: Any, prompts: list[list[int]], end: int, answer: list[int]) -> None:
        assert len(answer) == 5
        self._model, self._auditor = model, copy.deepcopy(model).float()
        self._prompts, self._end, self._answer, self._seeds = prompts, end, answer, 0

    def on_transformers(self, usual: float, other: float, in_bf16: float) -> _Kinds:
        """The arguments are shares of the honest tokens."""
        draw, eager = cheats.by_transformers(self._model, 32), copy.deepcopy(self._model)
        eager.set_attn_implementation("eager")
        few, many = cheats.by_transformers(eager, 11), cheats.by_transformers(self._model, 128)
        yield "honest: 32 places", lambda: self.measured(self.honest(draw, usual))
        yield (
            "honest: 11 places, eager, truncated",
            lambda: self.measured(self.honest(few, other, mixed=True)),
        )
        yield "honest: 128 places, audited in bf16", lambda: self.measured(self.honest(many, in_bf16), eager)
        yield from self.cheating("transformers", many)
        yield "8-bit", partial(self.drawn_by, cheats.rounded(self._model, 127))

    def cheating(self, engine: str, draw: Draw) -> _Kinds:
        random, cache = Random(0), list[Drawn]()

        def changed(change: Callable[[Drawn], Drawn]) -> _Measures:
            cache[:] = cache or [
                each for each in draw(self._rows(_CHEATS, _SHORT)) if len(each[1].tokens) > 5
            ]
            return self.measured(map(change, cache))

        def heated(factor: float) -> _Measures:
            return self.measured(
                cheats.at_another_temperature(draw, self._rows(_CHEATS // 2, _SHORT), factor)
            )

        changes: dict[str, Callable[[Drawn], Drawn]] = {
            "its own seed": cheats.with_its_own_seed,
            "a forced answer": partial(cheats.with_an_answer, answer=self._answer),
            "an early end": partial(cheats.ended_early, end=self._end, random=random),
            "a third choice": partial(cheats.with_a_third_choice, model=self._model, random=random),
        }
        yield from ((f"{name}: {engine}", partial(changed, change)) for name, change in changes.items())
        yield from (
            (f"temperature {factor:.2f}: {engine}", partial(heated, factor)) for factor in (2 / 3, 4 / 3)
        )

    def drawn_by(self, model: Any) -> _Measures:
        return self.measured(cheats.by_transformers(model, 64)(self._rows(64, _SHORT)))

    def honest(self, draw: Draw, share: float, *, mixed: bool = False) -> list[Drawn]:
        drawn: list[Drawn] = []
        while (left := int(share * _HONEST_TOKENS) - sum(len(part.tokens) for _, part in drawn)) > 0:
            drawn += draw(self._rows(max(left // _LENGTH, 16), _LENGTH, mixed=mixed))
        return drawn

    def measured(self, rollouts: Iterable[Drawn], auditor: Any = None) -> _Measures:
        found = []
        for row, part in rollouts:
            (each,) = measure(
                lambda _: auditor or self._auditor, row, part, [Stretch(0, "", 1, True, GUMBEL)]
            )
            gaps = each.gaps if any(part.logprobs) else [0.0] * len(part.tokens)
            found.append((gaps, [margin / sensitivity(row.sampling) for margin in each.margins]))
        return found

    def _rows(self, count: int, length: int, *, mixed: bool = False) -> list[Row]:
        rows = []
        for number in range(self._seeds, self._seeds + count):
            settings = _SETTINGS[number // len(self._prompts) % len(_SETTINGS)] if mixed else {}
            prompt = tuple(self._prompts[number % len(self._prompts)])
            rows.append(
                Row(prompt, derive_seed(number), Sampling(length, end_tokens=(self._end,), **settings))
            )
        self._seeds += count
        return rows


def _cost() -> None:
    """The share of an engine's time that goes into the noise and its argmax."""
    model, draw, spent = transformers.AutoModelForCausalLM.from_pretrained(SMOL).eval(), sampling.draw, []

    def timed(*given: Any) -> torch.Tensor:
        began = time.perf_counter()
        tokens = draw(*given)
        spent.append(time.perf_counter() - began)
        return tokens

    sampling.draw = timed  # type: ignore[assignment]
    table.heading("rows", "a step", "its draw", "share")
    for count in (1, 1, 32, 128):  # the first loads the kernel
        spent.clear()
        began = time.perf_counter()
        cheats.by_transformers(model, count)([Row((504, 2), seed, Sampling(24)) for seed in range(count)])
        step, drawing = (time.perf_counter() - began) / len(spent), statistics.mean(spent)
        table.row(str(count), f"{1000 * step:.0f} ms", f"{1000 * drawing:.2f} ms", f"{drawing / step:.1%}")
    sampling.draw = draw
