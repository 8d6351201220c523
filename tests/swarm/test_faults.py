"""A little of the long runs in tests/stress."""

import pytest

from tests.stress import liars
from tests.stress.faults import Schedule

pytestmark = pytest.mark.slow


# 1224 and 1624 flip a bit in a block that is ahead. In 2814 a seed is asked for what a neighbour refuses.
@pytest.mark.parametrize("seed", [*range(60), 1224, 1624, 2814])
def test_no_schedule_of_faults_gives_wrong_weights_or_leaves_a_peer_stuck(seed):
    assert Schedule(seed).play().total() >= 8


@pytest.fixture(scope="module")
def normal():
    return max(liars.seconds("normal", 0, peers=10, patch=6 * 10**6))


@pytest.mark.parametrize("kind", liars.KINDS)
def test_three_bad_peers_in_ten_less_than_double_the_time(normal, kind):
    assert max(liars.seconds(kind, 0, peers=10, patch=6 * 10**6)) < 2 * normal


def test_the_trainer_does_not_spend_its_uplink_on_peers_that_all_others_have_dropped():
    patch = 8 * 10**6
    assert max(liars.seconds("corrupt", 0, peers=30, patch=patch)) < 2.5 * patch / liars.LINK.up
