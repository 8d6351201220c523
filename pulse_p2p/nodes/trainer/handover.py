"""The owner's one act: granting a new epoch to a new trainer key."""

import logging
import secrets
import shutil
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from pulse_p2p.errors import HomeError, InputError, NetworkError, PeerError
from pulse_p2p.limits import MAX_KNOWN_PEERS
from pulse_p2p.monitoring.observer import observe
from pulse_p2p.net import clock
from pulse_p2p.records.address import Contact, Endpoint, merge
from pulse_p2p.records.invite import Invite
from pulse_p2p.records.keys import SigningKey
from pulse_p2p.records.manifest import Announcement, Credentials, Grant
from pulse_p2p.store import numbers, this_run
from pulse_p2p.store.archive import Archive
from pulse_p2p.store.database import Database
from pulse_p2p.store.home import Home, LastStart, Network, read_key
from pulse_p2p.store.stored import PAST
from pulse_p2p.store.this_run import ThisRun

log = logging.getLogger(__name__)

_SANE_VERSION = 1 << 48  # a thief who signs a higher one must not use up the numbers


def hand_over(
    home: Home,
    invite: Invite | None,
    owner_key: Path | None,
    to: Path | None,
    peers: list[Contact],
    listen: Endpoint,
) -> Grant:
    """Makes `to`, or else `home` itself, the home of the swarm's only trainer."""
    with ExitStack() as stack:
        stack.enter_context(home.lock("Stop it first."))
        swarm, network = home.swarm(), home.network()
        if not (invite := invite or (swarm.invite if swarm else None)):
            raise InputError(
                f"{home.path} holds no swarm. Give the owner's --home, or the invite and --owner-key."
            )
        if swarm and swarm.invite.swarm != invite.swarm:
            raise HomeError(f"{home.path} belongs to another swarm. Choose another with --home.")
        owner = SigningKey(read_key(owner_key or home.path / "owner.key"))
        if to and to.exists() and (not to.is_dir() or any(to.iterdir())):
            raise InputError(f"{to} already exists and is not an empty folder. Name a new folder.")

        archive = Archive(home.path / "weights", invite.swarm)
        stored = max(
            (info.announcement for info, _ in archive.versions()), key=lambda each: each.order, default=None
        )
        heads, present = _look(invite, [*peers, *network.peers], listen)
        seen = [*_remembered(home, invite), *heads]
        # The new trainer has to dial the volunteers, since they do not know where it is.
        contacts = merge(*peers, *present, *network.peers)[:MAX_KNOWN_PEERS]
        known = [each.credentials for each in seen] + (
            [swarm.credentials] if swarm and swarm.credentials else []
        )
        if not known:
            problem = (
                "The swarm's peers know of no version yet" if present else "No peer of the swarm answers"
            )
            remedy = "Try again in a minute" if present else "Give a running node's address with --peer"
            raise NetworkError(f"{problem}, and this home does not know its keys. {remedy}.")
        key = secrets.token_bytes(32)
        credentials = _grant(owner, known, SigningKey(key), stored, seen, archive.newest)

        if to is None:
            home.remember(replace(network, peers=contacts))
            home.appoint(invite, credentials, key)
            (home.path / numbers.NAME).unlink(missing_ok=True)  # the new key has signed nothing
        else:
            last, heir = home.last_start(), stack.enter_context(Home(to).lock())
            if (home.path / "weights").exists():
                shutil.copytree(home.path / "weights", heir.path / "weights")
            if (home.path / PAST).exists():
                shutil.move(home.path / PAST, heir.path / PAST)
            Database(home.path).copy_to(Database(heir.path))
            # The run goes on, from wherever its new trainer has it.
            if run := home.read(this_run.NAME, ThisRun):
                heir.write(this_run.NAME, replace(run, source=b"", weights=0))
            heir.remember(Network(peers=contacts))
            heir.appoint(invite.with_contacts(*filter(None, [network.own])), credentials, key)
            heir.remember_start(LastStart(url=last.url, is_only=last.is_only), invite.mirror)
            home.appoint(invite, credentials, None)
        return credentials.verify(invite.swarm)[1]


def _grant(
    owner: SigningKey,
    known: list[Credentials],
    trainer: SigningKey,
    stored: Announcement | None,
    seen: list[Announcement],
    used: int,
) -> Credentials:
    """Keeps what this home signed or, if another trainer has had the swarm since, the swarm's head."""
    swarm = known[0].swarm
    genesis, before = max((each.verify(swarm) for each in known), key=lambda pair: pair[1].epoch)
    if genesis.owner != owner.public:
        raise InputError("That is not this swarm's owner.key.")
    sane = [each for each in (*seen, stored) if each and each.version < _SANE_VERSION]
    last = (
        stored
        if stored and stored.manifest.epoch == before.epoch
        else max(sane, key=lambda each: each.order, default=None)
    )
    first = max(used + 1, before.first_version, *(each.version + 1 for each in sane))
    grant = replace(before, epoch=before.epoch + 1, trainer=trainer.public, first_version=first)
    return known[0].granting(
        owner, replace(grant, last_version=last.version if last else 0, last_id=last.id if last else None)
    )


def _remembered(home: Home, invite: Invite) -> list[Announcement]:
    with suppress(PeerError):
        return [Announcement.verify(raw, invite.swarm) for raw in home.trust()]
    return []


def _look(
    invite: Invite, contacts: list[Contact], listen: Endpoint
) -> tuple[list[Announcement], list[Contact]]:
    """The head, if there is one, and the peers that are there."""
    try:
        seen = observe(invite, contacts, listen)
    except NetworkError:
        log.warning("No peer of the swarm answers, so this goes by the home folder alone.")
        return [], []
    return [seen.head] if seen.head else [], [record.contact for record in seen.present(clock.now())]
