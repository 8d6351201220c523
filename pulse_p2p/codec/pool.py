"""Runs one function over many blocks on several threads. The kernels release the GIL."""

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from pulse_p2p.errors import InputError

T = TypeVar("T")
R = TypeVar("R")

_DEFAULT_MOST = 8  # a guess at where memory bandwidth runs out


def thread_count(threads: int | None) -> int:
    if threads is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return min(cores, _DEFAULT_MOST)
    if not isinstance(threads, int) or threads < 1:
        raise InputError(f"threads must be a whole number of at least 1, not {threads!r}")
    return threads


def run(work: Callable[[T], R], items: Sequence[T], threads: int | None) -> list[R]:
    """`work` of each item, in order. When this returns or raises, no call of `work` is still running."""
    results: list[Any] = [None] * len(items)
    errors: list[BaseException] = []
    pending = enumerate(items)  # shared: taking the next one is atomic

    def drain() -> None:
        try:
            for place, item in pending:
                if errors:
                    return
                results[place] = work(item)
        except BaseException as error:  # noqa: BLE001 - raised again below
            errors.append(error)

    helpers = [threading.Thread(target=drain) for _ in range(min(thread_count(threads), len(items)) - 1)]
    try:
        for helper in helpers:
            helper.start()
        drain()
    except BaseException as error:  # noqa: BLE001 - raised again below
        errors.append(error)
    for helper in helpers:
        while helper.is_alive():
            try:
                helper.join()
            except KeyboardInterrupt as error:
                errors.append(error)
    if errors:
        raise errors[0]
    return results
