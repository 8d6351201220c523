#!/usr/bin/env bash
# Makes .venv and installs the checkout into it, at the versions in constraints.txt.
# Usage: scripts/install.sh [EXTRA]. PYTHON names the interpreter. A second run does nothing.
set -euo pipefail
cd "$(dirname "$0")/.."

extra=${1:-}
wanted=$(pwd | cat - pyproject.toml constraints.txt | cksum)
for stamp in ".venv/installed-$extra" $([ -n "$extra" ] || echo .venv/installed-*); do
  if [ -f "$stamp" ] && [ "$(cat "$stamp")" = "$wanted" ]; then exit 0; fi
done

if [ ! -x .venv/bin/pip ]; then
  found=
  for python in ${PYTHON:-python3 python3.13 python3.12 python3.11}; do
    if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      found=$python
      break
    fi
  done
  if [ -z "$found" ]; then
    echo "Error: pulse-p2p needs Python 3.11 or later. Install it, or name it in PYTHON." >&2
    exit 1
  fi
  if ! "$found" -m venv --clear .venv; then
    echo "Error: $found cannot make a virtual environment. On Debian or Ubuntu, install python3-venv." >&2
    exit 1
  fi
fi

echo "Installing into .venv. The first time, this takes a few minutes." >&2
pip() { .venv/bin/python -m pip "$@" --quiet --constraint constraints.txt >&2; }
pip install pip # the one that comes with Python takes far longer to choose among a package's files
llama=$(grep '^llama_cpp_python==' constraints.txt)
if [ "$extra" = dev ] && [[ "$(.venv/bin/python -m pip list --format=freeze)" != *"$llama"* ]]; then
  # llama.cpp compiles while the rest installs. This build is slow to run, so it stays out of pip's cache.
  wheels=$(mktemp -d)
  set -m # gives the build a process group, by which it is stopped if this script ends early
  CMAKE_ARGS="-DLLAVA_BUILD=OFF \"-DCMAKE_PROJECT_llama.cpp_INCLUDE=$PWD/scripts/llama-quickly.cmake\"" \
    pip wheel "$llama" --no-deps --no-cache-dir --wheel-dir "$wheels" &
  compiling=$!
  set +m
  trap 'kill -- -$compiling 2> /dev/null || true; rm -rf "$wheels"' EXIT
  .venv/bin/python - > "$wheels/rest.txt" << 'END'
import tomllib
with open("pyproject.toml", "rb") as file:
    dev = tomllib.load(file)["project"]["optional-dependencies"]["dev"]
print(*(each for each in dev if not each.startswith("llama-cpp-python")), sep="\n")
END
  pip install --editable . --requirement "$wheels/rest.txt"
  if ! wait "$compiling"; then
    echo "Error: llama.cpp did not build. The tests need a C++ compiler for it, such as g++." >&2
    exit 1
  fi
  pip install "$wheels"/*.whl
else
  pip install --editable ".${extra:+[$extra]}"
fi
echo "$wanted" > ".venv/installed-$extra"
