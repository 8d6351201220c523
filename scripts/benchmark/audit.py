"""What the audit catches, and how often it doubts an honest volunteer.

The engines generate real rollouts, and the auditor's own code measures and judges all of them. They are kept
in the work folder with their measures, so that other thresholds can be judged without generating again.
"""

import copy
import pickle
import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from random import Random
from typing import Any

import torch
import transformers

from benchmark import cheats, table
from benchmark.cheats import Drawn
from benchmark.runs import SMOL, cast, last_step
from benchmark.streaming import VLLM
from pulse_p2p.engines.hf.products import quicken
from pulse_p2p.records.work import GUMBEL, Mixture, Row, Sampling, derive_seed
from pulse_p2p.rollouts.trainer.audit.measuring import Measured, measure
from pulse_p2p.rollouts.trainer.audit.reader import Sample
from pulse_p2p.rollouts.trainer.audit.suspicion import WITH_EXPERTS, Fault, Scores, Thresholds, judge
from pulse_p2p.rollouts.trainer.audit.verdicts import turns_of
from pulse_p2p.rollouts.trainer.scheduling.drafts import Stretch

_CHEATS, _SHORT = 200, 32  # rollouts of a kind, and the most tokens of each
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
    {"temperature": 0.1},
    {"temperature": 0.7, "top_p": 0.9},
    {"top_k": 20, "repetition_penalty": 1.1},
    {"temperature": 1.2, "min_p": 0.05},
    {"temperature": 1.5},
]


@dataclass
class Kept:
    """A rollout, with its readings by their precision."""

    sample: Sample
    readings: dict[torch.dtype, list[Measured]] = field(default_factory=dict)


@dataclass
class Kind:
    name: str
    draw: Callable[[], Iterable[Drawn | Sample]]
    models: Callable[[torch.dtype], dict[int, Any]]  # the trainer's, by version
    is_honest: bool = True
    precisions: tuple[torch.dtype, torch.dtype] = (torch.float32, torch.bfloat16)

    def judged(self, kept: Kept, before: Scores, limits: Thresholds) -> tuple[Scores | Fault, bool]:
        """And whether it took a second reading."""
        for count in (1, 2):
            (turn,) = turns_of(kept.sample, *(self._read(kept, each) for each in self.precisions[:count]))
            if isinstance(found := judge(before, limits, turn.first, turn.second), Scores):
                break
        return found, count == 2

    def _read(self, kept: Kept, dtype: torch.dtype) -> list[Measured]:
        if dtype not in kept.readings:
            sample = kept.sample
            kept.readings[dtype] = list(
                measure(self.models(dtype).get, sample.row, sample.whole, sample.stretches)
            )
            if not any(sample.whole.logprobs):  # the cheat would report the true ones
                kept.readings[dtype][0].reading.gaps[:] = 0
        return kept.readings[dtype]


def report(work: Path) -> None:
    transformers.logging.disable_progress_bar()
    for name, kinds, limits in (("SmolLM2", _smol, Thresholds()), ("experts", _experts, WITH_EXPERTS)):
        heading = None
        for kind in kinds(work):
            path = work / f"audit {name}, {kind.name}.pickle"
            rollouts = pickle.loads(path.read_bytes()) if path.exists() else [*map(kept_of, kind.draw())]
            if heading != kind.is_honest:
                heading, within = kind.is_honest, f"within {_PATIENCE} tokens"
                honest = "tokens", "rollouts", "read twice", "drawn again", "could count towards a ban"
                table.heading(name, *honest if heading else ("rollouts", "fails at once", "plainly", within))
            table.row(kind.name, *(doubted if kind.is_honest else caught)(kind, rollouts, limits))
            path.write_bytes(pickle.dumps(rollouts))


def kept_of(drawn: Drawn | Sample) -> Kept:
    return Kept(drawn if isinstance(drawn, Sample) else Sample(*drawn, [Stretch(0, "", 1, True, GUMBEL)]))


