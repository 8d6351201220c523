"""How kernels are compiled and cached. The one place that touches Numba's private names."""

import functools
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numba import njit
from numba.core import caching
from numba.core.runtime import rtsys

log = logging.getLogger(__name__)


@functools.cache
def _sources() -> str:
    return xxhash.xxh3_64_hexdigest(
        b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))
    )


@functools.cache
def _explain_pause() -> None:
    log.info("Compiling kernels for this machine; later runs skip this.")


class _Cache(caching.FunctionCache):
    def _index_key(self, sig: Any, codegen: Any) -> Any:
        """Numba watches only a kernel's own file, and would keep an old copy of one that it calls."""
        return super()._index_key(sig, codegen), _sources()

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Numba's own first imports its whole compiler, which takes a quarter longer to start, and 10 MB."""
        rtsys.initialize(target_context)
        try:
            loaded = self._load_overload(sig, target_context)
        except OSError:
            loaded = None
        if loaded is None:
            _explain_pause()
        return loaded

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):  # the disk is full, or has turned read-only
            super().save_overload(sig, data)


def kernel(function: Callable[..., Any], **options: object) -> Any:
    """Compiled on first use, cached on disk if it can be, and run without the GIL."""
    dispatcher = njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True, **options)(function)
    with suppress(RuntimeError):  # there is no folder that it can write to, as in a read-only container
        dispatcher._cache = _Cache(function)
    return dispatcher


def constant(number: int) -> Any:
    """For passing to a kernel. Given a plain `int`, Numba would compile it once more, for that value."""
    return np.int64(number)


def summing_kernel(function: Callable[..., Any]) -> Any:
    """One that may add floats in any order, without which its sums would not be vectorised."""
    return kernel(function, fastmath={"reassoc", "contract", "nsz"})
