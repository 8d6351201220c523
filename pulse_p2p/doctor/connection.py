"""Checks the daemon, the way into a swarm, the clock, and whether peers can dial this machine."""

import asyncio
import ctypes
import ipaddress
import secrets
import sys
import time
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field, replace

from pulse_p2p.doctor import nat
from pulse_p2p.doctor.finding import FAIL, OK, SKIP, WARN, Finding
from pulse_p2p.errors import NetworkError, PulseError
from pulse_p2p.monitoring.observer import Observer, first_look, observing
from pulse_p2p.monitoring.swarm_view import SwarmView
from pulse_p2p.monitoring.warnings import NOBODY_GENERATES, SLOW
from pulse_p2p.net import clock, dialback, hivemind_api, interfaces, loop, upnp
from pulse_p2p.net.daemon import claim, is_open, run_daemon
from pulse_p2p.nodes.options import NodeOptions
from pulse_p2p.records.address import Contact, Endpoint, merge, parse_announce
from pulse_p2p.records.invite import Invite
from pulse_p2p.records.manifest import Manifest
from pulse_p2p.records.peers import PeerRecord
from pulse_p2p.store.home import Network
from pulse_p2p.text import counted, duration

_ASKED = 4  # peers that try to dial back
_UNSYNCHRONISED = 5  # adjtimex's TIME_ERROR
_SET_CLOCK = "Nodes follow the swarm's time anyway. To mend the clock, run `timedatectl set-ntp true`."


@dataclass
class Link:
    findings: list[Finding] = field(default_factory=list)
    manifest: Manifest | None = None
    is_running: bool = False  # the home's own node has the port


def examine(invite: Invite | None, contacts: list[Contact], options: NodeOptions, known: Network) -> Link:
    return loop.run(_examine(invite, contacts, options, known))


async def _examine(
    invite: Invite | None, contacts: list[Contact], options: NodeOptions, known: Network
) -> Link:
    link, announced = Link([await _daemon()]), parse_announce(options.announce)
    listen = replace(options.endpoint, port=options.endpoint.port or known.port)
    time_kept, reach = (
        _own_clock(),
        Finding("reachability", SKIP, "It takes a swarm's peer to try dialling this machine."),
    )
    router = Finding("nat", SKIP, "It takes a swarm's peer to see this machine's router.")
    async with AsyncExitStack() as stack:
        try:
            listen = claim(listen)
            server = await asyncio.start_server(lambda _, writer: writer.close(), listen.host, listen.port)
            stack.callback(server.close)
        except NetworkError as error:
            link.is_running = listen.port == known.port != 0 and await is_open(listen.from_here)
            if not link.is_running:
                problem, _, remedy = str(error).rpartition(". ")
                reach = Finding("reachability", FAIL, f"{problem}.", f"{remedy.rstrip('.')} with --listen.")
        public = None
        if options.upnp and reach.verdict != FAIL and not link.is_running:
            forwarded, public = await _upnp(listen, stack)
            link.findings.append(forwarded)
            announced = [*filter(None, [public]), *announced]
        if invite and link.findings[0].verdict == OK:
            observer = await stack.enter_async_context(observing(invite, contacts, listen, SwarmView()))
            link.findings.append(swarm := await _swarm(observer))
            if swarm.verdict != FAIL:
                link.manifest = observer.view.head.manifest if observer.view.head else None
                time_kept = _swarm_clock()
            if FAIL not in (swarm.verdict, reach.verdict):
                port = next((each.port for each in announced if each.port), listen.port)
                others = sorted(observer.met - {known.own.id if known.own else ""})
                answer = _most_telling(await _dial_back(observer, invite, others, port), listen)
                reach = _reachability(answer, listen, port)
                if public and answer and not answer[1] and _is_elsewhere(answer[0], public):
                    seen = f"the router has the address {public.host}, but peers see {answer[0].host}"
                    link.findings[link.findings.index(forwarded)] = _behind_another_nat(seen)
                records = [r for r in observer.view.present(clock.now()) if r.contact.id in others]
                router = await nat.examine(invite.membership, listen, _as_dialled(records, invite, contacts))
                if router.verdict == WARN and answer and answer[1] and _is_from_outside(answer[0], listen):
                    router = Finding("nat", OK, "The port is open, so the kind of router does not matter.")
    link.findings += [time_kept, reach, router]
    return link


async def _daemon() -> Finding:
    try:
        hivemind_api.load()
        async with run_daemon(secrets.token_bytes(32), Endpoint("127.0.0.1", 0), None, accept=False):
            return Finding("daemon", OK, "The libp2p daemon starts and answers.")
    except PulseError as error:
        remedy = "Install pulse-p2p again in a new virtual environment, on a disk that allows programs."
        return Finding("daemon", FAIL, str(error), remedy)


async def _upnp(listen: Endpoint, stack: AsyncExitStack) -> tuple[Finding, Endpoint | None]:
    try:
        public = await stack.enter_async_context(upnp.forwarded(listen))
    except upnp.BehindAnotherNat as error:
        return _behind_another_nat(str(error)), None
    except NetworkError as error:
        remedy = "Turn UPnP on in the router's settings, or drop --upnp. A volunteer works without it."
        return Finding("upnp", WARN, f"No port was opened: {error}.", remedy), None
    return Finding("upnp", OK, f"The router forwards {public} when it is asked to."), public


