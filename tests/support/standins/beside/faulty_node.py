"""A middleware of a user's own, for the real vLLM. It stops the node once the file `FAULT` exists."""

import errno
import os

from pulse_p2p.nodes.volunteer.updater import Updater

_update = Updater.update


def _failing(updater):
    if os.path.exists(os.environ["FAULT"]):
        raise OSError(errno.EIO, "The disk has failed")
    return _update(updater)


Updater.update = _failing


async def middleware(request, call_next):
    return await call_next(request)
