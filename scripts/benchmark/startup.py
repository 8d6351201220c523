"""Time until `pulse --help` has printed, and until the kernels can run."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmark import table

_ROUNDS = 7
_KERNELS = """
import time
start = time.perf_counter()
from pulse_p2p.codec import warmup
warmup.encoder()
warmup.decoder()
print(time.perf_counter() - start)
"""


def _help_seconds() -> float:
    start = time.perf_counter()
    subprocess.run([Path(sys.executable).with_name("pulse"), "--help"], check=True, capture_output=True)
    return time.perf_counter() - start


def report(work: Path) -> None:
    with tempfile.TemporaryDirectory(dir=work) as cache:
        command, environment = [sys.executable, "-c", _KERNELS], os.environ | {"NUMBA_CACHE_DIR": cache}
        first, *later = (float(subprocess.check_output(command, env=environment)) for _ in range(_ROUNDS + 1))
    table.heading("", "seconds")
    table.row("`pulse --help`", f"{statistics.median(_help_seconds() for _ in range(_ROUNDS)):.2f}")
    table.row("bf16 kernels ready, imports included: first run, which compiles them", f"{first:.1f}")
    table.row("the same, on later runs", f"{statistics.median(later):.2f}")