def _behind_another_nat(evidence: str) -> Finding:
    remedy = (
        "Drop --upnp; a volunteer works without it. A trainer needs a public address from its provider,"
        " or a `pulse seed` that has one."
    )
    return Finding("upnp", WARN, f"No port is open to the internet: {evidence}.", remedy)


def _as_dialled(records: list[PeerRecord], invite: Invite, contacts: list[Contact]) -> list[PeerRecord]:
    """Behind a port forward, an entry point may not know the address that the user gave for it."""
    given = {contact.id: contact for contact in merge(*invite.contacts, *contacts)}
    return [replace(r, contact=merge(given.get(r.contact.id, r.contact), r.contact)[0]) for r in records]


async def _dial_back(
    observer: Observer, invite: Invite, peers: list[str], port: int
) -> list[tuple[Endpoint, bool]]:
    asks = (dialback.ask(observer.daemon, invite.membership, peer, port) for peer in peers[:_ASKED])
    return [answer for answer in await asyncio.gather(*asks) if answer]


async def _swarm(observer: Observer) -> Finding:
    try:
        await first_look(observer)
    except NetworkError as error:
        remedy = "Check this machine's connection, and ask the trainer whether the swarm still runs."
        return Finding("swarm", FAIL, str(error), remedy)
    view = observer.view
    state, head = view.state(clock.now()), view.head
    text = f"The swarm answers, with {counted(len(view.present(clock.now())), 'peer')}"
    if head is None:
        return Finding("swarm", WARN, f"{text} and no version yet.", "Start the node all the same; it waits.")
    text += f", at version {head.version} of {head.manifest.model_words}."
    text += f' The trainer says: "{head.manifest.about}"' if head.manifest.about else ""
    text += " The run is over, and a node would wait for the next." if head.manifest.is_finished else ""
    if head.manifest.files is None:
        remedy = "Use `pulse join`, or ask the trainer to publish with --files."
        return Finding("swarm", WARN, f"{text} It has no config, so it cannot be served.", remedy)
    if warnings := [each for each in state["warnings"] if not each.startswith(NOBODY_GENERATES)]:
        remedy = "Try again later." if warnings[0].startswith(SLOW) else "Tell the trainer."
        return Finding("swarm", WARN, " ".join([text, *warnings]), remedy)
    return Finding("swarm", OK, text)


def _swarm_clock() -> Finding:
    offset = clock.now() - time.time()
    if abs(offset) < clock.TOLERANCE_SECONDS:
        return Finding("clock", OK, f"It is within {clock.TOLERANCE_SECONDS:.0f} s of the swarm's.")
    way = "behind" if offset > 0 else "ahead of"
    return Finding("clock", WARN, f"It is {duration(abs(offset))} {way} the swarm's.", _SET_CLOCK)


def _own_clock() -> Finding:
    if (
        sys.platform != "linux"
        or (status := ctypes.CDLL(None).adjtimex(ctypes.create_string_buffer(512))) < 0
    ):
        return Finding("clock", SKIP, "With an invite, it is compared with the swarm's.")
    if status == _UNSYNCHRONISED:
        return Finding("clock", WARN, "No time server keeps it right.", _SET_CLOCK)
    return Finding("clock", OK, "A time server keeps it right.")


def _most_telling(answers: list[tuple[Endpoint, bool]], listen: Endpoint) -> tuple[Endpoint, bool] | None:
    """A peer on the same network says little about the rest."""
    return max(answers, key=lambda a: (_is_public(a[0]), _is_from_outside(a[0], listen), a[1]), default=None)


def _is_elsewhere(seen: Endpoint, router: Endpoint) -> bool:
    """Some providers give routers addresses that look public, and put a NAT in front all the same."""
    return _is_public(seen) and seen.host != router.host and ":" not in seen.host


def _is_from_outside(seen: Endpoint, listen: Endpoint) -> bool:
    return _is_public(seen) or seen.host not in {own.host for own in interfaces.endpoints(listen)}


def _reachability(answer: tuple[Endpoint, bool] | None, listen: Endpoint, port: int) -> Finding:
    if not answer:
        return Finding("reachability", SKIP, "No other peer would try to dial this machine.")
    seen, got_through = answer
    if got_through:
        limit = "" if _is_public(seen) else " That address is not public, so others may not get through."
        return Finding("reachability", OK, f"A peer has dialled this machine at {seen}.{limit}")
    return Finding(
        "reachability",
        WARN,
        f"A peer could not dial this machine at {seen}."
        " A volunteer works all the same, over the connections that it makes.",
        f"To take connections too, add --upnp. Or forward port {port} on the router, for TCP and UDP,"
        f" allow it in the firewall, and add --listen 0.0.0.0:{listen.port} --announce {seen}.",
    )


def _is_public(endpoint: Endpoint) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(endpoint.host).is_global
    return False
