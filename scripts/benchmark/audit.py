"""What the audit catches, and how often it blames an honest volunteer.

Each kind of volunteer generates real rollouts with the engine, and the auditor's own code recomputes them.
Volunteers are then drawn from those rollouts at random, with replacement, and judged by the auditor's rule.
"""

import copy
import math
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from random import Random
from typing import Any

import torch
import transformers

from benchmark import table
from benchmark.runs import SMOL, Run
from pulse_p2p.checkpoints.model_files import files_from
from pulse_p2p.engines.hf import TransformersEngine
from pulse_p2p.engines.hf_loading import Loaded
from pulse_p2p.records.work import Part, Row
from pulse_p2p.rollouts.auditor import gaps
from pulse_p2p.rollouts.language import Language
from pulse_p2p.rollouts.requests import Chat, Request
from pulse_p2p.rollouts.suspicion import DEFAULT_TOLERANCE, Suspicion

_RUN = Run(SMOL, 3e-6, 30)
_BEHIND = (1, 30)
_TOKENS, _GROUP = 48, 8
_TOLERANCES = (DEFAULT_TOLERANCE, DEFAULT_TOLERANCE / 2)
_TRIALS, _AUDITS = 1000, 100
_TEXTS = [
    "The sum of 17 and 26 is",
    "It was late in the evening when",
    "def parse(line):",
    "The Roman Empire",
]
_QUESTIONS = [
    "What is 12 times 7? Show your work.",
    "Write a short poem.",
    "Why is the sky blue?",
    "Name five fruits.",
]

_Rollouts = list[tuple[Row, Part]]


def report(work: Path) -> None:
    transformers.logging.disable_progress_bar()
    prompts: list[Any] = [*_TEXTS, *(Chat([{"role": "user", "content": text}]) for text in _QUESTIONS)]
    rows = Language(files_from(SMOL)).rows(Request(prompts, _TOKENS, _GROUP, seed=0))
    versions = {
        _RUN.steps - step: _model({name: tensor.bfloat16() for name, tensor in weights.items()})
        for step, weights in enumerate(_RUN.masters())
        if _RUN.steps - step in (0, *_BEHIND)
    }
    auditor = copy.deepcopy(versions[0]).float()
    table.heading(
        "the volunteer", "mean gap", *(f"set aside at a tolerance of {each}" for each in _TOLERANCES)
    )
    for name, rollouts in _volunteers(versions, rows):
        found = [gaps(auditor, row, part) for row, part in rollouts]
        mean = statistics.mean(abs(gap) for each in found for gap in each)
        table.row(name, f"{mean:.3f}", *(_verdicts(found, tolerance) for tolerance in _TOLERANCES))


def _verdicts(found: list[list[float]], tolerance: float) -> str:
    needed = [_audits_needed(found, tolerance, Random(trial)) for trial in range(_TRIALS)]
    caught = list(filter(math.isfinite, needed))
    return f"{len(caught)}, after {statistics.median(caught):.0f}" if caught else "0"


def _volunteers(versions: dict[int, Any], rows: list[Row]) -> Iterator[tuple[str, _Rollouts]]:
    true = versions[0]
    yield "honest", (honest := _generate(true, rows, 32))
    eager = _changed(true, lambda weight: weight)
    eager.set_attn_implementation("eager")
    yield "honest, with another attention kernel and batch size", _generate(eager, rows, 8)
    for behind in _BEHIND:
        yield f"{behind} {'step' if behind == 1 else 'steps'} behind", _generate(versions[behind], rows, 32)
    yield (
        "8-bit weights, a scale for each row",
        _generate(_changed(true, lambda w: _rounded(w, 127, w.shape[1])), rows, 32),
    )
    yield (
        "4-bit weights, a scale for each 32",
        _generate(_changed(true, lambda w: _rounded(w, 7, 32)), rows, 32),
    )
    other = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.bfloat16).eval()
    del other.model.layers[20:24]
    other.config.num_hidden_layers = len(other.model.layers)
    for number, layer in enumerate(other.model.layers):
        layer.self_attn.layer_idx = number
    yield "another model: 26 of the 30 layers", _generate(other, rows, 32)
    pool, random = [value for _, part in honest for value in part.logprobs], Random(0)
    made_up = [(row, Part(0, part.tokens, random.choices(pool, k=len(part.tokens)))) for row, part in honest]
    yield "true tokens, made-up numbers of the right distribution", made_up


def _model(weights: dict[str, torch.Tensor]) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.bfloat16).eval()
    for name, parameter in model.named_parameters():
        parameter.data = weights[name]
    return model


def _changed(model: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    model = copy.deepcopy(model)
    for layer in model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = change(layer.weight.data)
    return model


def _rounded(weight: torch.Tensor, levels: int, group: int) -> torch.Tensor:
    groups = weight.float().reshape(-1, group)
    scale = groups.abs().amax(1, keepdim=True).clamp(min=1e-12) / levels
    return ((groups / scale).round() * scale).reshape(weight.shape).to(weight.dtype)


def _generate(model: Any, rows: list[Row], size: int) -> _Rollouts:
    engine, wholes = TransformersEngine(torch.device("cpu")), [Part(0) for _ in rows]
    engine.version, engine.loaded = 1, Loaded(model, True)
    for start in range(0, len(rows), size):
        for parts in engine.generate(rows[start : start + size], ()):
            for part in parts:
                wholes[start + part.row].extend(part)
    return list(zip(rows, wholes, strict=True))


def _audits_needed(found: list[list[float]], tolerance: float, random: Random) -> float:
    suspicion = Suspicion(tolerance)
    for count in range(1, _AUDITS + 1):
        suspicion.add(random.choice(found))
        if suspicion.is_proved:
            return count
    return math.inf
