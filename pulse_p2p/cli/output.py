"""What commands print: events on standard output; logs and progress on standard error."""

import json
import logging
import sys
import threading
import time
from typing import TYPE_CHECKING, Any, Self

from pulse_p2p.roles.events import Event
from pulse_p2p.text import plain, size, without_secrets

if TYPE_CHECKING:
    from rich.progress import Progress

_QUIET_SECONDS = 1.0  # a transfer that ends sooner shows no progress
_LINE_SECONDS = 5.0


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = (
            "Warning: "
            if record.levelno == logging.WARNING
            else "Error: "
            if record.levelno > logging.WARNING
            else ""
        )
        # Looked up each time, since a progress bar stands in for the stream while it is shown.
        sys.stderr.write(f"{label}{plain(without_secrets(record.getMessage()), 1000)}\n")


def start_logging() -> None:
    logger = logging.getLogger("pulse_p2p")
    logger.handlers, logger.propagate = [_Lines()], False
    logger.setLevel(logging.INFO)


class Events:
    """Prints a node's events from any thread, holding them back until `ready` has been printed."""

    def __init__(self, as_json: bool, unspoken: tuple[str, ...] = ("fetched",)) -> None:
        """`unspoken` events are printed only as JSON."""
        self._as_json, self._unspoken = as_json, unspoken
        self._lock = threading.Lock()
        self._early: list[Event] | None = []

    def __call__(self, event: Event) -> None:
        with self._lock:
            if event["event"] == "ready":
                due, self._early = (
                    [event, *(early | {"time": event["time"]} for early in self._early or ())],
                    None,
                )
            elif self._early is None:
                due = [event]
            else:
                self._early.append(event)
                return
            for each in due:
                if self._as_json or each["event"] not in self._unspoken:
                    sys.stdout.write((json.dumps(each) if self._as_json else _sentence(each)) + "\n")
                    sys.stdout.flush()


def _sentence(event: Event) -> str:
    match event:
        case {"event": "ready"}:
            lines = [f"Listening at {address}" for address in event["addresses"]]
            lines += [f"API at {event['api']}/v1"] if "api" in event else []
            lines += ["Invite (whoever has it can join):", event["invite"]] if "invite" in event else []
            return "\n".join(lines)
        case {"event": "published", "version": version, "step": step}:
            full = size(event["full_bytes"])
            patch = f"{event['changed']:.2%} changed, patch {size(event['patch_bytes'])} of {full}"
            label = "" if step is None else f" (step {step})"
            return f"Published version {version}{label}: {patch if event['patch_bytes'] else full}"
        case {"event": "synced", "version": version, "via": via}:
            fetched = event["bytes_from_trainer"] + event["bytes_from_peers"]
            how = f"via {via}, {size(fetched)} fetched" if fetched else "with nothing to fetch"
            return f"Synced version {version} {how}, digest {event['digest'][:12]}"
        case {"event": "fetched", "version": version}:
            return f"Fetched the patch of version {version}"
        case {"event": "exported", "version": version, "path": path}:
            return f"Exported version {version} to {plain(path)}"
    return f"Serving version {event['version']}"


class Meter:
    """Progress of long transfers: a bar on a terminal, and elsewhere a line every few seconds."""

    def __init__(self) -> None:
        self._bar: Progress | None = None
        self._started: tuple[float, int] | None = None
        self._last = (0.0, 0)  # when a line was printed, and the bytes last seen

    def show(self, label: str, done: int, total: int) -> None:
        now = time.monotonic()
        if done >= total or done < self._last[1]:
            self.clear()
            return
        self._started = self._started or (now, done)
        self._last = (self._last[0], done)
        elapsed = now - self._started[0]
        if elapsed < _QUIET_SECONDS:
            return
        if sys.stderr.isatty():
            self._draw(label, done, total)
        elif now - self._last[0] >= _LINE_SECONDS:
            self._last, rate = (now, done), (done - self._started[1]) / elapsed
            left = f", {size(rate)}/s, {(total - done) / rate:.0f} s left" if rate else ""
            sys.stderr.write(f"{label}: {done / total:.0%} of {size(total)}{left}\n")

    def clear(self) -> None:
        if self._bar:
            self._bar.stop()
        self._bar, self._started, self._last = None, None, (0.0, 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()

    def _draw(self, label: str, done: int, total: int) -> None:
        from rich import progress
        from rich.console import Console

        if self._bar is None:
            columns: list[Any] = [
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(),
            ]
            columns += [
                progress.DownloadColumn(),
                progress.TransferSpeedColumn(),
                progress.TimeRemainingColumn(),
            ]
            self._bar = progress.Progress(
                *columns, console=Console(stderr=True), transient=True, redirect_stdout=sys.stdout.isatty()
            )
            self._bar.add_task(label, total=total, completed=done)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], description=label, completed=done, total=total)
