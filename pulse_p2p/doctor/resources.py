"""Checks memory, disk and GPU, against a swarm's model if one is known."""

import os
import shutil
from pathlib import Path

from pulse_p2p.doctor.finding import FAIL, OK, WARN, Finding
from pulse_p2p.engines.catalog import Chosen
from pulse_p2p.errors import EngineError, HomeError, MachineError, NoRoom
from pulse_p2p.machine import free_memory
from pulse_p2p.nodes.housing import Housing, daily_writes, disk_needed
from pulse_p2p.nodes.options import EngineOptions, JoinOptions
from pulse_p2p.records.budget import Budget
from pulse_p2p.records.manifest import Manifest
from pulse_p2p.store.home import Home
from pulse_p2p.text import parse_size, size


def examine(
    manifest: Manifest | None, is_running: bool, wanted: EngineOptions, options: JoinOptions, home: Path
) -> list[Finding]:
    """Of memory, disk and GPU. It asks the same code as `pulse serve` does."""
    gpu, host = _gpu(manifest, is_running, wanted)
    free, budget = free_memory(), None
    memory = Finding("memory", OK, f"{size(free)} is free{', beside the running node' * is_running}.")
    try:
        room = _room(home, options.quota)
    except HomeError as error:
        return [memory, Finding("disk", FAIL, str(error), "Choose another --home."), gpu]
    if manifest and not is_running:
        try:
            budget = Housing(free, parse_size(options.max_memory)).prepare(manifest, host, room)
        except NoRoom as error:
            return [memory, _failed("disk", error), gpu]
        except MachineError as error:
            memory = _failed("memory", error)
        else:
            where = "on disk" if budget.is_on_disk else "in memory"
            takes = f"With the weights {where}, the node takes up to {size(budget.total + host)}."
            memory = Finding("memory", OK, f"{memory.text} {takes}")
    return [memory, _disk(manifest, budget, home, room, is_capped=room == options.quota), gpu]


def _room(home: Path, quota: int | None) -> int:
    there = next(path for path in (home, *home.parents) if os.path.exists(path))
    if not (there.is_dir() and os.access(there, os.W_OK | os.X_OK)):
        raise HomeError(f"{there} is not a folder that this user may write to.")
    room = shutil.disk_usage(there).free + (sum(map(_size, home.rglob("*"))) if Home(home).swarm() else 0)
    return room if quota is None else min(room, quota)


def _disk(
    manifest: Manifest | None, budget: Budget | None, home: Path, room: int, *, is_capped: bool
) -> Finding:
    text = f"{home} has room for {size(room)}"
    if manifest is None:
        return Finding("disk", OK, f"{text}.")
    needed = disk_needed(manifest, budget := budget or Budget(manifest.model_bytes))
    text += f", and this swarm takes up to {size(needed)}. {daily_writes(manifest, budget)}"
    if room >= needed:
        return Finding("disk", OK, text)
    remedy = "Raise --max-disk." if is_capped else "Free some space, or put --home on a larger disk."
    return Finding("disk", WARN, f"{text} With less room, a restart may fetch everything again.", remedy)


def _gpu(manifest: Manifest | None, is_running: bool, wanted: EngineOptions) -> tuple[Finding, int]:
    """With the host memory that the engine takes."""
    try:
        chosen = Chosen(wanted.engine, wanted.device, None, wanted.engine_python, wanted.engine_args)
        chosen.has_served = is_running
        engine, found = chosen.choose(manifest) if manifest else (chosen, None)
    except EngineError as error:
        return _failed("gpu", error), 0
    free = f", which has {size(min(c.free for c in cards))} free" if (cards := engine.hardware.cards) else ""
    text = f"{engine.name} would run on {engine.device_name}{free}." + (
        f" It {found.words()}." if found else ""
    )
    verdict, remedy = OK, None
    if engine.device_name == "cpu" and wanted.device is None:
        text = f"This machine has no GPU, so generating is slow. {text}"
        verdict, remedy = WARN, "You can also help with `pulse join`, which needs none."
    elif manifest and found and found.is_cramped(manifest):
        text += " The trainer can give it only short rollouts."
        verdict, remedy = WARN, "Closing other programs makes room for longer ones."
    return Finding("gpu", verdict, text, remedy), found.host if found else 0


def _failed(check: str, error: MachineError) -> Finding:
    text, _, remedy = str(error).rpartition(". ")
    return Finding(check, FAIL, f"{text}.", remedy)


def _size(path: Path) -> int:
    try:
        return path.lstat().st_size
    except OSError:  # a running node has removed it
        return 0
