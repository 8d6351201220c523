"""A `pulse` node in a process of its own, seen through its JSON events."""

import json
import os
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress

from pulse_p2p.errors import PulseError, WaitTimeout
from pulse_p2p.nodes.events import Event


class NodeProcess:
    def __init__(
        self,
        label: str,
        arguments: Sequence[str],
        environment: Mapping[str, str] | None = None,
        prefix: Sequence[str] = (),
    ) -> None:
        """This process's `PULSE_` variables are not passed on. `prefix` is a command that runs the node."""
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("PULSE_")}
        self.label = label
        self.events: list[Event] = []
        self.log: deque[str] = deque(maxlen=200)
        self.process = subprocess.Popen(
            [*prefix, sys.executable, "-m", "pulse_p2p", *arguments, "--json"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=inherited | dict(environment or {}),
            text=True,
        )
        self._changed = threading.Condition()
        self._ended = False
        self._readers = [
            threading.Thread(target=read, daemon=True) for read in (self._read_events, self._read_log)
        ]
        for reader in self._readers:
            reader.start()

    def wait(self, kind: str, version: int = 0, timeout: float = 300.0) -> Event:
        """The first event of this kind at this version or a later one."""

        def find() -> Event | None:
            return next(
                (e for e in self.events if e["event"] == kind and e.get("version", 0) >= version), None
            )

        with self._changed:
            self._changed.wait_for(lambda: find() or self._ended, timeout)
            if found := find():
                return found
        if self._ended:
            self._readers[1].join()
            raise PulseError(f"{self.label} stopped. It last said: {self.log[-1] if self.log else 'nothing'}")
        raise WaitTimeout(f"{self.label} did not report '{kind}' for version {version} within {timeout:g} s.")

    def stop(self, *, kill: bool = False) -> int:
        """Returns its exit status."""
        if not kill:
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(20)
        self.process.kill()
        for reader in self._readers:
            reader.join()
        return self.process.wait()

    def _read_events(self) -> None:
        assert self.process.stdout
        try:
            with self.process.stdout as lines:
                for line in lines:
                    with self._changed:
                        self.events.append(json.loads(line))
                        self._changed.notify_all()
        finally:
            with self._changed:
                self._ended = True
                self._changed.notify_all()

    def _read_log(self) -> None:
        assert self.process.stderr
        with self.process.stderr as lines:
            for line in lines:
                self.log.append(line.rstrip())
