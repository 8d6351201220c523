"""The entry point: the list of commands, and how failures leave the process."""

import io
import os
import signal
import sys
import threading
from traceback import walk_stack
from types import FrameType
from typing import Annotated

import typer

import pulse_p2p
from pulse_p2p.cli import (
    control,
    demo,
    doctor,
    handover,
    leave,
    looking,
    monitor,
    nodes,
    patches,
    publish,
    report,
    versions,
    volunteers,
)
from pulse_p2p.cli.options import with_flags
from pulse_p2p.errors import PulseError
from pulse_p2p.text import plain, without_secrets

_CLOSING_SECONDS = 9.0  # Docker waits 10

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)

for command in (
    demo.demo,
    publish.publish,
    nodes.join,
    nodes.serve,
    nodes.seed,
    control.pause,
    control.resume,
    control.finish,
    versions.versions,
    versions.export,
    versions.rollback,
    leave.leave,
    looking.invite,
    looking.status,
    monitor.monitor,
    doctor.doctor,
    volunteers.volunteers,
    report.report,
    handover.handover,
    patches.diff,
    patches.apply,
):
    app.command()(with_flags(command))


def _show_version(asked: bool) -> None:
    if asked:
        print(f"pulse-p2p {pulse_p2p.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Lossless peer-to-peer weight sync from an RL trainer to volunteer inference nodes."""


def _interrupt(number: int, frame: FrameType | None) -> None:
    """Closing may wait on a long write or prompt. The home folder survives a kill, so that is cut short."""
    is_importing = any("importlib._bootstrap" in each.f_code.co_filename for each, _ in walk_stack(frame))
    if is_importing and not any(each.name.startswith("pulse-") for each in threading.enumerate()):
        os._exit(128 + number)  # libraries turn an interrupted import into errors of their own
    deadline = threading.Timer(_CLOSING_SECONDS, os._exit, [128 + number])
    deadline.daemon = True
    deadline.start()
    raise KeyboardInterrupt


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a peer's name may not fit the locale
        sys.stdout.reconfigure(errors="replace")
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # under nohup, SIGHUP stays ignored
            signal.signal(number, _interrupt)
    try:
        app(prog_name="pulse")
    except (PulseError, OSError, MemoryError) as error:
        print(f"Error: {plain(without_secrets(_words(error)), 1000)}", file=sys.stderr)
        sys.exit(1)
    except SystemError as error:  # as which Numba passes on an interrupt
        cause: BaseException | None = error
        while isinstance(cause, SystemError):
            cause = cause.__cause__
        if not isinstance(cause, KeyboardInterrupt):
            raise
        sys.exit(128 + signal.SIGINT)


def _words(error: Exception) -> str:
    if isinstance(error, PulseError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return str(error) or "This machine ran out of memory."
