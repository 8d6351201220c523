"""The entry point: the list of commands, and how failures leave the process."""

import signal
import sys
from typing import Annotated

import typer

import pulse_p2p
from pulse_p2p.cli import demo, looking, nodes, patches, publish
from pulse_p2p.errors import PulseError
from pulse_p2p.text import plain

app = typer.Typer(
    no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False
)

for command in (
    demo.demo,
    publish.publish,
    nodes.join,
    nodes.serve,
    nodes.seed,
    looking.invite,
    looking.status,
    patches.diff,
    patches.apply,
):
    app.command()(command)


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


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:  # under nohup, SIGHUP stays ignored
            signal.signal(number, signal.default_int_handler)
    try:
        app(prog_name="pulse")
    except (PulseError, OSError, MemoryError) as error:
        print(f"Error: {plain(_words(error), 1000)}", file=sys.stderr)
        sys.exit(1)


def _words(error: Exception) -> str:
    if isinstance(error, PulseError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return str(error) or "This machine ran out of memory."
