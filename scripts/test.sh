#!/usr/bin/env bash
# Installs what is needed, and runs the linters and the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/install.sh dev
scripts/install-chromium.sh
.venv/bin/ruff check .
.venv/bin/ruff format --check .
.venv/bin/lint-imports --no-cache --no-logo
.venv/bin/mypy &
mypy=$!
.venv/bin/python -m compileall -q pulse_p2p cuda_ops tests # once, rather than in each process that a test starts
# Many tests wait on sockets, so two cores have room for three.
OMP_NUM_THREADS=1 .venv/bin/pytest -q -n 3 --dist loadfile --no-loadscope-reorder "$@"
wait "$mypy"
