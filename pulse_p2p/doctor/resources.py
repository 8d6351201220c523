"""Checks memory, disk and GPU, against a swarm's model if one is known."""

import os
import shutil
from pathlib import Path

from pulse_p2p.doctor.finding import FAIL, OK, WARN, Finding
from pulse_p2p.engines.catalog import SERVERS, host_bytes, make_engine
from pulse_p2p.engines.interface import Engine
from pulse_p2p.errors import EngineError, HomeError
from pulse_p2p.machine import free_memory
from pulse_p2p.records.budget import LEAST_MEMORY
from pulse_p2p.records.manifest import Manifest
from pulse_p2p.store.follower_store import JOIN_MODELS
from pulse_p2p.store.home import Home
from pulse_p2p.text import size

_GPU_MODELS = 1.2  # with the attention cache of a small batch; a guess


def memory(manifest: Manifest | None, is_running: bool, device_name: str) -> Finding:
    free = free_memory()
    if manifest is None or is_running:
        return Finding("memory", OK, f"{size(free)} is free{', beside the running node' * is_running}.")
    joining, serving = LEAST_MEMORY, LEAST_MEMORY + host_bytes(manifest, device_name)
    text = f"{size(free)} is free, and serving this swarm on {device_name} needs {size(serving)}."
    if free >= serving:
        return Finding("memory", OK, text)
    remedy = "Close other programs, or raise the limit of the container or of WSL."
    return Finding("memory", FAIL, text, f"{remedy} `pulse join` needs {size(joining)}.")


def disk(manifest: Manifest | None, home: Path, quota: int | None) -> Finding:
    there = next(path for path in (home, *home.parents) if os.path.exists(path))
    if not (there.is_dir() and os.access(there, os.W_OK | os.X_OK)):
        return Finding(
            "disk", FAIL, f"{there} is not a folder that this user may write to.", "Choose another --home."
        )
    try:
        own = sum(map(_size, home.rglob("*"))) if Home(home).swarm() else 0
    except HomeError as error:
        return Finding("disk", FAIL, str(error), "Choose another --home.")
    room = shutil.disk_usage(there).free + own
    is_capped = quota is not None and quota < room
    room = room if quota is None else min(room, quota)
    text = f"{home} has room for {size(room)}"
    if manifest is None:
        return Finding("disk", OK, f"{text}.")
    needed = JOIN_MODELS * manifest.model_bytes
    text += f", and this swarm takes up to {size(needed)}."
    if room >= needed:
        return Finding("disk", OK, text)
    remedy = "Raise --max-disk." if is_capped else "Free some space, or put --home on a larger disk."
    return Finding("disk", WARN, f"{text} With less, a restart may fetch everything again.", remedy)


def engine(
    manifest: Manifest | None,
    is_running: bool,
    name: str,
    python: Path | None,
    arguments: str | None,
    device: str | None,
) -> tuple[Finding, Finding]:
    """The checks of host memory and of the GPU. Both depend on where the engine would run."""
    try:
        made = make_engine(name, device, None, python, arguments)
    except EngineError as error:
        return memory(manifest, is_running, device or "a GPU"), _failed(error)
    return memory(manifest, is_running, made.device_name), _gpu(manifest, is_running, made, device)


def _gpu(manifest: Manifest | None, is_running: bool, made: Engine, device: str | None) -> Finding:
    text, hardware = f"{made.name} would run on {made.device_name}", made.hardware
    if made.device_name == "cpu" and device is None:
        text = "This machine has no GPU. `pulse serve` would use the CPU, which is slow."
        return Finding("gpu", WARN, text, "You can also help with `pulse join`, which needs none.")
    if not hardware.cards:
        return Finding("gpu", OK, f"{text}.")
    text += f", which has {size(free := min(card.free for card in hardware.cards))} free"
    if manifest is None:
        return Finding("gpu", OK, f"{text}.")
    nbytes = manifest.engine_bytes if made.name in SERVERS else manifest.unpacked_bytes
    try:
        hardware.check(nbytes, manifest.run.dtype, has_served=is_running)
    except EngineError as error:
        return _failed(error)
    needed = _GPU_MODELS * hardware.weights(nbytes) + hardware.spare
    if is_running or free >= needed:
        return Finding("gpu", OK, f"{text}.")
    text += f". The model fits, but with less than {size(needed)} there is room for few rollouts."
    return Finding("gpu", WARN, text, "Close what else uses the card, or choose another with --device.")


def _failed(error: EngineError) -> Finding:
    text, _, remedy = str(error).rpartition(". ")
    return Finding("gpu", FAIL, f"{text}.", remedy)


def _size(path: Path) -> int:
    try:
        return path.lstat().st_size
    except OSError:  # a running node has removed it
        return 0
