from collections import defaultdict

import pytest

from pulse_p2p.monitoring.advice import advise
from pulse_p2p.records.account import ADVICE_CHARS

BUSY = {"rollouts": 10, "tokens": 1000, "generating": 20, "patches": 100, "chunks": 120}


@pytest.mark.parametrize(
    ("counts", "remedy", "words"),
    [
        ({"rollouts": 0}, None, "No rollout has been returned"),
        ({"place": 5}, None, "take 2.5 s, and no wait holds them back"),
        ({"place": 0.9, "generating": 0.1}, None, "no wait"),
        ({"spreading": 22, "draining": 20, "place": 20, "audit": 18}, "int8", "22% is waiting for their"),
        ({"place": 60}, "volunteers", "take 8.0 s, of which 75% is waiting for a free place"),
        ({"draining": 30, "place": 10}, "span_versions", "50% is waiting for volunteers to finish"),
        ({"spreading": 20}, "int8", "50% is waiting for their version"),
        ({"spreading": 20, "is_on_grid": 1}, "max_staleness", "a higher max_staleness"),
        ({"spreading": 20, "chunks": 400}, "seed", "each patch 4.0 times"),
        ({"loading": 20}, "time", "the whole model"),
        ({"publishing": 20}, "max_staleness", "for the trainer to publish"),
        ({"publishing": 20}, "max_staleness", "unless min_step"),
        ({"return": 20}, "max_upload", "on the network"),
        ({"return": 20, "chunks": 400}, "seed", "on the network"),
        ({"audit": 20}, "audit", "--audit-device"),
        ({"stale": 1000, "place": 60}, "max_staleness", "50% of tokens turned stale"),
        ({"moved": 1000}, "span_versions", "50% of tokens could not be continued"),
        ({"moved": 1000, "audit": 60}, "audit", "75%"),
    ],
)
def test_the_longest_wait_that_matters_is_named_with_its_remedy(counts, remedy, words):
    advice = advise(defaultdict(float, BUSY | counts), is_on_grid="is_on_grid" in counts)
    assert advice.remedy == remedy and words in advice.sentence and len(advice.sentence) < ADVICE_CHARS / 1.5
