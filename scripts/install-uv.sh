#!/usr/bin/env bash
# Puts uv into build/uv, for the checks that resolve dependencies. A second run does nothing.
set -euo pipefail
cd "$(dirname "$0")/.."
if [ ! -x build/uv/bin/uv ]; then
  .venv/bin/python -m venv build/uv
  build/uv/bin/pip install --quiet uv
fi
