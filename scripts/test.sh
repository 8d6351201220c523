#!/usr/bin/env bash
# Installs what is needed, and runs the linters and the tests. Arguments go to pytest.
# With --quick first, it runs only the tests that start no daemon and download nothing.
set -euo pipefail
cd "$(dirname "$0")/.."
if [ "${1:-}" != --quick ]; then
  scripts/install-programs.sh &
  programs=$!
fi
# Compiling every module of every library takes pip a minute. Python keeps those that the tests import.
unset PYTHONDONTWRITEBYTECODE
PIP_COMPILE=0 scripts/install.sh dev
export OMP_NUM_THREADS=1
if [ "${1:-}" = --quick ]; then
  exec .venv/bin/pytest -q -n 2 --dist loadfile -m "not slow" "${@:2}"
fi

wait "$programs"
.venv/bin/ruff check .
.venv/bin/ruff format --check .
.venv/bin/lint-imports --no-cache --no-logo
.venv/bin/mypy &
mypy=$!
# Many tests wait on sockets, so two cores have room for four.
.venv/bin/pytest -q -n 4 --dist loadfile --no-loadscope-reorder "$@"
wait "$mypy"
