"""Decides which rows a model works on at each step, within its device's memory.

At each step every row that has read its prompt draws a token, and a piece of the waiting prompts is read in
the same pass. A prompt that several rows have is read once. When the cache is full, the youngest row gives up
its part, and is handed back with the tokens that it has.
"""

from bisect import bisect_right
from collections.abc import Iterator

import torch

from pulse_p2p.engines.batching.backend import Backend, Piece
from pulse_p2p.engines.batching.going import Going, draw
from pulse_p2p.engines.drawing.sampling import add_prompt_scores
from pulse_p2p.errors import EngineError, Returned
from pulse_p2p.records.work import Failure, Part, PromptScores, Row

_LEAST_PIECE = 16
_GROWTH = 256  # tokens that each row must have room for, or a new one would soon be handed back


class Batcher:
    def __init__(self, backend: Backend, most: int) -> None:
        self._backend, self._most, self._longest = backend, most, backend.longest
        self.reader, self._store, self._pacing = backend.reader, backend.reader.store, backend.pacing
        self._rows: dict[int, Going] = {}  # oldest first, whether they run or wait
        self._is_fixed, self.places = False, most  # fewer while memory is short
        self._begin()

    @property
    def is_empty(self) -> bool:
        return not self._rows

    @property
    def context(self) -> int:
        """The longest row that has room by itself."""
        if not self._rows:
            self._begin()
        return self._context

    def add(self, number: int, row: Row, *, is_fixed: bool = False) -> None:
        """The rows of a fixed batch all run at once, or none does."""
        if not self._rows:
            self._begin()
        self._rows[number], self._is_fixed = Going(number, row), is_fixed

    def abort(self, number: int) -> None:
        if row := self._rows.pop(number, None):
            self._put_back(row)
        self.places = self.places if self._rows else self._limit

    def note_update(self) -> None:
        """One version reads all of a prompt, or no audit could repeat it."""
        for row in self._running():
            if not row.is_read and (row.held.length or row.scores):
                self._put_back(row)
                row.is_hurried = True  # or versions that come often would keep it from ever being read

    @torch.inference_mode()
    def step(self) -> list[Part | Failure]:
        news: list[Part | Failure] = []
        try:
            self._make_room(news)
            news += self._read_and_draw()
        except torch.OutOfMemoryError:
            is_short = True  # dealt with below, where the traceback no longer holds the pass's tensors
        else:
            is_short = False
        if is_short:
            news += self._shrink()
        for each in news:
            if isinstance(each, Failure) or each.last:
                self.abort(each.row)
        return news

    @torch.inference_mode()
    def _begin(self) -> None:
        """With no rows, it tries the device's whole memory again."""
        self._backend.lift()
        self._piece, spare = self._backend.piece, self._store.spare()
        self.places = self._limit = max(min(spare // self._backend.row_cost, self._most), 1)
        fitting = bisect_right(
            range(1, self._longest + 1),
            spare,
            key=lambda length: self._store.cost(0, length, self._pacing.piece_end(0, length, self._piece)),
        )
        # Rounded down, since free memory never stands still, and the trainer is told of each change.
        coarse = max(fitting.bit_length() - 4, 0) if fitting < self._longest else 0
        self._context = fitting >> coarse << coarse

    def _running(self) -> list[Going]:
        return [row for row in self._rows.values() if row.held is not None]

    def _put_back(self, row: Going) -> None:
        if row.held is not None:
            self._store.close(row.held)
        row.held, row.is_read, row.scoring, row.scores = None, False, None, None
        row.experts = row.experts and []

    def _make_room(self, news: list[Part | Failure]) -> None:
        for row in self._running():
            if row.is_read and len(row.tokens) == self._pacing.switch + 1:
                self._put_back(row)
        running, spare = self._running(), self._store.spare()
        while len(running) > 1 and sum(self._needs(running, 0)) > spare:
            self._put_back(running.pop())
            spare = self._store.spare()
        if len(running) == 1 and running[0].is_read and sum(self._needs(running, 0)) > spare:
            news.append(self._refuse(running.pop()))
            return
        waiting = [row for row in self._rows.values() if row.held is None]
        limit = len(self._rows) if self._is_fixed else self._limit
        hopeful = waiting[: max(limit - len(running), 0)]
        needs = self._needs([*running, *hopeful], _GROWTH) if hopeful else iter(())
        spare -= sum(next(needs, 0) for _ in running)
        self.places = self._limit
        for row, need in zip(hopeful, needs, strict=True):
            if (spare := spare - need) < 0 and running:
                self.places = len(running)
                break
            if spare < 0 and sum(self._needs([row], 0)) > spare + need:
                news.append(self._refuse(row))
                return
            row.held = self._store.open()
            running.append(row)
        for row in (row for row in waiting if row.held is None):
            if self._is_fixed:
                raise _no_room(len(self._rows))
            if row.has_drawn:
                news.append(Failure(row.number, Returned("This node's cache is full.")))

    def _needs(self, rows: list[Going], ahead: int) -> Iterator[int]:
        """Further room for each row to read what it has, and `ahead` more tokens."""
        for before, row in zip([None, *rows], rows, strict=False):
            length = len(row.tokens)
            stop = length + min(row.left - 1, ahead)
            if row.follows(before):
                yield self._store.fork_cost(length, stop)
            else:
                start = row.held.length if row.held is not None else 0
                yield self._store.cost(
                    start, stop, self._pacing.piece_end(start, length, self._piece) - start
                )

    def _read_and_draw(self) -> list[Part | Failure]:
        rows, logits = list[Going](), list[torch.Tensor]()
        reads = self._reads()
        for is_long in (False, True):
            if not (
                own := [read for read in reads if (len(read[0][0].tokens) > self._pacing.switch) == is_long]
            ):
                continue
            found, places = self.reader.read([piece for _, piece in own]), []
            for place, ((first, *followers), _) in enumerate(own):
                if first.held.length == len(first.tokens):
                    for row in followers:
                        self._store.close(row.held)
                        row.held = self._store.fork(first.held)
                        row.experts = None if row.experts is None else first.experts
                    rows += [first, *followers]
                    places += [place] * (1 + len(followers))
            logits.append(found if places == [*range(len(found))] else found[places])
        return draw(torch.cat(logits) if len(logits) > 1 else logits[0], rows) if rows else []

    def _reads(self) -> list[tuple[list[Going], Piece]]:
        """This step's pieces, each with the rows that wait for it."""
        alike: list[list[Going]] = []
        for row in self._running():
            if alike and row.follows(alike[-1][-1]):
                alike[-1].append(row)
            else:
                alike.append([row])
        reads, budget = [], self._piece
        for rows in alike:
            row, length = rows[0], len(rows[0].tokens)
            budget -= self._score(row, budget)
            if not row.is_read and (row.wants_scores or (budget <= 0 and not row.is_hurried)):
                continue
            most = self._piece if row.is_hurried else max(budget, 1)
            while (stop := self._pacing.piece_end(row.held.length, length, most)) < length and row.is_hurried:
                self.reader.read([Piece(row.held, row.tokens[row.held.length : stop], row.experts)])
            reads.append((rows, Piece(row.held, row.tokens[row.held.length : stop], row.experts)))
            budget -= 0 if row.is_read else stop - row.held.length
        return reads

    def _score(self, row: Going, budget: int) -> int:
        """Goes on with its prompt's log-probabilities, and returns for how many tokens.

        They take passes of their own, since those that fill the cache keep only their last logits.
        """
        count = 0
        while row.wants_scores and (count < budget or row.is_hurried):
            row.scoring = row.scoring or self._backend.score(Piece(row.held, row.tokens))
            row.scores = row.scores or PromptScores()
            if len(row.tokens) > 1:
                logits = next(row.scoring)
                add_prompt_scores(row.scores, logits, row.tokens, row.sampling.prompt_logprobs or 0)
                count += len(logits)
        row.scoring = row.scoring if row.wants_scores else None
        return count

    def _shrink(self) -> list[Part | Failure]:
        """The device has run out. Only some layers have taken the step, so no cache is kept."""
        running = self._running()
        for row in self._rows.values():
            self._put_back(row)
        self._store.clear()
        if self._is_fixed:
            raise _no_room(len(self._rows))
        if len(running) == 1 and self._piece == _LEAST_PIECE:
            return [self._refuse(running[0])]
        self._backend.lower(self._store.spare())
        self._piece, self._limit = max(self._piece // 2, _LEAST_PIECE), max(len(running) * 3 // 4, 1)
        return []

    def _refuse(self, row: Going) -> Failure:
        self.abort(row.number)
        return Failure(row.number, _no_room(1))


def _no_room(rows: int) -> EngineError:
    what = "A rollout" if rows == 1 else f"A batch of {rows} rollouts"
    remedy = "Shorten the prompt, or lower max_tokens." if rows == 1 else "Lower batch_size, or leave it out."
    return EngineError(f"{what} this long does not fit in this machine's memory. {remedy}")
