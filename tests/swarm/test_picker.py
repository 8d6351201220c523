"""Which chunks a node asks for when offers stop."""

from random import Random

import pytest

from pulse_p2p.swarm.gossip.picker import Picker, Wants
from pulse_p2p.swarm.messages import Offer
from pulse_p2p.swarm.neighbour import Neighbour
from tests.support.memory import started
from tests.support.weights import Run


@pytest.mark.parametrize(("makes_offers", "goes_on_asking"), [(False, True), (True, False)])
def test_once_chunks_move_again_only_a_neighbour_that_makes_no_offers_is_asked(makes_offers, goes_on_asking):
    run = Run(tensors=16, size=60_000, rate=1e-4)
    swarm = started(run, "a")
    swarm.isolate("a")
    swarm.publish(run.step())
    core = swarm.peers["a"].core
    core.announced(swarm.trainer.core.head, 0.0)
    picker, holder = Picker(core.cache, 5, Random(0)), Neighbour("holder", False, 0, version=2)
    moving, overdue = Wants(patches=[2]), Wants(patches=[2], overdue=[2])
    if makes_offers:
        holder.downloads.offered(Offer.of(2, 1), 0)
        assert list(picker.take_offers(moving, [holder], [holder], 0))
    assert not list(picker.pick(moving, [holder], 0))
    assert list(picker.pick(overdue, [holder], 3))
    holder.downloads.open.clear()
    assert bool(list(picker.pick(moving, [holder], 4))) == goes_on_asking
