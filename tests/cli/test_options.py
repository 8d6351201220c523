"""Options as flags, variables and config keys; the examples in configs/; and completion."""

import configparser
import io
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from pulse_p2p.cli import main
from pulse_p2p.cli.main import app
from tests import ROOT

CONFIGS = ROOT / "configs"
GROUP = typer.main.get_command(app)


def parsed(name, *arguments):
    return (
        GROUP.commands[name].make_context(name, list(map(str, arguments)), GROUP.context_class(GROUP)).params
    )


@pytest.mark.parametrize("name", GROUP.commands)
def test_every_option_is_a_flag_a_variable_and_a_key(name, tmp_path, monkeypatch):
    parameters = GROUP.commands[name].params
    words = ["1" for each in parameters if each.param_type_name == "argument"]
    options = [each for each in parameters if each.param_type_name == "option" and each.name != "config"]
    for option in options:
        base = [
            *words,
            *(word for o in options if o.required and o is not option for word in (o.opts[0], "x")),
        ]
        key = option.opts[0].removeprefix("--")
        value = str(not option.default).lower() if option.is_flag else "1" if key == "audit" else "7"
        flag = (
            [(option.secondary_opts if option.default else option.opts)[0]]
            if option.is_flag
            else [option.opts[0], value]
        )
        expected = parsed(name, *base, *flag)[option.name]
        assert expected != option.default
        (tmp_path / "c.toml").write_text(f"{key} = {value}\r\n", encoding="utf-16")
        assert parsed(name, *base, "--config", tmp_path / "c.toml")[option.name] == expected, key
        with monkeypatch.context() as patch:
            patch.setenv("PULSE_" + key.upper().replace("-", "_"), value)
            assert parsed(name, *base)[option.name] == expected, key


@pytest.mark.parametrize(("name", "file"), [("publish", "trainer.toml"), ("serve", "volunteer.toml")])
def test_every_key_that_a_config_suggests_is_taken(name, file, tmp_path):
    (tmp_path / file).write_text(re.sub(r"(?m)^# (?=[a-z-]+ = )", "", (CONFIGS / file).read_text()))
    assert parsed(name, "--config", tmp_path / file)["api"] == "8000"


def test_doctor_takes_the_options_of_serve():
    assert parsed("doctor").keys() == parsed("serve", "invite").keys()


def test_the_unit_runs_a_command_that_exists():
    (unit := configparser.ConfigParser(interpolation=None)).read(CONFIGS / "pulse-volunteer.service")
    _, name, *rest = shlex.split(unit["Service"]["ExecStart"].replace("%h/.config/pulse-p2p", str(CONFIGS)))
    assert parsed(name, "invite", *rest)["engine"] is None


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("mo", "monitor"), ("serve --max-u", "--max-upload"), ("serve --config absent --engine v", "vllm")],
)
def test_bash_completes(typed, offered):
    script = f"""
        source <(pulse --show-completion)
        COMP_WORDS=(pulse {typed}) COMP_CWORD={len(typed.split())}
        _pulse_completion pulse; echo "${{COMPREPLY[@]}}"
    """
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    assert subprocess.check_output(
        ["bash", "-c", script], env=os.environ | {"PATH": path}, text=True
    ).split() == [offered]


@pytest.mark.parametrize(("cause", "outcome"), [(KeyboardInterrupt, SystemExit), (ValueError, SystemError)])
def test_an_interrupt_inside_a_kernel_ends_a_command_quietly(monkeypatch, cause, outcome):
    def interrupted(**_):
        raise SystemError("CPUDispatcher returned a result with an exception set") from cause()

    monkeypatch.setattr(main, "app", interrupted)
    monkeypatch.setattr(main.signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "stdout", io.StringIO())
    with pytest.raises(outcome, match=r"130|CPUDispatcher"):
        main.main()
