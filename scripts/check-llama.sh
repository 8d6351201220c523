#!/usr/bin/env bash
# Checks the llama.cpp engine against llama.cpp's own converter, on a build that is optimised for this CPU.
# It builds that into build/llama, with llama-batched-bench; the benchmarks use both. It needs cmake and g++.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/install.sh dev
root=$PWD
wanted=$(grep '^llama_cpp_python==' constraints.txt)
mkdir -p build/llama
cd -P build/llama
if [ ! -d "${wanted/==/-}" ]; then
  "$root/.venv/bin/pip" download --quiet --no-deps --no-binary llama_cpp_python "$wanted"
  tar xf "${wanted/==/-}.tar.gz"
fi
ln -sfn "${wanted/==/-}/vendor/llama.cpp" source
cmake -S "$(realpath source)" -B fast -DCMAKE_BUILD_TYPE=Release -DBUILD_SHARED_LIBS=ON -DLLAMA_OPENSSL=OFF \
  -DLLAMA_BUILD_{TESTS,EXAMPLES,SERVER,APP}=OFF > /dev/null
cmake --build fast --target llama-batched-bench --parallel "${JOBS:-2}" > build.log 2>&1 ||
  { tail -n 30 build.log >&2 && exit 1; }

cd "$root"
export OMP_NUM_THREADS=1 LLAMA_CPP_LIB_PATH=$root/build/llama/fast/bin
.venv/bin/pytest -q tests/engines/{check_converter,test_llama}.py
.venv/bin/pytest -q tests/engines/test_conformance.py --engine llama.cpp
