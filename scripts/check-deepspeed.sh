#!/usr/bin/env bash
# Trains with the real DeepSpeed under ZeRO-3 on a CPU, and checks what is published. It installs it into build/.
# Usage: scripts/check-deepspeed.sh. See docs/sharding.md.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/install.sh dev
export OMP_NUM_THREADS=1 DS_ACCELERATOR=cpu
unset PYTHONDONTWRITEBYTECODE

# An environment of its own, which sees all of .venv.
folder=build/deepspeed
packages() { "$1/bin/python" -c "import sysconfig; print(sysconfig.get_path('purelib'))"; }
.venv/bin/python -m venv --without-pip $folder
echo "import site; site.addsitedir('$(packages .venv)')" >"$(packages $folder)/base.pth"
$folder/bin/python -m pip install --quiet --disable-pip-version-check deepspeed==0.20.4
PATH="$PWD/$folder/bin:$PATH" $folder/bin/python -m pytest -q --timeout 900 tests/integrations/check_deepspeed.py
