"""A trainer's earlier versions, from its home or else from its mirror, and `pulse rollback` while it runs."""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from pulse_p2p.errors import PulseError
from pulse_p2p.nodes.node import as_pulse_error
from pulse_p2p.records.invite import Invite
from pulse_p2p.records.manifest import Manifest
from pulse_p2p.store.home import Home
from pulse_p2p.store.signals import ROLLBACK, TRAINING, Signals
from pulse_p2p.store.stored import Gone, Stored
from pulse_p2p.weights.rebuilt import Rebuilt

_POLL_SECONDS = 0.25


@contextmanager
def rebuild(home: Path, invite: Invite, mirror: str | None, version: int | None) -> Iterator[Rebuilt]:
    with ExitStack() as stack:
        try:
            rebuilt = stack.enter_context(Stored(home, invite.swarm).rebuild(version))
        except Gone as at_home:
            if mirror is None:
                raise
            from pulse_p2p.mirror.versions import Mirrored

            try:
                rebuilt = stack.enter_context(stack.enter_context(Mirrored(mirror, invite)).rebuild(version))
            except PulseError as error:
                raise type(error)(f"{at_home} {error}") from None
        yield rebuilt


class Wishes:
    """Carries out what `pulse rollback` asks for, on a thread of its own."""

    def __init__(
        self, home: Home, roll_back: Callable[[int, str | None], Manifest], stack: ExitStack
    ) -> None:
        self._home, self._signals, self._roll_back = home, Signals(home.path), roll_back
        self._stop = threading.Event()
        self._signals.take(ROLLBACK)  # whoever asked an earlier trainer has been told that it stopped
        stack.enter_context(self._signals.holding(TRAINING))
        thread = threading.Thread(target=self._run, name="pulse-wishes", daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(self._stop.set)

    def _run(self) -> None:
        while not self._stop.wait(_POLL_SECONDS):
            self._signals.answer(ROLLBACK, self._carry_out)

    def _carry_out(self, wish: str) -> str:
        try:
            made = self._roll_back(*json.loads(wish))
        except Exception as error:  # noqa: BLE001 - handed to the command
            return json.dumps({"error": str(as_pulse_error(error, self._home, "The rollback failed"))})
        return json.dumps({"version": made.version, "step": made.step, "line": made.line})
