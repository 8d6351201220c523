"""Which rollouts of a volunteer past its probation are checked, and how much of each."""

import math
from random import Random

from pulse_p2p.rollouts.trainer.audit.record import Record

LEAST_SHARE = 0.05
_BUDGET_SECONDS = 10.0  # of such checks that may wait


class Picker:
    """`share` is the user's, which holds whatever it costs. With None, the share gives way to the budget."""

    def __init__(self, share: float | None, random: Random) -> None:
        self.waiting = 0  # tokens that have been picked, and not read yet
        self._share, self._random = share, random
        self._tokens = self._seconds = 0.0  # of the latest passes

    def timed(self, tokens: int, seconds: float) -> None:
        self._tokens, self._seconds = 0.8 * self._tokens + tokens, 0.8 * self._seconds + seconds

    def pick(self, records: list[Record], tokens: int) -> int:
        """How many of a rollout's tokens to check, from its start. `records` are of those that drew it.

        Picks are spread evenly, since by chance alone some gaps between them would be long.
        """
        backlog = self.waiting * self._seconds / (self._tokens or 1)
        kept = 1.0 if self._share or backlog <= _BUDGET_SECONDS else (_BUDGET_SECONDS / backlog) ** 2
        is_picked = False
        for record in records:
            share = kept * max(record.share, self._share or LEAST_SHARE)
            record.trusted += 1
            record.due += share * self._random.uniform(1 - (spread := 1 - share), 1 + spread)
            is_picked, record.due = is_picked or record.due >= 1 or share >= 1, record.due % 1
        # Any length may come up, so no part of a rollout is safe to forge.
        return is_picked * min(math.ceil(tokens * kept / (1 - self._random.random())), tokens)
