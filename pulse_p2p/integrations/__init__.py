"""Hooks for TRL's trainers. None of them is imported until it is asked for."""

import re
from importlib import metadata

from pulse_p2p.errors import InputError
from pulse_p2p.text import plain

_OLDEST_TRL = 1, 20  # as the extra `trl` in pyproject.toml


def _check_trl() -> None:
    """TRL is often installed by itself, and then pip does not hold it to the extra's bound."""
    try:
        found = metadata.version("trl")
    except metadata.PackageNotFoundError:
        return
    if tuple(map(int, re.findall(r"\d+", found)[:2])) < _OLDEST_TRL:
        oldest = ".".join(map(str, _OLDEST_TRL))
        raise InputError(
            f"pulse-p2p needs TRL {oldest} or later, and this is {plain(found)}."
            f" Run `pip install 'trl>={oldest}'`."
        )


_check_trl()
