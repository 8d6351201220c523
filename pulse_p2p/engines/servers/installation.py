"""Finds an engine and its GPU, before anything is downloaded."""

import json
import logging
import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from pulse_p2p.engines.servers.server import Server
from pulse_p2p.errors import EngineError, InputError
from pulse_p2p.text import plain

log = logging.getLogger(__name__)

_LOOK_SECONDS = 300
_LOOK = """
import importlib.metadata as metadata, importlib.util, json, sys
name, found = sys.argv[1], {}
if importlib.util.find_spec(name):
    found["release"] = next((each.version for each in metadata.distributions(name=name)), "")
    if sys.argv[2] != "cpu":
        import torch
        found["gpus"] = torch.accelerator.device_count()
        found["device"] = torch.cuda.get_device_name() if torch.cuda.is_available() else "accelerator"
print(json.dumps(found))
"""


class NoGpu(EngineError):
    pass


@dataclass(frozen=True)
class Installation:
    kind: type[Server]
    python: str
    arguments: list[str]  # the user's
    environment: dict[str, str]
    device_name: str

    @property
    def all_arguments(self) -> list[str]:
        return [*(self.kind.on_cpu if self.device_name == "cpu" else ()), *self.arguments]


def find(kind: type[Server], python: Path | None, arguments: str | None, device: str | None) -> Installation:
    words = _split(kind, arguments or "")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PULSE_")}
    if not (chosen := re.fullmatch(r"cpu|cuda(?::([0-9]{1,3}))?", device or "cuda")):
        raise InputError(f"With {kind.title}, --device is cuda, cuda:N or cpu.")
    if chosen[1]:
        visible = environment.get("CUDA_VISIBLE_DEVICES")
        place = int(chosen[1])
        environment["CUDA_VISIBLE_DEVICES"] = (
            str(place) if visible is None else "".join(visible.split(",")[place : place + 1])
        )
    # Not resolved: a virtual environment's interpreter is a link out of it.
    path = Path(sys.executable) if python is None else python.expanduser().absolute()
    path = path / "bin" / "python" if path.is_dir() else path
    environment["PATH"] = os.pathsep.join([str(path.parent), environment.get("PATH", os.defpath)])
    found = _look(kind, path, chosen[0], environment)
    if "release" not in found:
        raise EngineError(
            f"{kind.title} is not installed for {path}. Run `pip install {kind.package}=={kind.release}`,"
            " best in a virtual environment of its own, and name that with --engine-python."
        )
    if found.get("gpus") == 0:
        raise NoGpu(
            f"{kind.title} finds no GPU{f' at {device}' if chosen[1] else ''}."
            " Check the driver with nvidia-smi, or use --engine transformers."
        )
    if found["release"] not in ("", kind.release):
        log.warning(
            "This is %s %s; pulse-p2p was written for %s.", kind.title, found["release"], kind.release
        )
    return Installation(kind, str(path), words, environment, str(found.get("device", chosen[0])))


def _split(kind: type[Server], arguments: str) -> list[str]:
    try:
        words = shlex.split(arguments)
    except ValueError as error:
        raise InputError(f"--engine-args cannot be read: {str(error).lower()}.") from None
    for word in words:
        if (flag := word.partition("=")[0].replace("_", "-")) in kind.reserved:
            raise InputError(f"The node sets {kind.title}'s {flag} itself. Take it out of --engine-args.")
    return words


def _look(kind: type[Server], python: Path, device: str, environment: dict[str, str]) -> dict[str, object]:
    try:
        done = subprocess.run(
            [python, "-c", _LOOK, kind.package, device],
            env=environment,
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_LOOK_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        reason = getattr(error, "strerror", "it does not answer")
    else:
        try:
            return dict(json.loads(done.stdout.splitlines()[-1]))
        except (IndexError, TypeError, ValueError):
            reason = done.stderr.strip().rpartition("\n")[2] or "it is not Python"
    raise EngineError(f"{python} cannot run {kind.title}: {plain(reason, 200)}. Check --engine-python.")
