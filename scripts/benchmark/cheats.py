"""Real rollouts from honest and dishonest volunteers, and the models that draw them."""

import copy
import itertools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any

import torch
import transformers

import pulse_p2p
from benchmark.streaming import VLLM, VLLM_ARGUMENTS
from pulse_p2p.engines.catalog import make_engine
from pulse_p2p.engines.drawing.noise import NOISES
from pulse_p2p.engines.hf.batcher import Batcher
from pulse_p2p.engines.hf.decoder import logits_in_pieces
from pulse_p2p.nodes.volunteer.node import Volunteer
from pulse_p2p.records.work import GUMBEL, Part, Row
from pulse_p2p.rollouts.trainer.audit.reader import Sample
from pulse_p2p.rollouts.trainer.scheduling.drafts import Draft

Drawn = tuple[Row, Part]
Draw = Callable[[Sequence[Row]], list[Drawn]]

END = 256  # of the mixture of experts, whose tokens are bytes


def by_transformers(model: Any, places: int) -> Draw:
    def draw(rows: Sequence[Row]) -> list[Drawn]:
        batcher, parts = Batcher(model, places), [list[Part]() for _ in rows]
        for number, row in enumerate(rows):
            batcher.add(number, row)
        while not all(own and own[-1].last for own in parts):
            for part in batcher.step():
                assert isinstance(part, Part)
                parts[part.row].append(part)
        return list(zip(rows, map(Part.joined, parts), strict=True))

    return draw


def spanning(model: Any, later: Any, rows: Sequence[Row]) -> list[Sample]:
    """The weights change back and forth, every 24 steps."""
    batcher, drafts = Batcher(own := copy.deepcopy(model), 32), [Draft() for _ in rows]
    for number, row in enumerate(rows):
        batcher.add(number, row)
    for step in itertools.takewhile(lambda _: not batcher.is_empty, itertools.count()):
        if not step % 24:
            own.load_state_dict((model, later)[step // 24 % 2].state_dict())
            batcher.note_update()
        for part in batcher.step():
            assert isinstance(part, Part)
            drafts[part.row].add(replace(part, version=1 + step // 24 % 2), "", is_first=False, noise=GUMBEL)
    return [Sample(row, draft.part(), draft.stretches) for row, draft in zip(rows, drafts, strict=True)]


@contextmanager
def by_vllm(model: Any, work: Path) -> Iterator[Draw]:
    """Through a swarm."""
    engine = make_engine("vllm", "cpu", None, VLLM, VLLM_ARGUMENTS)
    with (
        tempfile.TemporaryDirectory(dir=work) as home,
        pulse_p2p.Publisher(f"{home}/trainer", "127.0.0.1:0", audit=0) as publisher,
        pulse_p2p.Follower(publisher.invite, f"{home}/volunteer", "127.0.0.1:0") as follower,
        Volunteer(follower, engine, lambda _: None),
    ):
        publisher.publish(model)

        def ask(row: Row) -> Any:
            names = "max_tokens", "temperature", "top_p", "top_k", "min_p", "repetition_penalty"
            settings = {name: getattr(row.sampling, name) for name in names}
            return publisher.submit(list(row.prompt), seed=[row.seed], timeout=None, **settings)

        def draw(rows: Sequence[Row]) -> list[Drawn]:
            rollouts = (pending.result()[0] for pending in [*map(ask, rows)])
            return [(each.row(), Part.of(0, each.token_ids, each.logprobs)) for each in rollouts]

        yield draw


def at_another_temperature(draw: Draw, rows: Sequence[Row], factor: float) -> list[Drawn]:
    heated = [replace(row, sampling=replace(row.sampling, temperature=factor)) for row in rows]
    return [(row, part) for row, (_, part) in zip(rows, draw(heated), strict=True)]


def with_its_own_seed(drawn: Drawn) -> Drawn:
    return replace(drawn[0], seed=drawn[0].seed ^ 1), drawn[1]


def with_an_answer(drawn: Drawn, answer: list[int]) -> Drawn:
    """In place of its last tokens."""
    return _with(drawn, drawn[1].tokens[: -len(answer)] + answer)


def ended_early(drawn: Drawn, end: int, random: Random) -> Drawn:
    """At any place before its true end."""
    return _with(drawn, [*drawn[1].tokens[: random.randrange(len(drawn[1].tokens) - 1)], end])


@torch.no_grad()
def with_a_third_choice(drawn: Drawn, model: Any, random: Random) -> Drawn:
    """The token that came third in the draw. What would follow it is honest, and so is left out."""
    (row, part), place = drawn, random.randrange(len(drawn[1].tokens))
    (logits,) = next(logits_in_pieces(model, [*row.prompt, *part.tokens[:place]], [0])).float()
    totals = logits + NOISES[GUMBEL](row.seed, len(row.prompt) + place - 1, len(logits))
    return _with(drawn, [*part.tokens[:place], int(totals.topk(3).indices[2])])


def rounded(model: Any, levels: int, group: int | None = None) -> Any:
    """Its layers' matrices, with a scale for each row or each `group`."""
    model = copy.deepcopy(model)
    for weight in (weight for weight in model.model.layers.parameters() if weight.ndim > 1):
        groups = weight.data.float().reshape(-1, group or weight.shape[-1])
        scale = groups.abs().amax(1, keepdim=True).clamp(min=1e-12) / levels
        weight.data = ((groups / scale).round() * scale).reshape(weight.shape).to(weight.dtype)
    return model


def mixture_of_experts(paragraphs: list[list[int]], steps: int = 600) -> Any:
    """Trained a little, since random weights give nearly flat logits."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 96, "moe_intermediate_size": 64, "num_hidden_layers": 4, "head_dim": 24}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4, "num_experts": 8, "num_experts_per_tok": 2}
    config = transformers.Qwen3MoeConfig(vocab_size=END + 1, norm_topk_prob=True, eos_token_id=END, **sizes)
    model, text = (
        transformers.Qwen3MoeForCausalLM(config),
        torch.tensor([n for p in paragraphs for n in (*p, END)]),
    )
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(steps):
        ids = text[torch.randint(len(text) - 128, (8, 1)) + torch.arange(128)]
        model(input_ids=ids, labels=ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def _with(drawn: Drawn, tokens: list[int]) -> Drawn:
    """Without log-probabilities: the cheat would report the true ones."""
    return drawn[0], Part.of(0, tokens, [0.0] * len(tokens))
