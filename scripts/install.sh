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
.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable ".${extra:+[$extra]}" >&2
echo "$wanted" > ".venv/installed-$extra"
