"""`pulse doctor`."""

import shutil
import textwrap
from contextlib import suppress
from dataclasses import asdict

from pulse_p2p.cli.looking import entry_points
from pulse_p2p.cli.options import ExitWhenFinished, Json, OptionalInvite, Rollouts
from pulse_p2p.cli.output import Events
from pulse_p2p.errors import HomeError, MachineError
from pulse_p2p.nodes.events import event
from pulse_p2p.nodes.options import EngineOptions, HttpOptions, JoinOptions
from pulse_p2p.text import counted, plain

_INDENT = 20


def doctor(
    invite: OptionalInvite = None,
    *,
    wanted: EngineOptions,
    http: HttpOptions,
    rollouts: Rollouts = True,
    exit_when_finished: ExitWhenFinished = False,
    options: JoinOptions,
    json: Json = False,
) -> None:
    """Check this machine and its connection. It takes the options of `serve`."""
    from pulse_p2p.records.invite import Invite

    parsed = None if invite is None else Invite.parse(invite)

    from pulse_p2p.doctor import connection, resources
    from pulse_p2p.doctor.finding import FAIL
    from pulse_p2p.nodes.node import choose_mirror
    from pulse_p2p.store.signals import SERVING, Signals

    folder = options.folder(parsed)
    events, width = Events(json), min(shutil.get_terminal_size().columns, 100)
    contacts = options.contacts
    with suppress(HomeError):  # the disk's check has more to say
        contacts = entry_points(parsed, options) if parsed else []
    url = parsed and choose_mirror(parsed, options, is_only=options.mirror_only)
    events(event("ready"))
    if options.mirror_only:
        link = connection.Link(is_running=Signals(folder.path).is_held(SERVING))
    else:
        link = connection.examine(parsed, contacts, options, folder.network())
    if parsed and url:
        from pulse_p2p.doctor import mirror

        found, newest = mirror.examine(url, parsed, is_only=options.mirror_only)
        link.findings.append(found)
        link.manifest = link.manifest or newest
    home = folder.path if options.home or parsed else folder.path.parent
    findings = [*link.findings, *resources.examine(link.manifest, link.is_running, wanted, options, home)]
    for finding in findings:
        if json:
            events(event("check", **asdict(finding)))
            continue
        first, rest = f"{finding.verdict:5} {finding.check}".ljust(_INDENT), " " * _INDENT
        for indent, text in ((first, finding.text), (rest, finding.remedy and f"Remedy: {finding.remedy}")):
            if text:
                print(
                    textwrap.fill(
                        plain(text, 1000),
                        width,
                        initial_indent=indent,
                        subsequent_indent=rest,
                        break_on_hyphens=False,
                    )
                )
    if failed := [finding.check for finding in findings if finding.verdict == FAIL]:
        raise MachineError(f"{counted(len(failed), 'check')} failed: {', '.join(failed)}.")
