#!/usr/bin/env bash
# Installs what is needed, and measures the codec. See --help, and docs/performance.md.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/scripts/install.sh"
PYTHONPATH="$root/scripts" exec "$root/.venv/bin/python" -m benchmark "$@"
