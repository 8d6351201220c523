"""A 7B step on the 8-bit grid to 1,000 simulated homes, with the costs that `latency` has measured."""

import json
import math
from pathlib import Path

from benchmark import latency, simulated, table
from benchmark.runs import cast, last_step
from pulse_p2p.text import size

_SMALL_PATCH = 2_600_000


def report(work: Path) -> None:
    if not (path := work / latency.COSTS).exists():
        latency.stages(work, [cast(each) for each in last_step(work)], ("int8",))
    costs = json.loads(path.read_text())
    trainer, volunteer = costs["call"] + costs["published"], costs["synced"] + costs["serving"]
    table.heading("patch", "the trainer", "spreading to 95%", "a volunteer", "95% serving")
    for patch in (int(costs["patch"]), _SMALL_PATCH):
        # The simulator's layout is bf16, so this gives it as many blocks as the codes have.
        outcome = simulated.simulate(1000, homes=True, model=latency.WEIGHTS, patch=patch)
        spread = outcome.seconds[math.ceil(0.95 * len(outcome.seconds)) - 1]
        times = (f"{each:.2f} s" for each in (trainer, spread, volunteer))
        table.row(size(patch), *times, f"**{trainer + spread + volunteer:.1f} s**")
