#!/usr/bin/env bash
# Makes a virtual environment with the real vLLM, which runs on a CPU through the plug-in beside this script.
# Usage: install.sh FOLDER RELEASE. It compiles nothing. A second run renews only the plug-in.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
folder=$1 release=$2
install() { "$folder/bin/python" -m pip install --quiet --disable-pip-version-check --no-warn-conflicts "$@"; }

if [ "$(cat "$folder/installed" 2>/dev/null)" != "$release" ]; then
  echo "Installing vLLM $release into $folder. This takes a few minutes, and 3 GB or more." >&2
  "$here/../../../.venv/bin/python" -m venv "$folder"
  install --no-deps --no-compile "vllm==$release"
  # Its requirements, less the extras and those that only a GPU or video needs.
  sed -n 's/^Requires-Dist: //p' "$folder"/lib/python*/site-packages/vllm-*.dist-info/METADATA |
    grep -v 'extra ==' |
    grep -viE '^(torch|nvidia|nvtx|pynv|flashinfer|apache-tvm|tilelang|quack|humming|tokenspeed|fastsafe|instantt)' \
      >"$folder/requirements.txt"
  grep -E '^(torch|transformers|triton)==' "$here/../../../constraints.txt" >>"$folder/requirements.txt"
  # pulse-p2p is there for `vllm serve` with its plug-in, and must fit beside them.
  install --no-compile --requirement "$folder/requirements.txt" --editable "$here/../../.."
  echo "$release" >"$folder/installed"
fi
install --no-deps --force-reinstall "$here"
# Writes the bytecode of what a start imports, which is far less than all of it.
PYTHONDONTWRITEBYTECODE='' VLLM_NO_USAGE_STATS=1 "$folder/bin/python" - >"$folder/import.log" 2>&1 <<'END' ||
import vllm.entrypoints.cli.serve, vllm.model_executor.models.transformers, vllm.v1.worker.cpu_worker
import vllm.v1.worker.cpu.standalone_model_runner
from vllm.platforms import current_platform

assert type(current_platform).__name__ == "TorchOnlyCpu", "vLLM has not taken the plug-in"
END
  { tail -n 20 "$folder/import.log" >&2 && exit 1; }
