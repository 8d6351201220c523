"""Decides which rows a transformers model works on at each step, within its device's memory.

Waiting rows are read as soon as there is room, which gives them a cache and their first token. Rows of about
one length then share a cache, as a *group*. When the caches outgrow the memory, the youngest rows go back to
the queue with their tokens, and are read again later.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch

from pulse_p2p.engines.hf import caches as hf_caches
from pulse_p2p.engines.hf.decoder import Decoder, batch_key, logits_in_pieces, rope_switch
from pulse_p2p.engines.sampling import (
    NOT_FINITE,
    Place,
    alternatives,
    choose,
    log_probabilities,
    prompt_scores,
    scores_of,
)
from pulse_p2p.errors import EngineError
from pulse_p2p.machine import free_memory
from pulse_p2p.records.work import Failure, Part, PromptScores, Row

_READ_TOKENS = 4096  # in one pass, unless one prompt is longer; running rows wait meanwhile
_READ_EVERY = 4  # steps. A pass over prompts costs a whole step or more, however few they are.
_READ_WEIGHT = 4  # reading a prompt also holds one layer's activations for all of it
_GROWTH = 256  # tokens that each row must have room for, or a new one would soon be put back
# A further group costs a call in each layer, and so about as much as this many tokens of padding.
_PADDING = {"cpu": 128, "cuda": 2048}
_MOST_GROUPS, _MOST_PASSES = 8, 4


class _Going:
    """A row that has not ended."""

    def __init__(self, number: int, row: Row) -> None:
        self.number, self.sampling, self.tokens = number, row.sampling, [*row.prompt]
        self.left, self.seed, self.start = row.sampling.max_tokens, row.seed, len(row.prompt) - row.drawn
        # Equal for rows that sample alike.
        self.kind = repr(replace(row.sampling, max_tokens=1, stop=(), cache_salt=b"", prompt_logprobs=None))

    @property
    def place(self) -> Place:
        return Place(self.seed, self.tokens, self.start, len(self.tokens))


@dataclass(eq=False)
class _Group:
    decoder: Decoder
    rows: list[_Going]


class Batcher:
    """With `is_fixed`, all rows start at once, and stay in the groups that they were read in."""

    def __init__(self, model: Any, traits: hf_caches.Traits, most: int, *, is_fixed: bool = False) -> None:
        self.places = most  # fewer while memory is short
        self.model, self._traits, self._most, self._is_fixed = model, traits, most, is_fixed
        self._key, self._switch = batch_key(model), rope_switch(model)
        self._rows: dict[int, _Going] = {}  # oldest first, whether they run or wait
        self._groups: list[_Group] = []
        self._tried: list[_Going] = []  # the rows that this step reads
        self._read_at, self._steps = -_READ_EVERY, 0
        self._ceiling = math.inf  # on the caches' bytes, since the device last ran out

    @property
    def is_empty(self) -> bool:
        return not self._rows

    def fixed(self) -> "Batcher":
        """A new one, for one fixed batch."""
        return Batcher(self.model, self._traits, self._most, is_fixed=True)

    def add(self, number: int, row: Row) -> None:
        self._rows[number] = _Going(number, row)

    def abort(self, number: int) -> None:
        self._rows.pop(number, None)
        if not self._rows:
            self._groups, self.places, self._ceiling = [], self._most, math.inf

    def take_over(self, other: "Batcher") -> None:
        """Its rows, without their caches."""
        self._rows = other._rows

    def release(self) -> None:
        """Lets go of the device's memory, before another batcher takes over."""
        self.model, self._groups = None, []

    @torch.inference_mode()
    def step(self) -> list[Part | Failure]:
        self._steps += 1
        try:
            return self._step()
        except torch.OutOfMemoryError:
            if self._is_fixed:
                raise self._no_room(len(self._rows)) from None
        # Some layers have taken the step and others have not, so no cache can be kept.
        tried, held, self._groups = self._tried, self._held(), []
        if len(tried) == 1 and not held:
            return [self._refuse(tried[0])]
        self._ceiling = min(0.75 * (held + sum(map(self._need, tried))), 0.9 * self._ceiling)
        return []

    def _step(self) -> list[Part | Failure]:
        self._tried = []
        self._tidy()
        room = min(self._room(), self._ceiling)
        while self._held() > room and len(self._running()) > 1:
            if self._is_fixed:
                raise self._no_room(len(self._rows))
            self._tidy(leaving=max(self._running()))
        self._tried = self._admit(room)
        if len(self._tried) == 1 and not self._groups and self._need(self._tried[0]) > self._room():
            return [self._refuse(self._tried[0])]
        rows, logits = [], []
        for groups in self._passes():
            rows += (own := [row for group in groups for row in group.rows])
            tokens = torch.tensor([row.tokens[-1:] for row in own], device=self.model.device)
            if self._traits.runs_together and not self._is_fixed:
                logits.append(hf_caches.step_together(self.model, [g.decoder for g in groups], tokens))
            else:
                logits.append(groups[0].decoder.next_logits(tokens))
        running, fresh = len(rows), []
        for own in self._readings(self._tried):
            fresh.append(group := _Group(Decoder(self.model), own))
            logits.append(group.decoder.start([tuple(row.tokens) for row in own]))
            rows += own
        scores = {row.number: self._score(row) for row in self._tried}
        self._groups += fresh
        news = _draw(torch.cat(logits), rows, running) if rows else []
        for each in news:
            if isinstance(each, Part):
                each.prompt = scores.get(each.row)
            if isinstance(each, Failure) or each.last:
                self.abort(each.row)
        return news

    def _score(self, row: _Going) -> PromptScores | None:
        """In a pass of its own, since the one that fills the cache keeps only its last logits."""
        if (count := row.sampling.prompt_logprobs) is None or len(row.tokens) > row.start:
            return None
        return prompt_scores(logits_in_pieces(self.model, row.tokens[:1], row.tokens[1:]), row.tokens, count)

    def _running(self) -> set[int]:
        return {row.number for group in self._groups for row in group.rows}

    def _tidy(self, leaving: int | None = None) -> None:
        """Frees the caches of rows that have left, or have reached longrope's switch, and joins groups."""
        for group in self._groups:
            staying = [
                place
                for place, row in enumerate(group.rows)
                if row.number in self._rows and row.number != leaving and len(row.tokens) != self._switch + 1
            ]
            if 0 < len(staying) < len(group.rows):
                group.decoder.keep(staying)
                if self._traits.joins and not self._is_fixed:
                    hf_caches.trim(group.decoder)
            group.rows = [group.rows[place] for place in staying]
        self._groups = [group for group in self._groups if group.rows]
        while self._traits.joins and not self._is_fixed and (pair := self._worth_joining()):
            hf_caches.join(pair[0].decoder, pair[1].decoder)
            pair[0].rows += pair[1].rows
            self._groups.remove(pair[1])

    def _worth_joining(self) -> tuple[_Group, _Group] | None:
        def padding(pair: tuple[_Group, _Group]) -> int:
            return len(pair[1].rows) * (pair[0].decoder.width - pair[1].decoder.width)

        ranked = sorted(self._groups, key=lambda group: -group.decoder.width)
        pairs = [pair for pair in pairwise(ranked) if self._side(pair[0]) == self._side(pair[1])]
        best = min(pairs, key=padding, default=None)
        most = _MOST_GROUPS if self._traits.runs_together else 1
        is_cheap = best and padding(best) <= _PADDING.get(self.model.device.type, _PADDING["cuda"])
        return best if is_cheap or len(ranked) > most else None

    def _side(self, group: _Group) -> bool:
        return len(group.rows[0].tokens) > self._switch

    def _passes(self) -> list[list[_Group]]:
        if self._is_fixed or not self._traits.runs_together:
            return [[group] for group in self._groups]
        sides = ([group for group in self._groups if self._side(group) == side] for side in (False, True))
        return [groups for groups in sides if groups]

    def _admit(self, room: float) -> list[_Going]:
        running = self._running()
        waiting = [row for number, row in self._rows.items() if number not in running]
        if self._is_fixed:
            if self._held() + sum(map(self._need, waiting)) > room:
                raise self._no_room(len(self._rows))
            return waiting
        if not waiting:
            self.places = self._most
        is_early = running and self._steps < self._read_at + _READ_EVERY
        if not waiting or is_early or (not self._traits.joins and len(self._groups) >= _MOST_PASSES):
            return []
        room -= (
            sum(self._growth(row) for number, row in self._rows.items() if number in running) + self._held()
        )
        chosen: list[_Going] = []
        tokens, self.places = 0, self._most
        for row in waiting[: max(self._most - len(running), 0)]:
            room -= self._need(row) + self._growth(row)
            if room < 0 and (running or chosen):
                self.places = len(running) + len(chosen)
                break
            if not chosen or row.tokens != chosen[-1].tokens:
                tokens += len(row.tokens)
                is_other = chosen and not self._traits.joins and self._differ(row, chosen[0])
                if chosen and (tokens > _READ_TOKENS or is_other):
                    return chosen  # the rest follow at the next step
            chosen.append(row)
        self._read_at = self._steps if chosen else self._read_at
        return chosen

    def _differ(self, row: _Going, other: _Going) -> bool:
        return self._key(len(row.tokens)) != self._key(len(other.tokens))

    def _readings(self, rows: list[_Going]) -> list[list[_Going]]:
        """Unless the batch is fixed, a short prompt is not padded to a far longer one."""
        readings: dict[object, list[_Going]] = defaultdict(list)
        for row in rows:
            is_sorted = self._traits.joins and not self._is_fixed
            readings[self._key(len(row.tokens)), is_sorted and (len(row.tokens) // 64).bit_length()].append(
                row
            )
        return list(readings.values())

    def _held(self) -> int:
        return sum(self._traits.nbytes(len(group.rows), group.decoder.width) for group in self._groups)

    def _need(self, row: _Going) -> int:
        return self._traits.nbytes(
            1, len(row.tokens) + min(len(row.tokens), _READ_TOKENS) * (_READ_WEIGHT - 1)
        )

    def _growth(self, row: _Going) -> int:
        length = len(row.tokens)
        return self._traits.nbytes(1, length + min(row.left, _GROWTH)) - self._traits.nbytes(1, length)

    def _room(self) -> float:
        """For the caches. A full GPU raises, but a full host kills the node, so there the margin is wider."""
        device = self.model.device
        if device.type != "cuda":
            return 0.5 * (free_memory() + self._held())
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return 0.8 * (torch.cuda.mem_get_info(device)[0] + cached + self._held())

    def _refuse(self, row: _Going) -> Failure:
        self.abort(row.number)
        return Failure(row.number, self._no_room(1))

    def _no_room(self, rows: int) -> EngineError:
        what = "A rollout" if rows == 1 else f"A batch of {rows} rollouts"
        return EngineError(f"{what} this long does not fit in this machine's memory.")


def _draw(logits: torch.Tensor, rows: list[_Going], first_fresh: int) -> list[Part | Failure]:
    """Adds a token to each row. Rows that sample alike are done together."""
    news: list[Part | Failure] = []
    alike: dict[object, list[int]] = defaultdict(list)
    for place, (row, is_finite) in enumerate(zip(rows, logits.amax(-1).isfinite().tolist(), strict=True)):
        if is_finite:
            alike[row.kind].append(place)
        else:
            news.append(Failure(row.number, EngineError(NOT_FINITE)))
    parts: dict[int, Part] = {}
    for places in alike.values():
        chosen, sampling = logits if len(places) == len(rows) else logits[places], rows[places[0]].sampling
        chosen, at = chosen.float(), [rows[place].place for place in places]
        tokens = choose(scores_of(chosen, sampling, at), sampling, at)
        logprobs = log_probabilities(chosen, sampling)
        drawn = zip(places, tokens.tolist(), logprobs.gather(1, tokens[:, None]).tolist(), strict=True)
        for place, token, logprob in drawn:
            parts[place] = Part(rows[place].number, [token], logprob, reread=place >= first_fresh)
        if sampling.top_logprobs:
            for place, others in zip(places, alternatives(logprobs, sampling.top_logprobs), strict=True):
                parts[place].alternatives = [others]
    for place, part in sorted(parts.items()):  # only now, so that a step that fails has changed no row
        row = rows[place]
        row.tokens += part.tokens
        row.left -= 1
        part.last = part.tokens[0] in row.sampling.end_tokens or not row.left
        news.append(part)
    return news
