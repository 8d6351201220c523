"""Stands for a program that the server forks. Usage: proxy.py SOCKET PYTHON ARGUMENTS."""

import marshal
import os
import signal
import socket
import sys
from contextlib import suppress

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


def main(address, command):
    ignored = [int(number) for number in SIGNALS if signal.getsignal(number) == signal.SIG_IGN]
    places = [os.open(path, os.O_RDONLY) for path in ("/proc/self/ns/net", "/proc/self/ns/mnt", ".")]
    (server := socket.socket(socket.AF_UNIX)).connect(address)
    socket.send_fds(server, [b"."], [0, 1, 2, *places])
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)  # until there is a program to pass them to
    server.sendall(marshal.dumps((os.getpid(), command[1:], dict(os.environ), ignored)))
    answers = server.makefile()
    if not (pid := int(answers.readline())):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        os.execv(command[0], command)

    def forward(number, _):
        with suppress(ProcessLookupError):
            os.kill(pid, number)

    for number in SIGNALS:
        signal.signal(number, forward)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    os.closerange(0, 3)  # so that the streams end when the program closes them
    if (status := int(answers.readline())) < 0:
        with suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
