"""How a command and a running node reach each other: through files in the node's home folder.

A command *sets* a wish by making its file. A node *holds* a lock on a file while something is true of it, so
that ends with its process. A node that *declines* a wish leaves its reason in place of it. A wish that
has words is *asked*; the node *takes* it, and leaves an *answer*.
"""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pulse_p2p.checkpoints import atomic

PAUSE, FINISH = "pause", "finish"
WATCHING, SERVING, WORKING = "watching.lock", "serving.lock", "working.lock"
ROLLBACK, ANSWER, TRAINING, ASKING = "rollback.wish", "rollback.answer", "training.lock", "asking.lock"
_DECLINED = "declined"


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
        with suppress(FileNotFoundError):
            return (self._home / _DECLINED).read_bytes().decode(errors="replace") or None
        return None

    def ask(self, name: str, words: str) -> None:
        self.take(ANSWER)
        atomic.write(self._home / name, words.encode(), 0o600)

    def answer(self, words: str) -> None:
        with suppress(OSError):  # the command then waits until it is stopped
            atomic.write(self._home / ANSWER, words.encode())

    def take(self, name: str) -> str:
        with suppress(OSError):
            words = (self._home / name).read_bytes().decode(errors="replace")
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
