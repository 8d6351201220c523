"""`pulse doctor`."""

import shutil
import textwrap
from contextlib import suppress
from dataclasses import asdict

from pulse_p2p.cli.looking import entry_points
from pulse_p2p.cli.options import (
    Announce,
    Api,
    ApiKey,
    BatchSize,
    Config,
    Device,
    EngineArgs,
    EngineName,
    EnginePython,
    ExitWhenFinished,
    HomeDir,
    Json,
    Listen,
    MaxDisk,
    MaxDownload,
    MaxUpload,
    Metrics,
    Name,
    OptionalInvite,
    Peers,
    StartFrom,
    Upnp,
    Verify,
)
from pulse_p2p.cli.output import Events
from pulse_p2p.errors import HomeError, MachineError
from pulse_p2p.nodes.events import event
from pulse_p2p.nodes.ports import api_endpoint, http_endpoint
from pulse_p2p.text import counted, plain

_INDENT = 20


def doctor(
    invite: OptionalInvite = None,
    exit_when_finished: ExitWhenFinished = False,
    engine: EngineName = "transformers",
    engine_python: EnginePython = None,
    engine_args: EngineArgs = None,
    api: Api = None,
    api_key: ApiKey = None,
    device: Device = None,
    batch_size: BatchSize = None,
    start_from: StartFrom = None,
    verify: Verify = False,
    max_upload: MaxUpload = None,
    max_download: MaxDownload = None,
    max_disk: MaxDisk = None,
    announce: Announce = None,
    upnp: Upnp = False,
    metrics: Metrics = None,
    home: HomeDir = None,
    listen: Listen = None,
    peer: Peers = None,
    name: Name = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Check this machine and its connection. It takes the options of `serve`."""
    from pulse_p2p.records.invite import Invite

    parsed = None if invite is None else Invite.parse(invite)
    api_endpoint(api, api_key)
    http_endpoint(metrics)

    from pulse_p2p.doctor import connection, resources
    from pulse_p2p.doctor.finding import FAIL
    from pulse_p2p.nodes.node import Options
    from pulse_p2p.records.address import parse_peers
    from pulse_p2p.store.home import Home, default_home

    options = Options.parse(listen, name, max_upload, max_download, announce or (), max_disk, upnp)
    folder = Home(home or default_home(parsed))
    events, width = Events(json), min(shutil.get_terminal_size().columns, 100)
    contacts = parse_peers(peer or ())
    with suppress(HomeError):  # the disk's check has more to say
        contacts = entry_points(parsed, home, peer) if parsed else []
    events(event("ready"))
    link = connection.examine(parsed, contacts, options, folder.network())
    memory, gpu = resources.engine(link.manifest, link.is_running, engine, engine_python, engine_args, device)
    findings = [
        *link.findings,
        memory,
        resources.disk(
            link.manifest, folder.path if home or parsed else folder.path.parent, options.max_disk
        ),
        gpu,
    ]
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
