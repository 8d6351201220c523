"""Holds prompts back in a home that may lack protections or bans, until its user has looked them over.

A copy of a home can tell that it is one, but not what its original has been told since. No peer knows that
either. The doubt is a file, so that it outlasts restarts, and a command can lift it beside a running trainer.
"""

import shlex

from pulse_p2p.errors import HomeError
from pulse_p2p.store.home import Home

_NAME = "unconfirmed"


def doubt(home: Home) -> None:
    try:
        (home.path / _NAME).touch()
    except OSError as error:
        raise home.explained(error) from None


def confirm(home: Home) -> None:
    (home.path / _NAME).unlink(missing_ok=True)


def refusal(home: Home) -> HomeError | None:
    if not (home.path / _NAME).exists():
        return None
    return HomeError(
        "This trainer's home is a copy, such as a backup, so it may lack later bans, --approve or --audit."
        f" Give any of those again, and run `pulse volunteers confirm --home {shlex.quote(str(home.path))}`."
    )
