#!/usr/bin/env bash
# Runs real clients on the API, and compares its replies with the real vLLM's. It installs them into build/.
# Usage: scripts/check-clients.sh [renderers] [verifiers] [vllm]. By default, all. See docs/internals/engines.md.
set -euo pipefail
cd "$(dirname "$0")/.."
[ $# -gt 0 ] || set -- renderers verifiers vllm
scripts/install.sh dev
export OMP_NUM_THREADS=1
unset PYTHONDONTWRITEBYTECODE CUDA_VISIBLE_DEVICES

for part in "$@"; do
  case $part in
    renderers)
      folder=build/clients/renderers
      [ -x $folder/bin/pip ] || .venv/bin/python -m venv $folder
      $folder/bin/pip install --quiet "renderers[transformers]==0.1.12" httpx # which it imports, and does not declare
      .venv/bin/pytest -q --timeout 1800 tests/clients/check_renderers.py
      ;;
    verifiers)
      folder=build/clients/verifiers
      [ -x $folder/bin/pip ] || .venv/bin/python -m venv $folder
      $folder/bin/pip install --quiet verifiers==0.4.0 uv
      .venv/bin/pytest -q --timeout 1800 tests/clients/check_verifiers.py
      ;;
    vllm)
      release=$(.venv/bin/python -c "from pulse_p2p.engines.catalog import SERVERS; print(SERVERS['vllm'].release)")
      tests/support/cpu_vllm/install.sh build/engines/vllm "$release"
      .venv/bin/pytest -q --timeout 1800 tests/clients/check_vllm.py tests/clients/test_dialect.py \
        --engine vllm --engine-python build/engines/vllm --engine-device cpu \
        --engine-args="--enforce-eager --kv-cache-memory-bytes 200M --max-num-seqs 16"
      ;;
    *) echo "Usage: scripts/check-clients.sh [renderers] [verifiers] [vllm]" >&2 && exit 2 ;;
  esac
done
