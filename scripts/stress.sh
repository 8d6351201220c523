#!/usr/bin/env bash
# Runs one part of docs/internals/stress.md. Usage: scripts/stress.sh PART [AMOUNT]
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/install.sh stress
PYTHONPATH=scripts exec .venv/bin/python -m tests.stress "$@"
