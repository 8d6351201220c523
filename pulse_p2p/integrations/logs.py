"""The swarm's figures in a training framework's logs."""

import math
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterable

from pulse_p2p.nodes.trainer.publisher import Publisher
from pulse_p2p.rollouts.rollout import Rollout

_SHARES = 16  # volunteers whose share of a step is logged
_ADVICE_SECONDS = 60.0


class SwarmLog:
    """For any thread of the rank that sends."""

    def __init__(self, publisher: Publisher) -> None:
        self._publisher, self._lock = publisher, threading.Lock()
        self._count, self._seconds, self._tokens = 0, defaultdict[str, float](float), Counter[str]()
        self._remedy, self._advised_at = "", -math.inf

    def add(self, rollouts: Iterable[Rollout]) -> None:
        with self._lock:
            for rollout in rollouts:
                self._count += 1
                self._tokens.update(rollout.tokens_by_volunteer())
                for stage, seconds in rollout.seconds.items():
                    self._seconds[stage] += seconds

    def take(self) -> dict[str, float]:
        """Times and shares are of the rollouts that have been added since the last call, if any."""
        with self._lock:
            count, seconds, tokens = self._count, self._seconds, self._tokens
            self._count, self._seconds, self._tokens = 0, defaultdict(float), Counter()
        working = [v.id for v in self._publisher.volunteers if v.connected and not (v.set_aside or v.waits)]
        figures: dict[str, float] = {"volunteers": len(working), "patch_bytes": self._publisher.patch_bytes}
        if count:
            tokens.update(dict.fromkeys(working, 0))
            figures |= {f"seconds/{stage}": total / count for stage, total in seconds.items()}
            figures |= {f"share/{peer[-6:]}": n / tokens.total() for peer, n in tokens.most_common(_SHARES)}
            self._advise()
        return figures

    def _advise(self) -> None:
        """Logs take numbers only, so the sentence is printed beside them, when it has changed."""
        lately, now = self._publisher.lately, time.monotonic()
        if lately["remedy"] != self._remedy and now > self._advised_at + _ADVICE_SECONDS:
            self._remedy, self._advised_at = lately["remedy"], now
            print(lately["advice"], file=sys.stderr, flush=True)
