#!/usr/bin/env bash
# Installs what is needed, and runs a whole swarm on this machine. Arguments go to `pulse demo`.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/scripts/install.sh"
exec "$root/.venv/bin/pulse" demo "$@"
