"""The engines that `pulse serve` knows."""

import logging
from pathlib import Path

from pulse_p2p.engines.cards import engine_device
from pulse_p2p.engines.interface import Engine
from pulse_p2p.engines.servers.engine import ServerEngine
from pulse_p2p.engines.servers.installation import find
from pulse_p2p.engines.servers.server import Server
from pulse_p2p.engines.servers.sglang import Sglang
from pulse_p2p.engines.servers.vllm import Vllm
from pulse_p2p.errors import InputError
from pulse_p2p.records.manifest import Manifest
from pulse_p2p.text import plain

log = logging.getLogger(__name__)

SERVERS: dict[str, type[Server]] = {"vllm": Vllm, "sglang": Sglang}
NAMES = ("transformers", *SERVERS)


def make_engine(
    name: str,
    device: str | None = None,
    batch_size: int | None = None,
    python: Path | None = None,
    arguments: str | None = None,
) -> Engine:
    """Raises if it cannot run on this machine."""
    check_choice(name, python, arguments)
    if name in SERVERS:
        return ServerEngine(find(SERVERS[name], python, arguments, device), batch_size)
    from pulse_p2p.engines.hf.engine import TransformersEngine  # transformers takes seconds

    log.info("Running transformers on %s.", chosen := engine_device(device))
    return TransformersEngine(chosen, batch_size)


def check_choice(name: str, python: Path | None, arguments: str | None) -> None:
    if name not in NAMES:
        raise InputError(f"There is no engine '{plain(name, 20)}'. Choose one of {', '.join(NAMES)}.")
    if name not in SERVERS and (python or arguments):
        raise InputError(f"--engine-python and --engine-args need --engine {' or '.join(SERVERS)}.")


def host_bytes(manifest: Manifest, device_name: str) -> int:
    """The host memory that an engine takes. Apple's GPUs share the host's."""
    return manifest.unpacked_bytes * (device_name in ("cpu", "mps"))
