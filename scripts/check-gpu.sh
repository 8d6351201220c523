#!/usr/bin/env bash
# Tests the kernels on this machine's GPU, then times the trainer's diff and a volunteer's update for 7B.
# It needs a Python with a CUDA build of torch, which PYTHON may name. It needs no hivemind and no network,
# unless one of a few small packages is missing: pip then puts that into build/gpu.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-$([ -x .venv/bin/python ] && echo .venv/bin/python || echo python3)}
export PYTHONPATH=$PWD:$PWD/scripts:$PWD/build/gpu

if ! "$python" -c 'import os, sys, torch; sys.exit(not (torch.cuda.is_available() or os.getenv("TRITON_INTERPRET")))' 2>/dev/null; then
  echo "Error: $python has no torch that sees a GPU. Name another in PYTHON, or set TRITON_INTERPRET=1 for a dry run." >&2
  exit 1
fi
missing=$("$python" -c '
import importlib.util, sys
print(*(name for name in sys.argv[1:] if not importlib.util.find_spec(name.replace("-", "_"))))
' base58 blake3 cryptography msgpack numba pytest pytest-timeout triton xxhash zstandard)
# shellcheck disable=SC2086
[ -z "$missing" ] || "$python" -m pip install --quiet --target build/gpu $missing

"$python" -m pytest -q tests/cuda_ops/test_kernels.py tests/weights/test_gpu.py -k 'not compile_for_each and not benchmark'
exec "$python" -m benchmark.gpu
