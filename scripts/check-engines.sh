#!/usr/bin/env bash
# Runs the engines' tests on the real vLLM and SGLang, on a CPU. It installs them into build/engines first.
# Usage: scripts/check-engines.sh [PART...] [ENGINE==RELEASE]. By default, every part. See docs/internals/engines.md.
set -euo pipefail
cd "$(dirname "$0")/.."
all=(vllm vllm-gpu-runner vllm-two-ranks vllm-stock sglang sglang-two-ranks)
parts=()
declare -A releases=()
for word in "$@"; do
  case $word in
    vllm==?* | sglang==?*) releases[${word%%==*}]=${word#*==} ;;
    *)
      [[ " ${all[*]} " == *" $word "* ]] || {
        echo "Usage: scripts/check-engines.sh [PART...] [ENGINE==RELEASE]. The parts are: ${all[*]}." >&2
        [[ $word == -h || $word == --help ]] && exit 0 || exit 2
      }
      parts+=("$word")
      ;;
  esac
done
[ ${#parts[@]} -gt 0 ] || parts=("${all[@]}")

scripts/install.sh dev
export OMP_NUM_THREADS=1
unset PYTHONDONTWRITEBYTECODE CUDA_VISIBLE_DEVICES # without bytecode, each start of an engine is far slower

# check ENGINE ITS-ARGUMENTS WHICH-TESTS [FILE]
check() {
  local files=(tests/engines/test_conformance.py tests/engines/check_servers.py)
  [ $# -lt 4 ] || files=("$4")
  local release=${releases[$1]:-$(.venv/bin/python -c "from pulse_p2p.engines.catalog import SERVERS; print(SERVERS['$1'].release)")}
  "tests/support/cpu_$1/install.sh" "build/engines/$1" "$release" &&
    .venv/bin/pytest -q --timeout 1800 "${files[@]}" -k "$3" \
      --engine "$1" --engine-python "build/engines/$1" --engine-device cpu --engine-args="$2"
}

vllm="--enforce-eager --kv-cache-memory-bytes 200M --max-num-seqs 16"
sglang="--attention-backend torch_native --max-total-tokens 8192"
failed=()
for part in "${parts[@]}"; do
  echo "== $part"
  case $part in
    vllm) check vllm "$vllm" "" ;;
    # With no GPU visible, vLLM keeps Triton and so its GPU runner. The tests have Triton interpret kernels.
    vllm-gpu-runner) CUDA_VISIBLE_DEVICES='' check vllm "$vllm" "not (demo or failed_start or node_that_ends)" ;;
    vllm-two-ranks) check vllm "$vllm --tensor-parallel-size 2" "not demo" ;;
    vllm-stock) check vllm "$vllm" "" tests/in_vllm/check_stock.py ;;
    sglang) check sglang "$sglang" "not demo" ;;
    sglang-two-ranks) check sglang "$sglang --tp-size 2" "not (demo or failed_start)" ;;
  esac || failed+=("$part")
done
[ ${#failed[@]} -eq 0 ] || { echo "Failed: ${failed[*]}" >&2 && exit 1; }
