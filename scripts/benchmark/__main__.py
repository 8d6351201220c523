import argparse
import importlib
import os
import platform
import re
from pathlib import Path

import benchmark
from benchmark.cases import CASES

PARTS = (
    "sizes",
    "speed",
    "memory",
    "serving_memory",
    "update",
    "experts",
    "startup",
    "scale",
    "ranks",
    "spread",
    "joining",
    "shortcut",
    "mirror",
    "simulated",
    "crowd",
    "rollouts",
    "decoding",
    "streaming",
    "scheduling",
    "slowed",
    "audit",
    "audit_cost",
    "routing",
    "learning",
    "long_rollouts",
    "spanning",
    "grid",
    "grid_learning",
    "latency",
    "simulated_grid",
    "home_pc",
    "llama_speed",
)

parser = argparse.ArgumentParser(prog="scripts/benchmark.sh", description=benchmark.__doc__)
parser.add_argument(
    "parts",
    nargs="*",
    metavar="PART",
    help=f"any of {', '.join(PARTS)}; by default, all. `spread`, `joining`, `crowd` and `slowed` need root",
)
parser.add_argument(
    "--work",
    type=Path,
    default=Path(__file__).parents[2] / "build" / "benchmark",
    help="where checkpoints are kept between runs: 3 GB, and 45 GB while `scale` runs",
)
parser.add_argument("--case", action="append", choices=CASES, help="of `spread`; may be repeated")
parser.add_argument("--no-rivals", action="store_true", help="in `spread`, measure pulse alone")
options = parser.parse_args()
if unknown := set(options.parts) - set(PARTS):
    parser.error(f"there is no part '{min(unknown)}'; choose from {', '.join(PARTS)}")
options.work.mkdir(parents=True, exist_ok=True)

cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
cores = len(os.sched_getaffinity(0))
print(f"{cpu[1] if cpu else platform.machine()}, {cores} cores, Python {platform.python_version()}")
for name in options.parts or PARTS:
    print(f"\n## {name}", flush=True)
    more = (options.case or (), not options.no_rivals) if name == "spread" else ()
    importlib.import_module(f"benchmark.{name}").report(options.work.absolute(), *more)
