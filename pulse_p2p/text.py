"""Text for and from people: sizes, rates, and strings from elsewhere made safe to print."""

import math
import re

from pulse_p2p.errors import InputError

_RATE = re.compile(r"([0-9]+(?:\.[0-9]*)?|\.[0-9]+) *(?:([kKmMgG])(i)?)?([A-Za-z]+?)(?:/s)?")
_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]*)?) *(?:([kmgt])(i)?)?(b|bytes)?", re.IGNORECASE)
_INVITE = re.compile(r"pulse[0-9]+-[a-z2-7]{20,}", re.IGNORECASE)
_RATE_UNITS = dict.fromkeys(["b", "bit", "bits", "Bit", "bps"], 1 / 8) | dict.fromkeys(
    ["B", "Bps", "byte", "bytes"], 1
)
_LEAST_RATE = 12_500  # any slower, and what neighbours have in flight takes long enough to look like silence


def plain(text: object, limit: int = 500) -> str:
    """One line without control characters, so that it cannot move a cursor or forge a log line."""
    line = "".join(c if _is_shown(c) else " " if c.isspace() else "?" for c in str(text)[: limit + 1])
    return line if len(line) <= limit else line[: limit - 3] + "..."


def _is_shown(character: str) -> bool:
    """Persian and emoji need the two joiners. Emoji may also be newer than this Python."""
    return character.isprintable() or character in "\u200c\u200d" or 0x1F000 <= ord(character) < 0x1FB00


def size(count: float) -> str:
    """A byte count in decimal units."""
    if count < 1000:
        return f"{count:.0f} B"
    for unit in ("kB", "MB", "GB", "TB"):
        count /= 1000
        if count < 999.5 or unit == "TB":
            break
    return f"{count:.{2 if count < 10 else 1 if count < 100 else 0}f} {unit}"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def parse_size(size: object) -> int | None:
    """Bytes, from a number of them or from words like 20GB and 20 GiB."""
    if size is None or (isinstance(size, int) and not isinstance(size, bool) and size >= 0):
        return size
    if not (match := _SIZE.fullmatch(str(size).strip())) or not (
        match[2] or match[4] or float(match[1]) == 0
    ):
        raise InputError(f"'{plain(size, 40)}' is not a size. Write it with a unit, like 20GB or 500MiB.")
    return int(
        float(match[1])
        * (1024 if match[3] else 1000) ** ("kmgt".index(match[2].lower()) + 1 if match[2] else 0)
    )


def without_secrets(text: str) -> str:
    """For logs and errors, which may repeat an invite that was given in the wrong place."""
    return _INVITE.sub("pulse1-...", text)


def parse_rate(rate: object) -> float | None:
    """Bytes a second, from a number of them or from words like 20Mbit, 20 Mbps, 2.5MB/s and 500 KiB/s."""
    if rate is None:
        return None
    if isinstance(rate, int | float) and not isinstance(rate, bool):
        found = float(rate)
    elif (match := _RATE.fullmatch(str(rate).strip())) and (unit := _RATE_UNITS.get(match[4])):
        if (match[2], match[4]) in (("m", "b"), ("g", "b")):
            raise InputError(f"'{plain(rate, 40)}' could be bits or bytes. Write it like 20Mbit or 20MB/s.")
        prefix = "kmg".index(match[2].lower()) + 1 if match[2] else 0
        found = float(match[1]) * (1024 if match[3] else 1000) ** prefix * unit
    else:
        raise InputError(f"'{plain(rate, 40)}' is not a rate. Write it with a unit, like 20Mbit or 2.5MB/s.")
    if not _LEAST_RATE <= found < math.inf:
        raise InputError(f"{plain(rate, 40)} is too low to stay in a swarm. Give 100kbit or more.")
    return found
