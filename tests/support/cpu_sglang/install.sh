#!/usr/bin/env bash
# Builds an environment in which SGLang's own wheel, unedited, serves from a CPU. It compiles nothing.
# Usage: install.sh FOLDER
set -euo pipefail
folder=${1:?Usage: install.sh FOLDER}
python3 -m venv "$folder"
install() {
  "$folder/bin/python" -m pip install -q --disable-pip-version-check --no-warn-conflicts --no-compile "$@"
}

# Only what a text model's server imports. The rest of SGLang's requirements are mostly for GPUs.
install torch==2.13.0 torchvision==0.28.0 triton==3.9.0 transformers==5.19.0 tokenizers==0.23.2 \
  apache-tvm-ffi==0.1.11 compressed-tensors==0.18.0 xgrammar==0.2.9 openai==2.8.0 openai-harmony==0.0.4 \
  sentencepiece==0.2.1 fastapi==0.168.5 meteorjson==3.13.0 msgspec==0.23.0 uvicorn==0.58.0 \
  aiohttp blake3 dill einops gguf jsonschema partial-json-parser psutil pybase64 python-multipart pyzmq \
  requests setproctitle soundfile uvloop watchfiles zstandard
install --no-deps sglang==1.0.1

# From a copy, or the build would leave files in the checkout.
copy=$(mktemp -d)
trap 'rm -r "$copy"' EXIT
cp -r "$(dirname "$0")"/{pyproject.toml,sglang_torch_only} "$copy"
install "$copy"

# A missing package shows here. This also writes the bytecode that every start would otherwise compile.
env -u PYTHONDONTWRITEBYTECODE HF_HUB_OFFLINE=1 "$folder/bin/python" -W ignore -c '
import sglang.launch_server, sglang.srt.entrypoints.http_server, sglang.srt.models.llama
from sglang.srt.platforms import current_platform
assert type(current_platform).__name__ == "TorchOnly"'
echo "pulse serve INVITE --engine sglang --engine-python $folder --device cpu \\"
echo '  --engine-args="--attention-backend torch_native --max-total-tokens 8192 --sleep-on-idle"'
