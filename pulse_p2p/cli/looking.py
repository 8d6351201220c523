"""`pulse invite` and `pulse status`. They only read, so they work beside a running node."""

import json as json_module
from typing import TYPE_CHECKING

from pulse_p2p.cli.options import Config, HomeDir, InviteText, Json, Listen, Name, Peers
from pulse_p2p.errors import HomeError
from pulse_p2p.text import plain, size

if TYPE_CHECKING:
    from pulse_p2p.roles.observer import Overview


def invite(
    home: HomeDir = None,
    listen: Listen = None,
    peer: Peers = None,
    name: Name = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Print a home's invite, with its node and each --peer as entry points."""
    from pulse_p2p.records.address import Contact
    from pulse_p2p.store.home import Home, default_home

    folder = Home(home or default_home(None))
    swarm, own = folder.swarm(), folder.network().own
    if swarm is None:
        raise HomeError(f"{folder.path} holds no swarm. Give --home, or run `pulse publish` first.")
    text = swarm.invite.with_contacts(*map(Contact.parse, peer or ()), *([own] if own else [])).encode()
    print(json_module.dumps({"invite": text}) if json else text)


def status(
    invite: InviteText,
    home: HomeDir = None,
    listen: Listen = None,
    peer: Peers = None,
    name: Name = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Print a swarm's newest version and its peers."""
    from pulse_p2p.records.address import parse_listen, parse_peers
    from pulse_p2p.records.invite import Invite
    from pulse_p2p.roles.observer import observe
    from pulse_p2p.store.home import Home, default_home

    parsed, contacts = Invite.parse(invite), parse_peers(peer or ())
    folder = Home(home or default_home(parsed))
    if (swarm := folder.swarm()) and swarm.invite.swarm == parsed.swarm:
        network = folder.network()
        contacts += [*([network.own] if network.own else []), *network.peers]
    overview = observe(parsed, contacts, parse_listen(listen))
    print(json_module.dumps(_as_json(overview)) if json else _as_table(overview))


def _as_json(overview: "Overview") -> dict[str, object]:
    manifest = overview.head and overview.head.manifest
    return {
        "version": manifest.version if manifest else 0,
        "step": manifest.step if manifest else None,
        "digest": manifest.digest.hex() if manifest else None,
        "epoch": manifest.epoch if manifest else None,
        "stale": overview.is_stale,
        "halted": overview.is_halted,
        "peers": [
            {
                "id": peer.contact.id,
                "name": peer.name,
                "role": peer.role,
                "version": peer.version,
                "state": peer.state,
                "addresses": peer.contact.addresses,
            }
            for peer in overview.peers
        ],
    }


def _as_table(overview: "Overview") -> str:
    title = "Nothing has been published yet."
    if overview.head:
        manifest = overview.head.manifest
        step = "" if manifest.step is None else f", step {manifest.step}"
        digest = manifest.digest.hex()[:12]
        title = f"Version {manifest.version}{step}, {size(manifest.model_bytes)}, digest {digest}"
    if overview.is_stale:
        title += "\nStale: the trainer is silent. Peers go on seeding."
    if overview.is_halted:
        title += "\nHalted: peers have seen two manifests for one version. Their logs have the proof."
    rows = [("NAME", "ROLE", "VERSION", "STATE", "ID")] + [
        (
            plain(p.name, 28),
            plain(p.role, 10),
            str(p.version or "-"),
            plain(p.state, 10),
            "..." + p.contact.id[-8:],
        )
        for p in overview.peers
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows
    ]
    return "\n".join([title, "", *lines])
