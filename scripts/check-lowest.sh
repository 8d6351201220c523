#!/usr/bin/env bash
# Runs the tests with each direct dependency at the lower bound that pyproject.toml gives it. CI leaves it out.
# Usage: scripts/check-lowest.sh [PYTEST-ARGUMENT...]. Its environment, build/lowest, takes about 8 GB.
set -euo pipefail
cd "$(dirname "$0")/.."
folder=build/lowest

scripts/install.sh dev
scripts/install-uv.sh
[ -x $folder/bin/python ] || .venv/bin/python -m venv $folder
uv() { build/uv/bin/uv pip "$@" --quiet --python $folder/bin/python; }

# The tests' own tools have no bounds, so they are installed afterwards, around what has been chosen here.
uv compile pyproject.toml --extra trl --resolution lowest-direct --no-annotate --no-header >$folder/lowest.txt
.venv/bin/python - $folder <<'END'
import sys, tomllib
from pathlib import Path
from packaging.requirements import Requirement
from packaging.version import Version

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
chosen = dict(line.split("==") for line in Path(sys.argv[1], "lowest.txt").read_text().split())
with Path(sys.argv[1], "direct.txt").open("w") as file:
    for needed in map(Requirement, project["dependencies"] + project["optional-dependencies"]["trl"]):
        print(f"{needed.name}=={chosen[needed.name]}", file=file)
        for bound in needed.specifier:
            if bound.operator == ">=" and Version(bound.version) != Version(chosen[needed.name]):
                print(f"{needed} cannot be had below {chosen[needed.name]}.", file=sys.stderr)
END
uv install --constraint $folder/direct.txt --editable '.[dev]' jmespath # which TRL asks for beside an old transformers

unset PYTHONDONTWRITEBYTECODE
export OMP_NUM_THREADS=1
if [ $# -eq 0 ]; then # a trainer here and a volunteer there, and the other way round
  OTHER_PYTHON=$folder/bin/python .venv/bin/pytest -q tests/engines/check_releases.py
  OTHER_PYTHON=.venv/bin/python $folder/bin/python -m pytest -q tests/engines/check_releases.py
fi
exec $folder/bin/python -m pytest -q "$@"
