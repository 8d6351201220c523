"""Options as Python's keywords. No node runs."""

import inspect
import subprocess
import sys

import pytest
import torch

from pulse_p2p import EngineError, Follower, InputError, Publisher
from pulse_p2p.integrations.trl import PulseCallback
from pulse_p2p.nodes.trainer.options import PublisherOptions


@pytest.mark.parametrize(
    ("kind", "first"),
    [
        (Publisher, {"home": None, "listen": None, "dtype": None}),
        (PulseCallback, {"home": None, "listen": None, "dtype": torch.bfloat16}),
        (Follower, {"invite": inspect.Parameter.empty, "home": None, "listen": None}),
    ],
)
def test_the_signature_shows_each_option_and_a_mistyped_one_is_named(kind, first, tmp_path):
    parameters = inspect.signature(kind).parameters
    positional = [each for each in parameters.values() if each.kind != each.KEYWORD_ONLY]
    assert [(each.name, each.default) for each in positional] == list(first.items())
    assert parameters["max_upload"].annotation == float | str | None
    assert "max_upload: Like 20Mbit" in kind.__init__.__doc__
    with pytest.raises(TypeError, match=f"{kind.__name__} takes no 'max_uplaod'. Did you mean 'max_upload'"):
        kind(home=tmp_path / "home", max_uplaod="20Mbit")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("dtype", torch.int8),
        ("audit", 2),
        ("audit", "0.1"),
        ("audit_tolerance", 1),
        ("audit_margin", 0),
        ("audit_dtype", torch.float64),
        ("audit_calibrate", -5),
        ("audit_device", "abacus"),
        ("api_timeout", 0),
        ("max_staleness", 0.5),
        ("about", "x" * 501),
        ("max_disk", "much"),
    ],
)
def test_a_bad_value_is_refused_by_name_before_a_home_is_made(name, value, tmp_path):
    with pytest.raises(
        EngineError if name == "audit_device" else InputError, match="--" + name.replace("_", "-")
    ):
        Publisher(tmp_path / "home", "127.0.0.1:0", **{name: value})
    assert not (tmp_path / "home").exists()


def test_checking_uses_up_no_iterator_and_the_key_is_not_shown():
    options = PublisherOptions(announce=iter(["example.org"]), api=0, api_key="secret")
    assert options.announce == ("example.org",) and "secret" not in repr(options)


def test_listing_the_flags_imports_nothing_slow():
    code = "import sys, pulse_p2p.cli.main; print({'torch', 'numpy', 'pydantic'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
