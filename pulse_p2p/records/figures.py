"""The names of what a trainer counts. Homes store their counts under them, so none may change its meaning."""

from collections import defaultdict
from collections.abc import Callable, Mapping

# Seconds that rollouts have spent, by cause.
PUBLISHING = "publishing"  # the trainer has not signed the version yet
SPREADING = "spreading"  # volunteers with free places have yet to get it
DRAINING = "draining"  # they have it, and keep the last one for rollouts that still run
LOADING = "loading"  # none has a model in its engine, and some are getting one
PLACE, GENERATING, RETURN, AUDIT = "place", "generating", "return", "audit"
STAGES = {
    "version": (PUBLISHING, SPREADING, DRAINING, LOADING),
    PLACE: (PLACE,),
    GENERATING: (GENERATING,),
    RETURN: (RETURN,),
    AUDIT: (AUDIT,),
}

# Tokens that were thrown away, by reason.
STALE, MOVED, DOUBTED, BANNED, WITHDRAWN = LOSSES = "stale", "moved", "doubted", "banned", "withdrawn"

RECEIVED, TOKENS, ROLLOUTS = "received", "tokens", "rollouts"  # the last two have been returned
SERVED = "served"  # seconds in which a volunteer could be given work
ASKED = "asked"  # seconds in which any rollout was open
QUEUED = "queued"  # seconds that rollouts have waited at the trainer, added up
VERSIONS = "versions"
# Bytes. The first three count one copy of each version, and the others all that the trainer has sent.
PATCHES, WHOLE, FULL, UPLOADED, CHUNKS = "patches", "whole", "full", "uploaded", "chunks"

NOBODY = ""  # for a count that is no volunteer's
Counts = defaultdict[tuple[str, str], float]  # by volunteer and name
Count = Callable[[Mapping[tuple[str, str], float]], None]  # adds them to the run's


def counts() -> Counts:
    return defaultdict(float)


def totals(given: Mapping[tuple[str, str], float]) -> defaultdict[str, float]:
    """Over all volunteers."""
    sums = defaultdict[str, float](float)
    for (_, name), value in given.items():
        sums[name] += value
    return sums


def shares(given: Mapping[tuple[str, str], float]) -> dict[str, float]:
    """Each volunteer's, of the tokens that were returned."""
    tokens = {peer: value for (peer, name), value in given.items() if name == TOKENS and value}
    total = sum(tokens.values())
    return {peer: value / total for peer, value in tokens.items()}


def by_stage(seconds: Mapping[str, float], rollouts: float = 1) -> dict[str, float]:
    return {stage: sum(seconds.get(c, 0.0) for c in causes) / rollouts for stage, causes in STAGES.items()}
