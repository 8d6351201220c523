"""Which releases of TRL the hooks accept."""

import importlib
import tomllib

import pytest

from pulse_p2p import InputError, integrations
from tests import ROOT


def test_a_trl_below_the_extras_bound_is_refused_with_the_remedy(monkeypatch):
    (wanted,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"][
        "trl"
    ]
    for release in ("1.17.0", "0.29.1", "1.9.0.dev0"):
        monkeypatch.setattr("importlib.metadata.version", lambda _, release=release: release)
        with pytest.raises(InputError, match=f"this is {release}.*pip install '{wanted}'"):
            importlib.reload(integrations)
    monkeypatch.setattr("importlib.metadata.version", lambda _: wanted.removeprefix("trl>="))
    importlib.reload(integrations)
