"""Starts Python programs in milliseconds, by forking them from a server that has done their imports.

`prefix()` goes before a command such as `python -m pulse_p2p`. The process that it starts is a proxy, and the
program runs in another: with the proxy's arguments, environment, folder, streams and namespaces, and with the
signals that the proxy gets. It waits for its threads and calls its exit handlers, and the proxy then ends
with its status.

A fork cannot show what goes wrong while modules are imported or torn down. Tests of that use no prefix.
"""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tests import ROOT

_FOLDER = "FORK_SERVERS"  # a variable, so that pytest's workers share the servers


@contextmanager
def servers():
    """They import nothing until they are first asked for a fork."""
    with ExitStack() as stack:
        os.environ[_FOLDER] = folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="forks-"))
        stack.callback(os.environ.pop, _FOLDER)
        for imports in ("torch", "everything"):
            with socket.socket(socket.AF_UNIX) as listener:
                listener.bind(f"{folder}/{imports}")
                listener.listen()
                command = [sys.executable, "-m", f"{__name__}.server", imports, str(listener.fileno())]
                options = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "start_new_session": True}
                stack.enter_context(
                    subprocess.Popen(command, cwd=ROOT, pass_fds=[listener.fileno()], **options)
                )
        yield


def prefix(imports="everything"):
    """Empty where there are no servers. A fork of "torch" has none of the project's modules."""
    if _FOLDER not in os.environ:
        return []
    proxy = str(Path(__file__).with_name("proxy.py"))
    return [sys.executable, "-I", "-S", proxy, f"{os.environ[_FOLDER]}/{imports}"]


def real_pid(process):
    """Of the program that this process runs or stands for. The program must have begun.

    Once the program has ended, it is the process's own.
    """
    with suppress(FileNotFoundError, NotADirectoryError):
        return int(Path(os.environ.get(_FOLDER, os.devnull), str(process.pid)).read_text())
    return process.pid
