"""Shows an invite. Whoever has it can join, so it goes to a terminal and never into a log."""

import os
import shlex
import sys


def for_output(invite: str, home: str | os.PathLike[str]) -> str:
    """For standard output: the invite, or else what a shell turns into it."""
    return invite if sys.stdout.isatty() else f"$(pulse invite --home {shlex.quote(str(home))})"
