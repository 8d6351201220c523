"""Reads and edits a model's config.json. It may come from a stranger, so no code comes with it."""

import functools
import json
import re
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pulse_p2p.limits import MAX_MODULES

CONFIG = "config.json"
OFFLINE = {"trust_remote_code": False, "local_files_only": True}
IMPORTING = threading.RLock()  # two threads cannot import transformers at once

# Each of these is a Python object, even without weights.
_COUNTS = re.compile(r"(layers?|experts|labels|depth|blocks)$")
_RELEASE = re.compile(r"5\.[0-9]{1,3}\.[0-9]{1,3}")
_OLDEST = 5, 5, 3  # as in pyproject.toml


@functools.lru_cache(maxsize=2)  # one version after another has the same
def read_config(content: bytes) -> Any:
    """Callers share the result, and must not change it. transformers raises all kinds of error."""
    with IMPORTING, tempfile.TemporaryDirectory() as folder:
        import transformers  # takes seconds, which a node that only passes weights on need not spend

        (Path(folder) / CONFIG).write_bytes(defuse(content))
        return transformers.AutoConfig.from_pretrained(folder, **OFFLINE)


def is_at_least(*release: int) -> bool:
    """Whether the transformers that is installed is that release, or a later one."""
    with IMPORTING:
        import transformers

    return _numbers(transformers.__version__) >= release


def other_release(files: Mapping[str, bytes]) -> str:
    """To add to an error about a model, if its config was written by a release that could be had here."""
    with IMPORTING:
        import transformers

    own, theirs = transformers.__version__, str(settings_of(files).get("transformers_version"))
    if not _RELEASE.fullmatch(theirs) or _numbers(theirs) < _OLDEST or _numbers(theirs) == _numbers(own):
        return ""
    return (
        f" The trainer's config is from transformers {theirs}, and this machine has {own}."
        f" Run `pip install transformers=={theirs}`, and start again."
    )


def _numbers(release: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]+", release)[:3]))


def defuse(content: bytes) -> bytes:
    return json.dumps(json.loads(content, object_hook=_defused)).encode()


def settings_of(files: Mapping[str, bytes]) -> dict[str, Any]:
    """Empty if there is no config that is a JSON object."""
    try:
        settings = json.loads(files[CONFIG])
    except (KeyError, ValueError, RecursionError):
        return {}
    return settings if isinstance(settings, dict) else {}


def with_settings(files: dict[str, bytes], **values: object) -> dict[str, bytes]:
    """Sets them where the config has them, which may be in its language model's, or else at the top."""
    if not (settings := settings_of(files)):
        return files
    levels = [settings, *([text] if isinstance(text := settings.get("text_config"), dict) else [])]
    for key, value in values.items():
        for level in [level for level in levels if key in level] or [settings]:
            level[key] = value
    return (
        files if settings == settings_of(files) else files | {CONFIG: json.dumps(settings, indent=2).encode()}
    )


def _defused(settings: dict[str, Any]) -> dict[str, Any]:
    """Drops the settings that make transformers fetch code or kernels, or open other files."""
    for key, value in settings.items():
        if _COUNTS.search(key) and isinstance(value, int) and value > MAX_MODULES:
            raise ValueError(f"{key} is over {MAX_MODULES}")
    return {
        key: value
        for key, value in settings.items()
        if key not in ("auto_map", "transformers_weights")
        and not key.endswith(("_file", "_files", "_implementation", "_implementation_internal"))
    }
