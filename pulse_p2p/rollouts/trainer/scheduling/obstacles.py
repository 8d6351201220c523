"""Bundles that no volunteer can take: why not, and when they start again or fail."""

from collections.abc import Callable, Iterator

from pulse_p2p.rollouts.trainer.scheduling import pools
from pulse_p2p.rollouts.trainer.scheduling.bundles import Bundle, Terms, Versions, Worker
from pulse_p2p.rollouts.trainer.scheduling.lanes import Lane
from pulse_p2p.rollouts.trainer.scheduling.outputs import GaveUp
from pulse_p2p.rollouts.trainer.scheduling.state import State
from pulse_p2p.text import plain

AUDIT_REMEDY = "Add another volunteer. If you trust these, raise --audit-tolerance and --audit-margin instead"
_LOADING_SECONDS = 300.0  # that a long rollout waits for a volunteer that may have room once it has loaded


def describe(state: State, bundle: Bundle) -> str | None:
    versions, terms, workers = state.versions(), bundle.terms, state.workers.values()
    needed, kinds = terms.begun_on or terms.needs(versions), [kind for kind, _ in state.pools]
    if needed > versions.head:
        return f"version {needed} has not been published"
    able = [kind for kind in kinds if kind.is_able(terms)]
    working = [worker.standing for worker in workers if worker.works and worker.version]
    if working and all(each.record.failures > 1 for each in working):
        name = plain(working[0].name)
        return f"the rollouts of {name}, and of any other volunteer, fail the audit. {AUDIT_REMEDY}"
    if bundle.assignment or any(terms.accepts(kind.version, versions) for kind in able):
        return None
    if not able and (longest := _longest_context(state, terms)):
        return f"no volunteer has room for a context of more than {longest:,} tokens"
    if kinds and not able:
        lacking = min((terms.abilities - kind.abilities for kind in kinds), key=len)
        return f"no volunteer can follow {' and '.join(sorted(lacking))} with its engine"
    if trusted := sum(worker.works for worker in workers):
        if all(worker.is_resting for worker in workers if worker.works):
            return f"each volunteer is paused, or waits for the next run ({trusted} connected)"
        held = max((kind.version for kind in kinds), default=0)
        best = f"the newest that one serves is {held}" if held else "none has loaded the model yet"
        why = "; rollouts that are running can hold up an update" if state.running else ""
        return f"no volunteer has version {needed} ({trusted} connected, and {best}{why})"
    if waiting := [worker.standing for worker in workers if worker.connected and worker.standing.waits]:
        return f"{plain(waiting[0].name)} gets no work, since {waiting[0].waits}"
    if banned := [worker.standing for worker in workers if worker.standing.banned]:
        return f"the only volunteers have been set aside ({plain(banned[-1].name)}: {banned[-1].banned})"
    return "no volunteer is connected; each runs `pulse serve INVITE`"


def unblock(state: State, lane: Lane, versions: Versions) -> None:
    """Sees to bundles whose tokens nobody will go on from."""
    is_stuck, is_streamed = lane.terms.begun_on and _is_stuck(state, lane, versions), lane.head.streamed
    for bundle in _heads(
        state, lane, lambda b: (is_stuck and b.streamed == is_streamed) or b.is_stale(versions)
    ):
        # Whoever handed its tokens back will not go on from them now, or kept on until they were stale.
        if (worker := state.workers.get(bundle.owed_by or "")) and worker.connected and worker.version:
            has_let_go = not (bundle.spans or worker.id in bundle.avoid)
            if worker.id in bundle.crowded if bundle.is_stale(versions) else has_let_go:
                state.blame(worker, bundle)
        if bundle.streamed:
            reason = f"Its volunteer was lost, and no other still serves version {lane.terms.begun_on}."
            state.out.append(GaveUp(bundle, reason))
        else:
            bundle.start_again(state.loss_of(bundle), state.counts)
            state.lanes.add(bundle, first=True)


def refuse_too_long(state: State, lane: Lane, versions: Versions, now: float) -> None:
    needed = lane.terms.context
    if not (lane.count and needed and 0 < (longest := _longest_context(state, lane.terms)) < needed):
        lane.too_long_since = None
        return
    lane.too_long_since = lane.too_long_since or now

    def may_have_room(worker: Worker) -> bool:
        """Once it has loaded. A context that it had with another model says nothing."""
        is_outdated = versions.model(worker.served) != versions.model(versions.head)
        return worker.works and (is_outdated or (not worker.version and worker.context >= needed))

    if now < lane.too_long_since + _LOADING_SECONDS and any(map(may_have_room, state.workers.values())):
        return
    reason = (
        f"No volunteer has room for a context of more than {longest:,} tokens, and a rollout needs more, with"
        " its prompt. Shorten the prompt, lower max_tokens, or add a volunteer with a larger card."
    )
    state.out += [GaveUp(bundle, reason, refused=True) for bundle in _heads(state, lane, lambda _: True)]


def _is_stuck(state: State, lane: Lane, versions: Versions) -> bool:
    terms = lane.terms
    if pools.has_other(suiting := state.pools.suiting(terms, versions), terms.avoid):
        return False
    held = [kind.version for kind, _ in state.pools if kind.is_able(terms)]
    if lane.head.streamed:
        return not suiting and min(held, default=0) > terms.begun_on
    fresh = state.pools.suiting(terms._replace(begun_on=0), versions)
    if suiting:
        return pools.has_other(fresh, terms.avoid)
    return bool(fresh) and max(held) > terms.begun_on


def _heads(state: State, lane: Lane, is_taken: Callable[[Bundle], object]) -> Iterator[Bundle]:
    """Takes bundles off the front of a lane, as far as this poll's share goes."""
    while lane.count and state.work > 0 and is_taken(bundle := lane.head):
        state.lanes.remove(bundle)
        state.work -= 0.25
        yield bundle


def _longest_context(state: State, terms: Terms) -> int:
    return max((kind.context for kind, _ in state.pools if terms.abilities <= kind.abilities), default=0)
