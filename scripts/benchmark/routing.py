"""What a mixture's routed experts do for the audit. Every rollout is held to a dense model's limits."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmark import audit, cheats, table
from benchmark.audit import Kept, Kind
from benchmark.cheats import Drawn
from pulse_p2p.engines.hf.routing import Routers
from pulse_p2p.records.work import GUMBEL, Part, Row, Sampling
from pulse_p2p.rollouts.trainer.audit.reader import Sample
from pulse_p2p.rollouts.trainer.audit.suspicion import Thresholds
from pulse_p2p.rollouts.trainer.scheduling.drafts import Stretch

_DEEP = {"vocab_size": 257, "hidden_size": 128, "moe_intermediate_size": 32, "num_hidden_layers": 24}
_DEEP |= {"num_attention_heads": 4, "num_key_value_heads": 4, "num_experts_per_tok": 8}
_DEEP_MODELS: dict[str, dict[str, Any]] = {
    "qwen3_moe": {"num_experts": 128, "head_dim": 32, "norm_topk_prob": True},
    "glm4_moe": {"n_routed_experts": 128, "head_dim": 32, "n_group": 8, "topk_group": 4},
}


def report(work: Path) -> None:
    transformers.logging.disable_progress_bar()
    model, prompts = audit.trained_mixture(work)
    trial = audit.Trial(model, cheats.rounded(model, 127), prompts, cheats.END, 0, Routers(model).mixture)
    counts = "tokens", "rollouts", "read twice", "drawn again", "could count towards a ban"
    table.heading("honest", *counts, "largest gap", "without experts: drawn again", "largest gap")
    moved = Kind("moved after 16 tokens", partial(_moved, model, trial.rows(32, 128)), trial.models)
    for kind in (*trial.honest(1), moved, *_deep(prompts)):
        rollouts = [*map(audit.kept_of, kind.draw())]
        unaided = [Kept(_without_experts(each.sample)) for each in rollouts]
        with_, without = (audit.doubted(kind, each, Thresholds()) for each in (rollouts, unaided))
        table.row(kind.name, *with_, _largest_gap(rollouts), without[3], _largest_gap(unaided))
    table.heading("cheat", "rollouts", "fails at once", "plainly", "within 500 tokens")
    for kind in trial.cheating(list(b" 42.\n")):
        rollouts = [audit.kept_of(_with_true_experts(model, each)) for each in kind.draw()]
        table.row(kind.name, *audit.caught(kind, rollouts, Thresholds()))
    drawn = trial.drawn_by(model)
    for name, where in {"in one layer": np.s_[:, 2], "at one position in ten": np.s_[::10]}.items():
        kind = Kind(f"other experts {name}", list, trial.models, is_honest=False)
        rollouts = [audit.kept_of(_with_other_experts(each, where)) for each in drawn]
        table.row(kind.name, *audit.caught(kind, rollouts, Thresholds()))


def _deep(prompts: list[list[int]]) -> Iterator[Kind]:
    """With as many near ties in a pass as a large model has."""
    for family, settings in _DEEP_MODELS.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **_DEEP, **settings, initializer_range=0.06)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        sampling = Sampling(64, routed_experts=Routers(model).mixture)
        rows = [Row(tuple(prompt), seed, sampling) for seed, prompt in enumerate(prompts[:16])]
        models = {torch.bfloat16: {1: model}, torch.float32: {1: copy.deepcopy(model).float()}}
        yield Kind(f"random {family}", partial(cheats.by_transformers(model, 32), rows), models.__getitem__)


def _moved(model: Any, rows: list[Row]) -> Iterator[Sample]:
    draw = cheats.by_transformers(model, 32)
    short = [replace(row, sampling=replace(row.sampling, max_tokens=16, end_tokens=())) for row in rows]
    firsts = [part for _, part in draw(short)]
    rests = draw([row.after(part.tokens) for row, part in zip(rows, firsts, strict=True)])
    for row, first, (_, rest) in zip(rows, firsts, rests, strict=True):
        yield Sample(row, Part.joined([first, rest]), [Stretch(n, "", 1, True, GUMBEL) for n in (0, 16)])


def _without_experts(sample: Sample) -> Sample:
    return replace(
        sample, row=replace(sample.row, sampling=replace(sample.row.sampling, routed_experts=None))
    )


def _largest_gap(rollouts: list[Kept]) -> str:
    firsts = (measured for each in rollouts for measured in next(iter(each.readings.values())))
    return f"{max(np.abs(measured.reading.gaps).max() for measured in firsts):.2f}"


@torch.no_grad()
def _with_true_experts(model: Any, drawn: Any) -> Drawn:
    """Of the tokens that it has forged."""
    row, part = drawn
    if part.experts:
        return drawn
    with Routers(model).noting(len(tokens := [*row.prompt, *part.tokens[:-1]])) as experts:
        model(input_ids=torch.tensor([tokens]))
    return row, replace(part, experts=experts.tobytes())


def _with_other_experts(drawn: Drawn, where: Any) -> Drawn:
    row, part = drawn
    assert row.sampling.routed_experts
    experts = row.sampling.routed_experts.array(bytearray(part.experts))
    experts[where] = (experts[where] + 1) % row.sampling.routed_experts.experts
    return row, replace(part, experts=experts.tobytes())
