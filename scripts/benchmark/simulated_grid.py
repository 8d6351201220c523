"""A 7B step on the 8-bit grid to 1,000 simulated homes, with the costs that `latency` has measured."""

import json
import math
from pathlib import Path

from benchmark import latency, simulated, table
from benchmark.runs import cast, last_step
from pulse_p2p.text import size

# For each weight, in the main run's last step.
_PATCH_BYTES = 43_900 / 134_515_008


def report(work: Path) -> None:
    if not (path := work / latency.COSTS).exists():
        latency.stages(work, [cast(each) for each in last_step(work)], ("int8",))
    costs = json.loads(path.read_text())
    patch, trainer = int(_PATCH_BYTES * latency.WEIGHTS), costs["call"] + costs["published"]
    volunteer = costs["synced"] + costs["serving"]
    # The simulator's layout is bf16, so this gives it as many blocks as the codes have.
    outcome = simulated.simulate(1000, homes=True, model=latency.WEIGHTS, patch=patch)
    spread = outcome.seconds[math.ceil(0.95 * len(outcome.seconds)) - 1]
    table.heading("patch", "the trainer", "spreading to 95%", "a volunteer", "95% serving")
    times = (f"{each:.1f} s" for each in (trainer, spread, volunteer))
    table.row(size(patch), *times, f"**{trainer + spread + volunteer:.1f} s**")
