#!/usr/bin/env bash
# Has uv resolve this package together with each large trainer, and with vLLM. It installs none of them.
# Usage: scripts/check-beside.sh [REQUIREMENT...]. By default, the releases that docs/trainers.md lists.
set -euo pipefail
cd "$(dirname "$0")/.."
[ $# -gt 0 ] || set -- verl==0.9.1 "verl[vllm]==0.9.1" "openrlhf[vllm]==0.11.2" "skyrl[skyrl-train]==0.4.0" vllm==0.36.0
scripts/install.sh dev
scripts/install-uv.sh

# Its build script imports torch and looks for CUDA, even only to say what it needs.
cat >build/uv/beside.toml <<'END'
[[dependency-metadata]]
name = "flash-attn"
requires-dist = ["einops", "torch"]
END

for wanted in "$@"; do
  chosen=$(echo "$wanted" | build/uv/bin/uv pip compile - pyproject.toml --config-file build/uv/beside.toml \
    --python-version 3.12 --python-platform x86_64-manylinux_2_35 --quiet --no-annotate --no-header)
  echo "$wanted: $(grep -E '^(huggingface-hub|peft|torch|transformers)==' <<<"$chosen" | xargs)"
done
