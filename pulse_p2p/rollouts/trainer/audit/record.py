"""A volunteer's record with the audit: how far it is trusted, and when there is proof for a ban.

A rollout that fails is only *doubted*. It is drawn again, and what comes of that settles the doubt. It counts
as evidence only if neither rounding, nor the prompt, nor the volunteer's engine can be the cause.
"""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from pulse_p2p.records.work import Row
from pulse_p2p.rollouts.trainer.audit.suspicion import MARGINS, Fault, Scores

PROBATION_ROLLOUTS, PROBATION_TOKENS = 16, 2048  # a newcomer must have passed both
_HALVING = 12  # rollouts after that, with which the share that is checked halves
_PROOF, _FORGOTTEN = 2.5, 0.01  # a ban takes three rollouts, and each that passes takes a little off
_MANY_PROMPTS = 8  # that it fails in a row, which cannot all be hard
_REMEMBERED = 64  # prompts, and settings
_OWN_ENGINE = "transformers"  # whose tokens are drawn by the code that replays them


@dataclass
class Doubt:
    """One volunteer has failed one rollout."""

    peer: str
    reason: str
    seed: int
    engine: str
    is_open: bool  # it is plain, and has not been counted
    is_engine_cleared: bool
    is_prompt_cleared: bool


@dataclass
class Record:
    """It lasts while the trainer runs, so a restart puts everyone on probation."""

    engine: str = ""
    rollouts: int = 0  # that have passed, since its probation last began
    tokens: int = 0
    trusted: int = 0  # rollouts since that probation ended, checked or not
    scores: Scores = field(default_factory=Scores)
    failures: int = 0  # in a row
    failed_prompts: set[int] = field(default_factory=set)  # the hashes of theirs
    evidence: float = 0.0
    due: float = 0.0  # a rollout is picked whenever the shares of those before it have added up to 1
    # What its engine has been seen to get right.
    longest: int = 0  # of prompt and rollout together
    prompts: deque[int] = field(default_factory=lambda: deque(maxlen=_REMEMBERED))
    settings: deque[int] = field(default_factory=lambda: deque(maxlen=_REMEMBERED))
    bins: dict[int, int] = field(default_factory=dict)  # the histogram of all its margins
    total: float = 0.0  # of those

    @property
    def is_new(self) -> bool:
        return self.rollouts < PROBATION_ROLLOUTS or self.tokens < PROBATION_TOKENS

    @property
    def share(self) -> float:
        """Of its rollouts that its record alone calls for checking."""
        return 0.5 ** (self.trusted / _HALVING)

    def runs(self, engine: str) -> None:
        if engine != self.engine:
            self.engine, self.longest = engine, 0
            self.prompts.clear()
            self.settings.clear()
            self.begin_probation()

    def begin_probation(self) -> None:
        self.rollouts = self.tokens = self.trusted = 0

    def passed(self, row: Row, scores: Scores, tokens: int, length: int) -> None:
        self.scores, self.failures, self.longest = scores, 0, max(self.longest, length)
        self.rollouts, self.tokens = self.rollouts + 1, self.tokens + tokens
        self.evidence = max(self.evidence - _FORGOTTEN, 0.0)
        self.failed_prompts.clear()
        for seen, key in ((self.prompts, hash(row.prompt)), (self.settings, _settings(row))):
            if key not in seen:
                seen.append(key)

    def failed(self, peer: str, row: Row, fault: Fault, reason: str) -> Doubt:
        """`fault.place` counts from the start of the prompt."""
        self.failures += 1  # and its scores stay, or the same tokens might pass at the next try
        self.begin_probation()
        if len(self.failed_prompts) < _MANY_PROMPTS:
            self.failed_prompts.add(hash(row.prompt))
        has_right_logits = fault.kind == MARGINS
        is_known = fault.place < self.longest and _settings(row) in self.settings
        is_engine_cleared = is_known or (has_right_logits and self.engine == _OWN_ENGINE)
        is_prompt_cleared = has_right_logits or hash(row.prompt) in self.prompts
        return Doubt(
            peer, reason, row.seed, self.engine, fault.is_plain, is_engine_cleared, is_prompt_cleared
        )

    def settle_alone(self, doubts: list[Doubt]) -> list[Doubt]:
        """Those that are evidence, now that it has failed a rollout once more. That doubt is the last.

        A rollout comes back to a volunteer only if there is no other, so its own record has to speak. One
        that two volunteers have failed proves nothing, until a third has passed it.
        """
        last, has_failed_many = doubts[-1], len(self.failed_prompts) >= _MANY_PROMPTS
        same = [each for each in doubts if each.seed == last.seed]
        if len(same) < 2 or any(each.peer != last.peer for each in doubts):
            return []
        return _counted([d for d in same if d.is_engine_cleared and (d.is_prompt_cleared or has_failed_many)])

    def is_proved(self) -> bool:
        """Counts one more piece of evidence."""
        self.evidence += 1
        return self.evidence > _PROOF


def settle(doubts: list[Doubt], peers: Collection[str], engines: Collection[str]) -> list[Doubt]:
    """Those that are evidence, now that these volunteers have drawn the rollout rightly."""
    return _counted(
        [d for d in doubts if d.peer not in peers and (d.engine in engines or d.is_engine_cleared)]
    )


def _counted(doubts: list[Doubt]) -> list[Doubt]:
    """Drawing the same tokens twice is one piece of evidence."""
    found = list({(each.peer, each.seed): each for each in doubts if each.is_open}.values())
    for each in doubts:
        each.is_open = False
    return found


def _settings(row: Row) -> int:
    return hash(replace(row.sampling, max_tokens=1))
