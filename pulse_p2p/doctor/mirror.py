"""Checks that this machine can read the swarm's mirror."""

from pulse_p2p.doctor.finding import FAIL, OK, WARN, Finding
from pulse_p2p.errors import NetworkError
from pulse_p2p.mirror.versions import Mirrored
from pulse_p2p.records.invite import Invite
from pulse_p2p.records.manifest import Manifest


def examine(url: str, invite: Invite, *, is_only: bool) -> tuple[Finding, Manifest | None]:
    """With the manifest of its newest version."""
    try:
        with Mirrored(url, invite) as mirrored:
            newest = mirrored.newest()
    except NetworkError as error:
        remedy = "Check its address, the credentials and the proxy, and that the trainer has started."
        return Finding("mirror", FAIL if is_only else WARN, str(error), remedy), None
    if newest is None:
        return Finding(
            "mirror", WARN, "It has no version yet.", "Start the node all the same; it waits."
        ), None
    return Finding("mirror", OK, f"It has version {newest.version} of {newest.model_words}."), newest
