"""How long a request waits. The loop's clock is fake."""

import asyncio
import selectors
from unittest import mock

import pytest

from pulse_p2p import WaitTimeout
from pulse_p2p.rollouts.trainer.pending import PendingRequest
from pulse_p2p.rollouts.trainer.scheduling.bundles import Bundle
from pulse_p2p.rollouts.trainer.scheduling.drafts import Draft


class Skipping(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        self.now += timeout
        return []


@pytest.mark.parametrize(
    ("is_patient", "counts", "seconds"),
    [
        (True, [], 300),
        (True, [1, 2, 3, 4, 5], 1300),
        (True, [1, 2, 0, 1, 2], 700),  # it is drawn again and again
        (False, [1, 2, 3, 4, 5], 300),
    ],
)
def test_on_the_api_only_time_without_progress_counts(is_patient, counts, seconds):
    async def wait():
        node = mock.Mock(read=lambda function: function())
        pending = PendingRequest(node, mock.Mock(), 300, is_patient=is_patient)
        pending.add([Bundle((), 1, 1, drafts=(draft := Draft(),))])
        for turn, count in enumerate(counts, 1):
            loop.call_later(200 * turn, setattr, draft, "count", count)
        await pending.next()

    loop = asyncio.SelectorEventLoop(clock := Skipping())
    loop.time = lambda: clock.now
    with pytest.raises(WaitTimeout, match="300 s"):
        loop.run_until_complete(wait())
    loop.close()
    assert seconds <= clock.now <= seconds + 40
