#!/usr/bin/env bash
# Installs what is needed, and runs the linters and the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/install.sh dev
scripts/install-chromium.sh
.venv/bin/ruff check .
.venv/bin/ruff format --check .
.venv/bin/mypy
.venv/bin/lint-imports --no-cache
OMP_NUM_THREADS=1 exec .venv/bin/pytest -q -n 2 --dist loadfile "$@"
