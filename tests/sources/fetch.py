"""Downloads the two wheels, and unpacks their Python files."""

import shutil
import subprocess
import sys
import zipfile

from pulse_p2p.engines.catalog import SERVERS
from tests.sources.source import ROOT

releases = {name: kind.release for name, kind in SERVERS.items()}
for argument in sys.argv[1:]:
    name, _, release = argument.partition("==")
    if name not in releases or not release:
        sys.exit(f"Error: {argument!r} is not vllm==RELEASE or sglang==RELEASE.")
    releases[name] = release

for name, release in releases.items():
    wheels = ROOT / "wheels" / f"{name}-{release}"
    if not any(wheels.glob("*.whl")):
        options = ["--quiet", "--no-deps", "--only-binary", ":all:", "--dest", wheels]
        if subprocess.call([sys.executable, "-m", "pip", "download", f"{name}=={release}", *options]):
            sys.exit(f"Error: {name} {release} cannot be downloaded.")
    shutil.rmtree(ROOT / name, ignore_errors=True)
    with zipfile.ZipFile(next(wheels.glob("*.whl"))) as wheel:
        wheel.extractall(
            ROOT, [n for n in wheel.namelist() if n.startswith(f"{name}/") and n.endswith(".py")]
        )
    print(f"Checking against {name} {release}.")
