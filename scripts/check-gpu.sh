#!/usr/bin/env bash
# Tests the kernels on this machine's GPU, and then runs the whole job there: training, patches, rollouts and audit.
# It needs a Python with a CUDA build of torch, which PYTHON may name. It needs no hivemind and no network,
# unless one of a few packages is missing: pip then puts that into build/gpu.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-$([ -x .venv/bin/python ] && echo .venv/bin/python || echo python3)}

if ! "$python" -c 'import os, sys, torch; sys.exit(not (torch.cuda.is_available() or os.getenv("TRITON_INTERPRET")))' 2>/dev/null; then
  echo "Error: $python is no Python with a torch that sees a GPU. Name another in PYTHON, or set TRITON_INTERPRET=1 for a dry run." >&2
  exit 1
fi
extras=$PWD/build/gpu/$("$python" -c 'import sys; print(sys.implementation.cache_tag)') # they suit one Python
export PYTHONPATH=$PWD:$PWD/scripts:$extras${PYTHONPATH:+:$PYTHONPATH} HF_HUB_OFFLINE=1
absent() {
  "$python" -c '
import importlib.util, sys
print(*(name for name in sys.argv[1:] if not importlib.util.find_spec(name.replace("-", "_"))))
' "$@"
}
large=$(absent accelerate transformers triton) # they must fit this torch, so they are not put beside it
if [ -n "$large" ]; then
  echo "Error: $python lacks $large. Run: $python -m pip install $large" >&2
  exit 1
fi
missing=$(absent base58 blake3 cryptography greenlet msgpack numba pytest pytest-timeout xxhash zstandard)
# shellcheck disable=SC2086
[ -z "$missing" ] || "$python" -m pip install --quiet --target "$extras" $missing

status=0
"$python" -m pytest -q tests/cuda_ops tests/weights/test_gpu.py tests/engines/test_graphs.py -m 'not slow' \
  -k 'not compile_for_each' || status=1
"$python" -m benchmark.gpu || status=1
echo
echo "$([ $status = 0 ] && echo Passed || echo FAILED), in $SECONDS s."
exit $status
