import argparse
import os
import subprocess
import sys

import torch

from benchmark import gpu
from benchmark.gpu.cases import CASES

parser = argparse.ArgumentParser(prog="python -m benchmark.gpu", description=gpu.__doc__)
parser.add_argument("--case", choices=CASES, help="by default, each in turn")
options = parser.parse_args()
if not torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1":
    sys.exit("Error: torch sees no GPU.")
if options.case:
    from benchmark.gpu.job import run

    sys.exit(not run(options.case))

# A process for each, since CUDA stays broken after some errors.
command = [sys.executable, "-m", "benchmark.gpu", "--case"]
if failed := [name for name in CASES if subprocess.call([*command, name])]:
    sys.exit(f"\nFailed, or missed a target: {', '.join(failed)}.")
