"""Time and memory as the model grows. The larger models are the real one's tensors, repeated."""

import filecmp
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmark import speed, table
from benchmark.runs import Tensors, cast, copy_name, last_step, repeated
from pulse_p2p.checkpoints.checkpoint import SINGLE
from pulse_p2p.checkpoints.export import model_folder
from pulse_p2p.checkpoints.tensors import TensorSource
from pulse_p2p.records.layout import Layout, TensorSpec
from pulse_p2p.text import size

_PAPER_TIMES = 52  # 14 GB
# A child's peak starts from its parent's size, so the command reports its own from after the exec.
_PULSE = """
import atexit, re
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
from pulse_p2p.cli.main import main
main()
"""


def report(work: Path) -> None:
    old, new = map(cast, last_step(work))
    nbytes = sum(tensor.nbytes for tensor in old.values())
    table.heading("in memory, one thread", "memcpy", "`pulse_p2p.diff`", "`pulse_p2p.apply`")
    for times in (1, 10):
        ms = speed.measure(repeated(old, times), repeated(new, times), 5, with_rivals=False)
        table.row(
            size(times * nbytes), *(f"{ms[name]:.0f} ms" for name in ("memcpy", "diff ours", "apply ours"))
        )

    table.heading("files", "patch", "`pulse diff`", "its peak memory", "`pulse apply`", "its peak memory")
    for times in (1, 10, _PAPER_TIMES):
        if shutil.disk_usage(work).free < 3.1 * times * nbytes:
            raise SystemExit(f"This needs {size(3.1 * times * nbytes)} of free disk in {work}. Try --work.")
        with tempfile.TemporaryDirectory(dir=work) as name:
            folder = Path(name)
            _write(old, times, folder / "old")
            _write(new, times, folder / "new")
            cells = _run(folder, "diff", "old", "new", "-o", "patch") + _run(
                folder, "apply", "old", "patch", "-o", "out"
            )
            if not filecmp.cmp(folder / "new" / SINGLE, folder / "out" / SINGLE, shallow=False):
                raise SystemExit("`pulse apply` did not rebuild the new checkpoint.")
            table.row(size(times * nbytes), size((folder / "patch").stat().st_size), *cells)


def _write(weights: Tensors, times: int, folder: Path) -> None:
    source = TensorSource(weights)
    origins = {
        TensorSpec(copy_name(n, spec.name), spec.dtype, spec.shape): spec
        for n in range(times)
        for spec in source.layout.tensors
    }
    with model_folder(folder, Layout.of(origins, {}), {}) as writer:
        for copy, origin in origins.items():
            for block, real in zip(copy.blocks(), origin.blocks(), strict=True):
                writer.write(block, source.read(real))


def _run(folder: Path, *arguments: str) -> list[str]:
    start = time.perf_counter()
    printed = subprocess.run(
        [sys.executable, "-c", _PULSE, *arguments], cwd=folder, check=True, capture_output=True
    )
    return [f"{time.perf_counter() - start:.1f} s", size(1024 * int(printed.stdout.split()[-1]))]