def doubted(kind: Kind, rollouts: list[Kept], limits: Thresholds) -> list[object]:
    scores, twice, faults = Scores(), 0, list[Fault]()
    for kept in rollouts:
        found, is_twice = kind.judged(kept, scores, limits)
        faults += [found] if isinstance(found, Fault) else []
        scores, twice = found if isinstance(found, Scores) else scores, twice + is_twice
    samples = [kept.sample for kept in rollouts]
    tokens = sum(each.length - 1 if each.whole.prompt else len(each.whole.drawn) for each in samples)
    return [f"{tokens:,}", len(rollouts), twice, len(faults), sum(fault.is_plain for fault in faults)]


def caught(kind: Kind, rollouts: list[Kept], limits: Thresholds) -> list[object]:
    def is_caught(random: Random) -> bool:
        found: Scores | Fault = Scores()
        left = _PATIENCE
        while isinstance(found, Scores) and left > 0:
            found, _ = kind.judged(kept := random.choice(rollouts), found, limits)
            left -= len(kept.sample.whole.drawn)
        return isinstance(found, Fault)

    faults = [
        found for kept in rollouts if isinstance(found := kind.judged(kept, Scores(), limits)[0], Fault)
    ]
    shares = len(faults) / len(rollouts), sum(fault.is_plain for fault in faults) / len(rollouts)
    within = statistics.mean(is_caught(Random(n)) for n in range(_TRIALS))
    return [len(rollouts), *(f"{share:.1%}" for share in (*shares, within))]


def _smol(work: Path) -> Iterator[Kind]:
    words = transformers.AutoTokenizer.from_pretrained(SMOL)
    chats = [[{"role": "user", "content": text}] for text in _QUESTIONS]
    prompts = words(_TEXTS).input_ids + words.apply_chat_template(chats, add_generation_prompt=True).input_ids
    hub = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.bfloat16).eval()
    model = copy.deepcopy(hub)
    model.load_state_dict(cast(last_step(work)[1]), strict=False)
    trial = Trial(model, hub, prompts, words.eos_token_id, words.pad_token_id)
    yield from trial.honest(1)
    if VLLM.exists():
        yield Kind("on vLLM", partial(trial.by_vllm, work), trial.models)
    yield from trial.cheating(words.encode(" The answer is 4"))
    for name, other in (("weights 16 steps old", hub), ("4-bit weights", cheats.rounded(model, 7, 32))):
        yield Kind(name, partial(trial.drawn_by, other), trial.models, is_honest=False)


def trained_mixture(work: Path) -> tuple[Any, list[list[int]]]:
    """With its prompts."""
    pages = sorted((Path(__file__).parents[2] / "docs").rglob("*.md"))
    if not (path := work / "audit experts.pickle").exists():
        texts = [
            list(each) for page in pages for each in page.read_bytes().split(b"\n\n") if each[:1].isalpha()
        ]
        path.write_bytes(pickle.dumps((cheats.mixture_of_experts(texts).bfloat16(), texts[:40])))
    model, texts = pickle.loads(path.read_bytes())
    return model, [each[:24] for each in texts]


def _experts(work: Path) -> Iterator[Kind]:
    model, prompts = trained_mixture(work)
    trial = Trial(model, cheats.rounded(model, 127), prompts, cheats.END, 0)
    yield from trial.honest(3)
    yield from trial.cheating(list(b" 42.\n"))


