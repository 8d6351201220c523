"""Reads a TOML file as the defaults of a command's options."""

import difflib
import json
from pathlib import Path
from typing import Any

import typer

from pulse_p2p.errors import InputError
from pulse_p2p.limits import MAX_CONFIG_BYTES
from pulse_p2p.text import plain


def load_config(context: typer.Context, path: Path | None) -> Path | None:
    """Keys are the flags' names. Those of other commands are passed over, so one file serves them all."""
    if path is None or context.resilient_parsing:  # while a shell completes
        return None
    own = _options(context.command)
    group: Any = context.find_root().command
    known = {key for command in group.commands.values() for key in _options(command)}
    defaults = {}
    for written, value in _read(path).items():
        key = written.replace("_", "-")
        if isinstance(value, dict):
            raise InputError(
                f"{path} has the table [{plain(written, 60)}]. Put its keys at the top, without one."
            )
        if key not in known:
            close = difflib.get_close_matches(key.lower(), known, n=1)
            hint = f"Did you mean '{close[0]}'?" if close else "Keys are the names of the command's options."
            raise InputError(f"{path} has the unknown key '{plain(written, 60)}'. {hint}")
        if key in own:
            defaults[own[key].name] = typed = _as_typed(path, written, value, own[key].multiple)
            try:
                own[key].process_value(context, typed)
            except typer.BadParameter as error:
                raise InputError(
                    f"In {path}, '{written}' is not valid: {error.message.rstrip('.')}."
                ) from None
    context.default_map = defaults
    return path


def _options(command: Any) -> dict[str, Any]:
    options = {parameter.opts[0].removeprefix("--").lower(): parameter for parameter in command.params}
    return {key: parameter for key, parameter in options.items() if key != "config"}


def _as_typed(path: Path, key: str, value: object, multiple: bool) -> str | list[str]:
    """As it would be typed on the command line, so that it meets the same checks."""
    values = value if multiple and isinstance(value, list) else [value]
    if not all(isinstance(each, str | int | float) for each in values):
        raise InputError(
            f"In {path}, '{key}' must be {'a list of strings' if multiple else 'a single value'}."
        )
    return [str(each) for each in values] if multiple else str(value)


def _read(path: Path) -> dict[str, Any]:
    import tomllib

    try:
        with path.expanduser().open("rb") as file:
            raw = file.read(MAX_CONFIG_BYTES + 1)
        if len(raw) > MAX_CONFIG_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_CONFIG_BYTES >> 10} KiB for a config file.")
        return tomllib.loads(raw.decode(json.detect_encoding(raw)))
    except OSError as error:
        raise InputError(f"The config file {path} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise InputError(f"{path} nests its values too deeply. Each key takes a value or a list.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
