#!/usr/bin/env bash
# Trains the real verl on a swarm, on a CPU. It installs verl into build/verl first. CI leaves it out.
# Usage: scripts/check-verl.sh [PYTEST-ARGUMENT...]. It needs Linux, Python 3.11 or 3.12, and 6 GB of memory.
set -euo pipefail
cd "$(dirname "$0")/.."
folder=build/verl

scripts/install.sh dev
if [ "$(cat $folder/installed 2>/dev/null)" != "$(cksum <pyproject.toml)" ]; then
  .venv/bin/python -m venv $folder
  # Of verl's extra `verl-core`, these are what its trainer imports. transformers is the oldest that both take.
  $folder/bin/pip install --quiet --no-compile verl==0.9.1 "TransferQueue>=0.1.10" cachetools nvtx pillow \
    transformers==5.5.3 "$(grep ^torch== constraints.txt)" --editable .
  cksum <pyproject.toml >$folder/installed
fi

export OMP_NUM_THREADS=1
unset PYTHONDONTWRITEBYTECODE
# Ray listens on every address, so it gets a network with loopback alone. Its processes end with the tests.
exec unshare --map-root-user --net --pid --fork --kill-child --mount-proc \
  bash -c 'ip link set lo up && "$@"; exit' - .venv/bin/pytest -q --timeout 1800 tests/integrations/check_verl.py "$@"