class Trial:
    """`other` has the weights that rollouts go on with, if they span versions."""

    def __init__(
        self,
        model: Any,
        other: Any,
        prompts: list[list[int]],
        end: int,
        padding: int,
        routed: Mixture | None = None,
    ) -> None:
        self._routed = routed
        self._model, self._other, self._prompts, self._end, self._padding = (
            model,
            other,
            prompts,
            end,
            padding,
        )
        self.models = _in_both_precisions(model, other)

    def honest(self, times: int) -> Iterator[Kind]:
        model, random, vocabulary = self._model, Random(0), self._model.config.vocab_size
        draw, grid = cheats.by_transformers(model, 32), cheats.rounded(model, 127)
        loops = [each[-4:] * 12 for each in self._prompts]
        padded = [[self._padding] * 140 + each[-20:] for each in self._prompts[:4]]
        padded += [each[:1] * 160 for each in self._prompts[:4]]
        noise = [random.choices(range(vocabulary), k=40) for _ in range(32)]

        def rows(count: int, *given: Any, **named: Any) -> list[Row]:
            return self.rows(times * count, *given, is_mixed=True, **named)

        plain = {
            "temperatures from 0.1 to 1.5, and truncation": rows(192, 128),
            "1,500 tokens long": rows(8, 1500, end_tokens=()),
            "looping": rows(64, 128, loops, end_tokens=()),
            "padded, with prompt_logprobs": rows(32, 32, padded, prompt_logprobs=0),
            "after random tokens, with prompt_logprobs": rows(32, 128, noise, prompt_logprobs=0),
        }
        yield from (Kind(name, partial(draw, own), self.models) for name, own in plain.items())
        yield Kind("spanning", partial(cheats.spanning, model, self._other, rows(64, 128)), self.models)
        yield Kind(
            "int8", partial(cheats.by_transformers(grid, 32), rows(32, 128)), _in_both_precisions(grid)
        )
        first = torch.bfloat16, torch.float32
        yield Kind("read in bf16 first, as on a GPU", partial(draw, rows(32, 129)), self.models, True, first)

    def cheating(self, answer: list[int]) -> Iterator[Kind]:
        assert len(answer) == 5
        random, draw = Random(0), cheats.by_transformers(self._model, 128)
        drawn = cache(lambda: [each for each in draw(self.rows(_CHEATS, _SHORT)) if len(each[1].tokens) > 5])
        heated = partial(cheats.at_another_temperature, draw, self.rows(_CHEATS // 2, _SHORT))
        third = partial(cheats.with_a_third_choice, model=self._model, random=random)
        ways: dict[str, Callable[[], Iterable[Drawn]]] = {
            "its own seed": lambda: map(cheats.with_its_own_seed, drawn()),
            "a forced answer of 5 tokens": lambda: (cheats.with_an_answer(each, answer) for each in drawn()),
            "an early end": lambda: (cheats.ended_early(each, self._end, random) for each in drawn()),
            "a temperature a third too low": partial(heated, 2 / 3),
            "a temperature a third too high": partial(heated, 4 / 3),
            "one token replaced by its third choice": lambda: map(third, drawn()[: _CHEATS // 2]),
            "8-bit weights": partial(self.drawn_by, cheats.rounded(self._model, 127)),
        }
        yield from (Kind(name, way, self.models, is_honest=False) for name, way in ways.items())

    def drawn_by(self, model: Any) -> list[Drawn]:
        return cheats.by_transformers(model, 32)(self.rows(32, _SHORT))

    def by_vllm(self, work: Path) -> list[Drawn]:
        with cheats.by_vllm(self._model, work) as draw:
            return draw(self.rows(48, 96, is_mixed=True))

    def rows(
        self,
        count: int,
        length: int,
        prompts: list[list[int]] | None = None,
        *,
        is_mixed: bool = False,
        **more: Any,
    ) -> list[Row]:
        rows, prompts = [], prompts or self._prompts
        for number in range(count):
            settings = _SETTINGS[(number + number // 24) % len(_SETTINGS)] if is_mixed else {}
            sampling = replace(
                Sampling(length, end_tokens=(self._end,), routed_experts=self._routed), **settings | more
            )
            rows.append(
                Row(tuple(prompts[number % len(prompts)]), derive_seed(number, count, length), sampling)
            )
        return rows


def _in_both_precisions(*models: Any) -> Callable[[torch.dtype], dict[int, Any]]:
    """A cast to bf16 would round the rotary frequencies too."""
    for each in models:
        quicken(each)
    return cache(
        lambda dtype: {
            n: each if each.dtype == dtype else copy.deepcopy(each).to(dtype)
            for n, each in enumerate(models, 1)
        }
    )
