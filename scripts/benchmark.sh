#!/usr/bin/env bash
# Installs what is needed, and measures the codec and the swarm. See --help, and docs/performance.md.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/scripts/install.sh" benchmark
PYTHONPATH="$root/scripts" exec "$root/.venv/bin/python" -m benchmark "$@"
