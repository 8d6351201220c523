"""Which releases of TRL the hooks accept."""

import tomllib

import pytest

from pulse_p2p import InputError
from pulse_p2p.integrations.trl import PulseCallback
from pulse_p2p.integrations.trl_settings import check_release
from tests import ROOT


def test_a_trl_below_the_extras_bound_is_refused_with_the_remedy(monkeypatch, tmp_path):
    (wanted,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"][
        "trl"
    ]
    for release in ("1.17.0", "0.29.1", "1.9.0.dev0"):
        monkeypatch.setattr("importlib.metadata.version", lambda _, release=release: release)
        with pytest.raises(InputError, match=f"this is {release}.*pip install '{wanted}'"):
            PulseCallback(tmp_path / "home", "127.0.0.1:0")
    monkeypatch.setattr("importlib.metadata.version", lambda _: wanted.removeprefix("trl>="))
    check_release()
