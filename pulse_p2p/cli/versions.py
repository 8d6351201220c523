"""`pulse versions`, `export` and `rollback`: earlier versions, from a trainer's home or a mirror."""

import json as jsonlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pulse_p2p.cli.control import await_peers, stopped_trainer
from pulse_p2p.cli.looking import trainers_home
from pulse_p2p.cli.meter import Meter
from pulse_p2p.cli.options import Json
from pulse_p2p.cli.output import answer, start_logging
from pulse_p2p.errors import InputError, PulseError
from pulse_p2p.nodes.events import event
from pulse_p2p.nodes.groups import Option
from pulse_p2p.nodes.options import AtHome, Dialling
from pulse_p2p.records.mirror import check_url
from pulse_p2p.store.signals import ASKING, ROLLBACK, TRAINING, Signals
from pulse_p2p.text import plain, size

if TYPE_CHECKING:
    from pulse_p2p.mirror.versions import Mirrored
    from pulse_p2p.store.stored import Stored

log = logging.getLogger(__name__)

_Version = Annotated[int, typer.Argument(metavar="VERSION", min=1, help="As `pulse versions` lists it.")]


class FromMirror(AtHome):
    mirror: Annotated[str | None, Option("URL", "Read the version from this mirror.", check_url)] = None


class Where(FromMirror):
    invite: Annotated[str | None, Option("INVITE", "The swarm that the mirror is of.")] = None


class RollbackOptions(FromMirror, Dialling):
    """The trainer's own mirror needs no naming."""


def versions(where: Where, json: Json = False) -> None:
    """List the versions that a trainer's home, or a mirror, can rebuild."""
    start_logging()
    with _source(where) as source:
        manifests = source.manifests()
    rows = [("version", "step", "line", "patch", "model", "digest")]
    for each in manifests:
        patch, digest = each.patch.size if each.patch else 0, each.digest.hex()
        named = {"version": each.version, "step": each.step, "line": each.line, "digest": digest}
        if json:
            answer(json, named | {"patch_bytes": patch, "full_bytes": each.model_bytes})
        step, sizes = "-" if each.step is None else str(each.step), (size(patch), size(each.model_bytes))
        rows.append(
            (str(each.version), step, str(each.line), sizes[0] if patch else "-", sizes[1], digest[:12])
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    if not json:
        table = ("  ".join(map(str.rjust, row, widths)) for row in rows)
        print("\n".join(table) if manifests else f"There is no version in {plain(source.where)} yet.")


def export(
    version: _Version,
    output: Annotated[Path, Option("DIR", "A new or empty folder.", flags=("--output", "-o"))],
    where: Where,
    json: Json = False,
) -> None:
    """Write a version as a model folder, from a trainer's home or a mirror."""
    from pulse_p2p.checkpoints.export import check_destination

    start_logging()
    check_destination(folder := output.expanduser())
    near = next(path for path in folder.absolute().parents if path.exists())
    scratch = folder if folder.exists() else near
    with _source(where, scratch) as source, source.rebuild(version) as rebuilt, Meter() as meter:
        rebuilt.export(folder, partial(meter.show, "Exporting"))
    done = event("exported", version=version, path=str(output))
    answer(json, done, f"Exported version {version} to {plain(output)}")


def rollback(version: _Version, where: RollbackOptions, json: Json = False) -> None:
    """Publish an earlier version's weights as a new version. The trainer may be running."""
    start_logging()
    home = trainers_home(where)
    with (signals := Signals(home.path)).holding(ASKING), _saying_if_interrupted():
        if signals.is_held(TRAINING):
            made = _ask(signals, jsonlib.dumps([version, where.mirror]))
        else:
            from pulse_p2p.nodes.trainer.publisher import parts_of

            with stopped_trainer(home, where) as publisher:
                last = parts_of(publisher).roll_back(version, where.mirror)
                await_peers(publisher, "They will when the trainer next starts.")
            made = {"version": last.version, "step": last.step, "line": last.line}
    words = (
        f"Published the weights of version {version} as version {made['version']}, on line {made['line']}."
    )
    answer(json, event("rolled_back", **made, to=version), words)


@contextmanager
def _saying_if_interrupted() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        log.warning("The rollback may have taken effect. See `pulse versions` before you repeat it.")
        raise


def _ask(signals: Signals, wish: str) -> dict[str, Any]:
    if not (reply := signals.ask(ROLLBACK, wish, TRAINING)):
        raise PulseError("The trainer stopped before it answered. See `pulse versions`, and try again.")
    if "error" in (made := jsonlib.loads(reply)):
        raise PulseError(made["error"])
    return made


@contextmanager
def _source(where: Where, scratch: Path | None = None) -> Iterator["Stored | Mirrored"]:
    """A home that is named comes before the mirror of an invite, which may be left over in a variable."""
    from pulse_p2p.records.invite import Invite

    given = Invite.parse(where.invite) if where.invite else None
    url = where.mirror or (given.mirror if given and not where.home else None)
    if not url:
        from pulse_p2p.store.stored import Gone, Stored

        home = where.folder()
        if not (swarm := home.swarm()) or (given and not where.home and given.swarm != swarm.invite.swarm):
            raise InputError(
                f"{home.path} is not the home of {'that swarm' if given else 'a trainer'}."
                " Name one with --home, or give --mirror and --invite."
            )
        try:
            yield Stored(home.path, swarm.invite.swarm)
        except Gone as error:
            if own := home.last_start().url:
                raise Gone(f"{error} To look in its mirror, add --mirror {plain(own)}") from None
            raise
        return
    if not (invite := given or ((swarm := where.folder().swarm()) and swarm.invite)):
        raise InputError("A mirror is sealed. Give the swarm's --invite, or a --home that is in it.")

    from pulse_p2p.mirror.versions import Mirrored

    with Mirrored(url, invite, scratch) as mirrored:
        yield mirrored
