"""Why the bundles of a lane wait, for the account of where rollouts spend their time."""

from collections import Counter

from pulse_p2p.records import figures
from pulse_p2p.rollouts.trainer.scheduling.bundles import Terms, Versions
from pulse_p2p.rollouts.trainer.scheduling.state import State


def causes(state: State, terms: Terms, versions: Versions) -> dict[str, float]:
    """In shares. A place that is taken counts as such, and a free one for whatever rules it out."""
    if (terms.begun_on or terms.needs(versions)) > versions.head:
        return {figures.PUBLISHING: 1.0}
    places = Counter[str]()
    for kind, pool in state.pools:
        if kind.is_able(terms):
            free = 0 if kind.suits(terms, versions) else pool.free
            is_held = kind.draining or 0 < terms.begun_on < kind.version  # `spans` would lift both
            places[figures.DRAINING if is_held else figures.SPREADING] += free
            places[figures.PLACE] += pool.places - free
    if total := places.total():
        return {cause: count / total for cause, count in places.items() if count}
    is_loading = any(w.works and not (w.version or w.is_resting) for w in state.workers.values())
    return {figures.LOADING if is_loading else figures.PLACE: 1.0}
