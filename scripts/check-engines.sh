#!/usr/bin/env bash
# Checks what we use of vLLM and SGLang against their released source. It needs no GPU, and installs neither.
# Usage: scripts/check-engines.sh [vllm==X] [sglang==Y]. By default, the releases that the adapters name.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/install.sh dev
.venv/bin/python -m tests.sources.fetch "$@"
exec .venv/bin/pytest -q tests/sources/check_*.py
