"""Prints a row for each stage of the job, and goes on when one fails."""

import statistics
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from benchmark import table
from pulse_p2p.text import plain, size

MEMORY, PCIE, HOST = "GPU memory", "PCIe", "host memory"


class Skipped(Exception):
    """A stage needs what an earlier one failed to make."""


class Report:
    def __init__(self, device: torch.device) -> None:
        self.is_clean, self._device = True, device
        count = 1 << (27 if device.type == "cuda" else 20)  # larger than any cache, and little to pin
        near, far = (
            torch.ones(8 * count, dtype=torch.uint8, device=device),
            torch.ones(2, count, dtype=torch.uint8),
        )
        pinned, (source, target) = far[0].pin_memory() if device.type == "cuda" else far[0], near.view(2, -1)
        self._rates = {
            MEMORY: near.nbytes / self._least(lambda: target.copy_(source)),  # a copy reads and writes
            PCIE: count / self._least(lambda: target[:count].copy_(pinned)),
            HOST: far.nbytes / self._least(lambda: far[1].copy_(far[0])),
        }
        print("Measured:", ", ".join(f"{name} {size(rate)}/s" for name, rate in self._rates.items()))
        table.heading("stage", "took or found", "limit", "times the limit", "verdict")

    def seconds(self, work: Callable[[], object]) -> float:
        self._finish()
        start = time.perf_counter()
        work()
        self._finish()
        return time.perf_counter() - start

    def median(self, work: Callable[[], object], rounds: int) -> float:
        return statistics.median(self.seconds(work) for _ in range(rounds))

    def limit(self, nbytes: float, through: str) -> float:
        return nbytes / self._rates[through]

    def timed(
        self, name: str, seconds: float, nbytes: float, through: str, target: float | None = None
    ) -> None:
        """The limit is the time to move so many bytes once."""
        least, verdict = self.limit(nbytes, through), ""
        if target is not None:
            self.is_clean &= seconds <= target
            verdict = f"{_time(target)}: {'met' if seconds <= target else 'MISSED'}"
        table.row(name, _time(seconds), f"{_time(least)}, {through}", f"{seconds / least:.1f}", verdict)

    def check(self, name: str, is_right: bool, found: str = "") -> None:
        self.is_clean &= is_right
        table.row(name, found, "", "", "ok" if is_right else "FAILED")

    def note(self, name: str, found: str) -> None:
        table.row(name, found, "", "", "")

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        with warnings.catch_warnings(record=True) as seen:
            try:
                yield
            except Skipped as reason:
                self.note(name, f"skipped, for want of {reason}")
            except Exception as error:  # noqa: BLE001 - one run is to show every fault
                traceback.print_exc()
                self.check(name, False, plain(repr(error), 200))
        for warning in seen:
            if "Triton kernel" in str(warning.message):  # torch has taken over, which would hide the fault
                self.check(name, False, plain(warning.message, 300))
            else:
                print(warning.message, file=sys.stderr)

    def _least(self, work: Callable[[], object]) -> float:
        return min(self.seconds(work) for _ in range(5))

    def _finish(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)


def _time(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"
