"""The code of a released commit, beside today's."""

import subprocess

from tests import ROOT

RECORDED = ROOT / "tests" / "released"
RELEASES = sorted(path.name for path in RECORDED.iterdir() if (path / "invite").exists())


def unpack(commit, folder):
    """Returns a command that runs another with that commit's packages."""
    folder.mkdir()
    archive = subprocess.check_output(["git", "archive", commit, "pulse_p2p", "cuda_ops"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return ["env", "-C", str(folder), f"PYTHONPATH={folder}:{ROOT}"]
