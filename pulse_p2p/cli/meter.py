"""Progress on standard error: live at the foot of a terminal, and elsewhere a line now and then."""

import sys
import time
from typing import TYPE_CHECKING, Any, Self

from pulse_p2p.text import duration, size

if TYPE_CHECKING:
    from rich.live import Live

_QUIET_SECONDS = 1.0  # a transfer that ends sooner shows no progress
_LINE_SECONDS = 5.0
_BAR_WIDTH = 20


class Meter:
    def __init__(self) -> None:
        self._live: Live | None = None
        self._started: tuple[float, int] | None = None
        self._printed_at, self._done = 0.0, 0

    @property
    def is_live(self) -> bool:
        return sys.stderr.isatty()

    def show(self, label: str, done: int, total: int, status: str = "") -> None:
        """`status` is shown on a terminal alone."""
        now, text = time.monotonic(), ""
        if done >= total or done < self._done:
            self._started, self._printed_at, self._done = None, 0.0, 0
        else:
            self._started, self._done = self._started or (now, done), done
            if (elapsed := now - self._started[0]) >= _QUIET_SECONDS:
                rate = (done - self._started[1]) / elapsed
                left = f", {size(rate)}/s, {duration((total - done) / rate)} left" if rate else ""
                text = f"{label}: {100 * done // total}% of {size(total)}{left}"
        if self.is_live:
            self._draw(text, done / max(total, 1), status)
        elif text and now - self._printed_at >= _LINE_SECONDS:
            self._printed_at = now
            sys.stderr.write(text + "\n")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def _draw(self, text: str, share: float, status: str) -> None:
        from rich.console import Console, Group
        from rich.live import Live
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        parts: list[Any] = []
        if text:
            parts.append(row := Table.grid(padding=(0, 1)))
            row.add_row(ProgressBar(1, share, _BAR_WIDTH), Text(text))
        if status:
            parts.append(line := Table.grid())
            line.add_row(Text(status, "bold"))
        if parts and self._live is None:
            # What is printed meanwhile passes through this console, and an invite must stay on one line.
            console = Console(stderr=True, soft_wrap=True, markup=False, highlight=False, emoji=False)
            self._live = Live(console=console, transient=True, redirect_stdout=sys.stdout.isatty())
            self._live.start()
        if self._live:
            self._live.update(Group(*parts))
