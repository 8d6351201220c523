#!/usr/bin/env bash
# Runs mirrors on a real S3 server, SeaweedFS, over links that delay, throttle and cut. It listens on loopback alone.
# Usage: scripts/check-mirror.sh [pytest's arguments]. It takes `weed` from $WEED or the PATH, or installs it with micromamba.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/install.sh dev
export OMP_NUM_THREADS=1 WEED=${WEED:-$(command -v weed || echo "$PWD/build/weed/bin/weed")}
unset PYTHONDONTWRITEBYTECODE
if [ ! -x "$WEED" ]; then
  command -v micromamba >/dev/null || { echo "Install SeaweedFS or micromamba, and run this again." >&2 && exit 1; }
  micromamba create --quiet --yes --prefix build/weed --channel conda-forge seaweedfs=4.18
fi
exec .venv/bin/pytest -q tests/mirror/check_s3.py "$@"
