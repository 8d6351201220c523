#!/usr/bin/env bash
# Makes a virtual environment with the real SGLang, which runs on a CPU through the plug-in beside this script.
# Usage: install.sh FOLDER RELEASE. It compiles nothing. A second run renews only the plug-in.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
folder=$1 release=$2
install() { "$folder/bin/python" -m pip install --quiet --disable-pip-version-check --no-warn-conflicts "$@"; }

if [ "$(cat "$folder/installed" 2>/dev/null)" != "$release" ]; then
  echo "Installing SGLang $release into $folder. This takes a few minutes, and 2 GB or more." >&2
  "$here/../../../.venv/bin/python" -m venv "$folder"
  # Only what a text model's server imports. The rest of SGLang's requirements are mostly for GPUs.
  install --no-compile torch==2.13.0 torchvision==0.28.0 triton==3.9.0 transformers==5.19.0 tokenizers==0.23.2 \
    apache-tvm-ffi==0.1.11 compressed-tensors==0.18.0 xgrammar==0.2.9 openai==2.8.0 openai-harmony==0.0.4 \
    sentencepiece==0.2.1 fastapi==0.168.5 meteorjson==3.13.0 msgspec==0.23.0 uvicorn==0.58.0 \
    aiohttp blake3 dill einops gguf jsonschema partial-json-parser psutil pybase64 python-multipart pyzmq \
    requests setproctitle soundfile uvloop watchfiles zstandard
  install --no-compile --no-deps "sglang==$release"
  echo "$release" >"$folder/installed"
fi
install --no-deps --force-reinstall "$here"
# A missing package shows here. This also writes the bytecode that every start would otherwise compile.
PYTHONDONTWRITEBYTECODE='' HF_HUB_OFFLINE=1 "$folder/bin/python" - >"$folder/import.log" 2>&1 <<'END' ||
import sglang.launch_server, sglang.srt.entrypoints.http_server, sglang.srt.models.llama
from sglang.srt.platforms import current_platform

assert type(current_platform).__name__ == "TorchOnly", "SGLang has not taken the plug-in"
END
  { tail -n 20 "$folder/import.log" >&2 && exit 1; }
