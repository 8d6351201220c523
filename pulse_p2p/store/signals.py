"""How a command and a running node reach each other: through files in the node's home folder.

A command *sets* a wish by making its file. A node *holds* a lock on a file while something is true of it, so
that ends with its process. A node that *declines* a wish leaves its reason in place of it. A wish that
has words is *asked*; the node *takes* it, and leaves an *answer* under the same ticket.
"""

import fcntl
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pulse_p2p.checkpoints import atomic

PAUSE, FINISH = "pause", "finish"
WATCHING, SERVING, WORKING = "watching.lock", "serving.lock", "working.lock"
ROLLBACK, TRAINING, ASKING = "rollback.wish", "training.lock", "asking.lock"
_DECLINED, _ANSWER = "declined", "rollback.answer"
_POLL_SECONDS = 0.05


class Signals:
    def __init__(self, home: Path) -> None:
        self._home = home

    def set(self, name: str, is_wished: bool) -> None:
        (self._home / _DECLINED).unlink(missing_ok=True)
        (self._home / name).touch() if is_wished else (self._home / name).unlink(missing_ok=True)

    def decline(self, name: str, reason: str) -> None:
        (self._home / _DECLINED).write_bytes(reason.encode(errors="replace"))
        (self._home / name).unlink(missing_ok=True)

    def why_declined(self) -> str | None:
        return self._read(_DECLINED) or None

    def ask(self, name: str, words: str, held: str) -> str:
        """Waits for the answer. There is none if the node lets go of `held` first.

        The node may still be answering an earlier command, which was interrupted.
        """
        ticket, is_there = f"{secrets.token_hex(8)} ", True
        atomic.write(self._home / name, (ticket + words).encode(), 0o600)
        try:
            while is_there:
                time.sleep(_POLL_SECONDS)
                is_there = self.is_held(held)
                if self._read(_ANSWER).startswith(ticket):
                    return self.take(_ANSWER).removeprefix(ticket)
            return ""
        finally:
            self.take(name)

    def answer(self, name: str, reply: Callable[[str], str]) -> None:
        """If it has been asked."""
        ticket, _, words = self.take(name).partition(" ")
        if ticket:
            answer = f"{ticket} {reply(words)}"
            with suppress(OSError):  # the command then waits until it is stopped
                atomic.write(self._home / _ANSWER, answer.encode())

    def take(self, name: str) -> str:
        with suppress(OSError):
            if words := self._read(name):
                (self._home / name).unlink()
            return words
        return ""

    def is_set(self, name: str) -> bool:
        return (self._home / name).exists()

    @contextmanager
    def holding(self, name: str) -> Iterator[None]:
        with (self._home / name).open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # closing would not do after a fork

    def is_held(self, name: str) -> bool:
        with suppress(FileNotFoundError), (self._home / name).open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def _read(self, name: str) -> str:
        with suppress(FileNotFoundError):
            return (self._home / name).read_bytes().decode(errors="replace")
        return ""
