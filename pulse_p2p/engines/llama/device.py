"""Which device llama.cpp runs on."""

import importlib.util
import re
from dataclasses import dataclass

from pulse_p2p.engines import drivers
from pulse_p2p.engines.cards import Card, Hardware
from pulse_p2p.engines.llama.process import Process
from pulse_p2p.errors import EngineError
from pulse_p2p.text import plain

INSTALL = "Install it for this machine, as docs/volunteering.md shows"
_NUMBERED = re.compile(r"(?:cuda|mps|xpu|gpu)(?::(\d{1,3}))?")


@dataclass(frozen=True)
class Device:
    gpu: int | None  # its place among llama.cpp's
    name: str
    hardware: Hardware


def is_installed() -> bool:
    return importlib.util.find_spec("llama_cpp") is not None


def find_device(name: str | None) -> Device:
    """By default the largest card that its build can use."""
    if not is_installed():
        raise EngineError(f"llama.cpp is not installed. {INSTALL}.")
    if name not in (None, "cpu") and not _NUMBERED.fullmatch(name or ""):
        raise EngineError(
            f"llama.cpp has no device '{plain(name, 40)}'. Give --device cpu, or one like gpu:0."
        )
    gpus = [] if name == "cpu" else _gpus()
    if not gpus:
        if name != "cpu" and (name or drivers.makers()):
            raise EngineError(
                f"This build of llama.cpp finds no GPU. {INSTALL}, or add --device cpu to use the CPU."
            )
        return Device(None, "cpu", Hardware())
    devices = [
        Device(number, card, Hardware((Card(card, total, free),), is_shared=is_shared))
        for number, (card, total, free, is_shared) in enumerate(gpus)
    ]
    if not (wanted := (name or "").partition(":")[2]):
        return max(devices, key=lambda each: (not each.hardware.is_shared, each.hardware.cards[0].total))
    if int(wanted) >= len(devices):
        cards = ", ".join(f"gpu:{each.gpu} ({plain(each.name, 60)})" for each in devices)
        raise EngineError(f"llama.cpp has no device '{name}'. Choose one of {cards}.")
    return devices[int(wanted)]


def _gpus() -> list[tuple[str, int, int, bool]]:
    process = Process()
    try:
        return process.call("gpus")
    except EngineError as error:
        raise EngineError(f"{error} {INSTALL}.") from None
    finally:
        process.stop()
