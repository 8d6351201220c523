"""The public surface as plain data. It imports pulse_p2p from wherever Python finds it, a release too."""

import dataclasses
import importlib
import inspect

import typer

# Besides each `__all__`, what the manual tells people to import, subclass, call or read.
NAMED = {
    "pulse_p2p.engines.interface": ["Engine", "Supply"],
    "pulse_p2p.engines.catalog": ["SERVERS"],
    "pulse_p2p.engines.servers.server": ["Server"],
    "pulse_p2p.engines.servers.worker.job": ["Patch", "run"],
    "pulse_p2p.errors": ["NoRoom"],
    "pulse_p2p.integrations.trl": ["PulseCallback"],
    "pulse_p2p.protocol.tuning": ["Tuning"],
    "pulse_p2p.records.work": ["Part", "Row", "Sampling"],
}


def surface():
    """From each public name to its parameters, or to None if it takes none."""
    modules = {name: importlib.import_module(name).__all__ for name in ("pulse_p2p", "cuda_ops")} | NAMED
    modules["pulse_p2p.limits"] = [*filter(str.isupper, dir(importlib.import_module("pulse_p2p.limits")))]
    found = {}
    for module, names in modules.items():
        for name in names:
            found |= _described(f"{module}.{name}", getattr(importlib.import_module(module), name))
    commands = typer.main.get_command(importlib.import_module("pulse_p2p.cli.main").app).commands
    for name, command in commands.items():
        for parameter in command.params:
            for word in (*parameter.opts, *parameter.secondary_opts, parameter.envvar or ""):
                found[f"pulse {name} {word}".strip()] = None
    return found


def _described(path, thing):
    if not inspect.isclass(thing):
        return {path: _parameters(thing)}
    found = {path: None}
    for owner in reversed(thing.__mro__):
        if owner is not thing and owner is not object and issubclass(thing, Exception):
            found[f"{path} is a {owner.__name__}"] = None
        if owner.__module__.startswith(("pulse_p2p", "cuda_ops")):
            names = (
                [field.name for field in dataclasses.fields(owner)] if dataclasses.is_dataclass(owner) else []
            )
            for name in (*names, *vars(owner)):
                if not name.startswith("_") or name in ("__init__", "__enter__"):
                    found[f"{path}.{name}"] = _parameters(getattr(owner, name, None))
    return found


def _parameters(function):
    if not inspect.isfunction(function):
        return None
    return [
        [each.name, each.kind.name, None if each.default is each.empty else _default(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def _default(value):
    return getattr(value, "__name__", None) or repr(value)
