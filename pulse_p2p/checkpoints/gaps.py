"""Tells a safetensors file that a copy has yet to fill from one that holds zeros.

Many tools give a file its full length first. What they have not reached then reads as zeros, and on most
disks is a hole. Some disks make holes of real zeros too, and some report none.
"""

import json
import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from pulse_p2p.limits import KIB, MAX_LAYOUT_BYTES, MIB

_PAGE = 4 * KIB
_LONGEST_TAIL = 64 * MIB  # of zeros that is read; no model ends with so many


class _Tensor(NamedTuple):
    start: int
    stop: int
    row_bytes: int  # 0 if it may well be all zeros, as a vector or a fresh adapter


def has_gap(path: Path) -> bool:
    """False too for a file that cannot be read, since whoever opens it says what is wrong."""
    with suppress(OSError), path.open("rb", buffering=0) as file:
        if sys.platform == "linux":  # room that is only reserved stops being a hole once it is read ahead
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        size, holes = os.fstat(file.fileno()).st_size, list(_holes(file))
        try:
            tensors = _tensors(file)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            return bool(holes) and path.suffix == ".safetensors"
        if not all(stop < size and _ends_a_tensor(file, start, stop, tensors) for start, stop in holes):
            return True
        return _breaks_off(file, size, tensors)
    return False


def _holes(file: BinaryIO) -> Iterator[tuple[int, int]]:
    at, size = 0, file.seek(0, os.SEEK_END)
    while at < size and (start := file.seek(at, os.SEEK_HOLE)) < size:
        try:
            at = file.seek(start, os.SEEK_DATA)
        except OSError:  # there is no more
            at = size
        yield start, at


def _tensors(file: BinaryIO) -> list[_Tensor]:
    length = int.from_bytes(os.pread(file.fileno(), 8, 0), "little")
    if length > MAX_LAYOUT_BYTES:
        raise ValueError("it has no header")
    found = []
    for name, entry in json.loads(os.pread(file.fileno(), length, 8)).items():
        if name != "__metadata__":
            (start, stop), rows = entry["data_offsets"], math.prod(entry["shape"][:-1])
            is_dense = rows > 1 and name.endswith(".weight") and "lora_" not in name
            found.append(
                _Tensor(8 + length + start, 8 + length + stop, (stop - start) // rows if is_dense else 0)
            )
    return found


def _ends_a_tensor(file: BinaryIO, start: int, stop: int, tensors: list[_Tensor]) -> bool:
    """Real zeros fill one tensor, or pad its last rows. A copy's gap takes no notice of where tensors end."""
    end = next((each.stop for each in tensors if each.start <= start and stop <= each.stop), None)
    return (
        end is not None and end - stop <= MIB and not os.pread(file.fileno(), end - stop, stop).strip(b"\0")
    )


def _breaks_off(file: BinaryIO, size: int, tensors: list[_Tensor]) -> bool:
    """Whether zeros run to the end of the file from the middle of a row, or over several matrices."""
    start = size
    while start > 0 and size - start < _LONGEST_TAIL:
        length = min(start, max(_PAGE, size - start))
        kept = len(os.pread(file.fileno(), length, start - length).rstrip(b"\0"))
        start -= length - kept
        if kept:
            break
    if size - start < _PAGE:
        return False
    matrices = [each for each in tensors if each.row_bytes and each.stop > start]
    is_cut = any(each.start < start and (each.stop - start) % each.row_bytes >= 8 for each in matrices)
    is_wide = sum(each.start >= start for each in matrices) > 1 or size - start >= _LONGEST_TAIL
    return bool(matrices) and (is_cut or is_wide)
