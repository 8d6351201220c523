"""The package works outside the checkout."""

import os
import subprocess
import sys

import pytest

from tests import ROOT

pytestmark = pytest.mark.slow

CHECK = """
import cuda_ops.scatter, pulse_p2p, sys, torch
from pulse_p2p import Follower, Publisher
assert all(module.__file__.startswith(sys.argv[1]) for module in (cuda_ops, pulse_p2p))
old, new = {"w": torch.arange(500)}, {"w": torch.arange(500) // 2}
pulse_p2p.apply(old, pulse_p2p.diff(old, new))
assert torch.equal(old["w"], new["w"])
"""


def pip(*arguments):
    options = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([sys.executable, "-m", "pip", *arguments, *options], check=True)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs(tmp_path, source):
    if source == "wheel":
        pip("wheel", ROOT, "--wheel-dir", tmp_path)
    elif not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    site = tmp_path / "site"
    pip("install", next(tmp_path.glob("*.whl"), f"git+{ROOT.as_uri()}"), "--target", site, "--no-compile")
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}, "text": True}
    subprocess.run([sys.executable, "-c", CHECK, site], check=True, **options)
    assert "publish" in subprocess.check_output([site / "bin" / "pulse", "--help"], **options)


def test_kernels_run_where_no_cache_can_be_written(tmp_path):
    """Permissions do not stop root, so plain files stand where the cache's folders would go."""
    for name in ("__pycache__", "home"):
        (tmp_path / name).touch()
    (tmp_path / "program.py").write_text(
        "from pulse_p2p.codec.jit import kernel\n@kernel\ndef twice(n):\n    return 2 * n\nprint(twice(21))\n"
    )
    environment = {key: value for key, value in os.environ.items() if "CACHE" not in key}
    environment["HOME"] = str(tmp_path / "home")
    done = subprocess.run([sys.executable, tmp_path / "program.py"], env=environment, capture_output=True)
    assert (done.stdout, done.stderr) == (b"42\n", b"")
