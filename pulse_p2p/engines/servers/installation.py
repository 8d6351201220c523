"""Finds an engine and its GPU, before anything is downloaded."""

import inspect
import json
import logging
import math
import os
import re
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pulse_p2p.engines import drivers
from pulse_p2p.engines.cards import Card, Hardware, describe, in_bus_order
from pulse_p2p.engines.servers.arguments import Arguments
from pulse_p2p.engines.servers.server import QUANTISING, SPECULATES, Server
from pulse_p2p.errors import EngineError, InputError
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.text import counted, plain

log = logging.getLogger(__name__)

_LOOK_SECONDS = 300
_LOOK = f"""
import importlib.metadata as metadata, importlib.util, json, sys
from typing import Any
{inspect.getsource(describe)}
{inspect.getsource(drivers.torch_facts)}
name, found = sys.argv[1], dict()
if importlib.util.find_spec(name):
    found["release"] = next((each.version for each in metadata.distributions(name=name)), "")
    if sys.argv[2] != "cpu":
        import torch
        found["torch"] = torch_facts()
        found["has_gpu"] = torch.accelerator.is_available()
        found["cards"] = [describe(n) for n in range(torch.cuda.device_count() * torch.cuda.is_available())]
print(json.dumps(found))
"""
_LEAST_SPARE = 1_500_000_000  # on a card, for the server itself and one short rollout; a guess
_DTYPES = {"half": "F16", "float16": "F16", "bfloat16": "BF16", "float": "F32", "float32": "F32"}


class NoGpu(EngineError):
    pass


@dataclass(frozen=True)
class Installation:
    kind: type[Server]
    python: str
    arguments: Arguments  # the user's
    environment: dict[str, str]
    device_name: str
    hardware: Hardware

    def all_arguments(self, info: VersionInfo) -> list[str]:
        """For a start. Other programs may have taken or freed memory since the last, so it looks again."""
        cards = self.hardware.cards
        if cards:
            found = _cards(_look(self.kind, Path(self.python), "cuda", self.environment))
            cards = tuple(found[: len(cards)]) or cards
        own = self.kind.on_cpu if self.device_name == "cpu" else ()
        return [*own, *self.kind.defaults(info, cards, self.arguments), *self.arguments.words]


def find(kind: type[Server], python: Path | None, arguments: str | None, device: str | None) -> Installation:
    given = _checked(kind, Arguments.parse(arguments or ""))
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PULSE_")}
    if plugins := environment.get("VLLM_PLUGINS"):  # ours would start a second node in it
        environment["VLLM_PLUGINS"] = ",".join(name for name in plugins.split(",") if name != "pulse_p2p")
    if not (chosen := re.fullmatch(r"cpu|cuda(?::([0-9]{1,3}))?", device or "cuda")):
        raise InputError(f"With {kind.title}, --device is cuda, cuda:N or cpu.")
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
    if found.get("has_gpu") is False:
        raise NoGpu(
            drivers.fault(found["torch"], f"{kind.title}'s torch")
            or f"{kind.title} finds no GPU. Check the driver with nvidia-smi, or use --engine transformers."
        )
    if found["release"] not in ("", kind.release):
        log.warning(
            "This is %s %s; pulse-p2p was written for %s.", kind.title, found["release"], kind.release
        )
    hardware = Hardware()
    if cards := _cards(found):
        cards = _select(cards, int(chosen[1]) if chosen[1] else None, environment)
        hardware = _hardware(kind, cards, given)
    name = cards[0].name if cards else "cpu" if chosen[0] == "cpu" else "accelerator"
    return Installation(kind, str(path), given, environment, name, hardware)


def _checked(kind: type[Server], given: Arguments) -> Arguments:
    for word in given.words:
        if (flag := word.partition("=")[0].replace("_", "-")) == "--config":
            raise InputError(f"The node cannot read {kind.title}'s --config. Put its flags in --engine-args.")
        if flag in kind.reserved:
            raise InputError(f"The node sets {kind.title}'s {flag} itself. Take it out of --engine-args.")
    if given.has(*kind.speculative):
        raise InputError(f"{SPECULATES.capitalize()}, so an audit would fail. Take it out of --engine-args.")
    return given


def _cards(found: dict[str, Any]) -> list[Card]:
    """In CUDA's order."""
    return [Card(plain(name), *rest) for name, *rest in found.get("cards", ())]


def _select(cards: list[Card], number: int | None, environment: dict[str, str]) -> list[Card]:
    """Has the engine see this card alone, or else all of them, with the fastest first as CUDA has it."""
    if visible := environment.get("CUDA_VISIBLE_DEVICES"):
        listed = list(zip(visible.split(","), cards, strict=False))
    elif cards[0].generation is None:  # AMD's
        listed = [(str(index), card) for index, card in enumerate(cards)]
    else:
        # The engines ask the driver about cards by these numbers too, so CUDA must count as that does.
        environment["CUDA_DEVICE_ORDER"], order = "PCI_BUS_ID", in_bus_order([card.place for card in cards])
        indices = range(len(cards)) if number is None else order
        listed = [(str(order.index(index)), cards[index]) for index in indices]
    if number is not None:
        if number >= len(listed):
            raise NoGpu(
                f"There is no GPU at cuda:{number}. Choose one from cuda:0 to cuda:{len(listed) - 1}."
            )
        listed = [listed[number]]
    environment["CUDA_VISIBLE_DEVICES"] = ",".join(name for name, _ in listed)
    return [card for _, card in listed]


def _hardware(kind: type[Server], cards: list[Card], given: Arguments) -> Hardware:
    """Its sizes are the least that the arguments could come to, so that nothing which fits is refused."""
    ranks = math.prod(max(int(given.number(*flags, default=1)), 1) for flags in kind.splitting)
    if ranks > len(cards):
        raise EngineError(
            f"These --engine-args need {ranks} cards, and {kind.title} has {counted(len(cards), 'card')}."
            " Lower the parallelism, or leave out --device cuda:N."
        )
    method = given.value(*QUANTISING)
    share = 1 if method is None else 1 / 2 if "8" in method and "4" not in method else 1 / 4
    if given.has("--enable-expert-parallel"):  # which spreads experts over replicas too
        share /= max(given.number("--data-parallel-size", "-dp", default=1), 1)
    hardware = Hardware(tuple(cards[:ranks]), share / ranks, spare=_LEAST_SPARE)
    offloaded = given.number("--cpu-offload-gb", default=0) * 2**30
    if any("offload" in word or "paged-experts" in word for word in given.words) and not offloaded:
        offloaded = math.inf  # by some rule of the engine's own
    return replace(hardware, offloaded=offloaded, dtype=_DTYPES.get(given.value("--dtype") or ""))


def _look(kind: type[Server], python: Path, device: str, environment: dict[str, str]) -> dict[str, Any]:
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
