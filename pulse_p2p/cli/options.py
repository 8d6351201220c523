"""Makes a command's flags from the definitions of its options. Each is also a variable and a config key."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from pulse_p2p.cli.config import load_config
from pulse_p2p.nodes.groups import Group, Many, Option, options_of

InviteText = Annotated[
    str, typer.Argument(metavar="INVITE", envvar="PULSE_INVITE", help="What `pulse publish` printed.")
]
OptionalInvite = Annotated[
    str | None, typer.Argument(metavar="[INVITE]", envvar="PULSE_INVITE", help="The swarm's invite.")
]
Json = Annotated[bool, Option(None, "Print JSON on standard output, one object a line.")]
ExitWhenFinished = Annotated[bool, Option(None, "Exit when the run is over, rather than wait for the next.")]
Rollouts = Annotated[bool, Option(None, "Take prompts from the trainer, as well as from --api.")]

_CONFIG = Option("FILE", "A TOML file of options.")


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """As typer wants it: a parameter that is a group gives way to a flag for each of the group's options."""
    groups, parameters = {}, []
    for each in inspect.signature(command).parameters.values():
        kind, marker = get_args(each.annotation) or (each.annotation, None)
        if isinstance(marker, Option):
            parameters.append(_flag(each.name, kind, marker, each.default))
        elif marker is None and issubclass(kind, Group):
            groups[each.name] = kind
            parameters += [_flag(*option, getattr(kind, option[0])) for option in options_of(kind)]
        else:
            parameters.append(each.replace(kind=each.KEYWORD_ONLY))
    parameters.append(_flag("config", Path, _CONFIG, None, is_eager=True, callback=load_config))

    @wraps(command)
    def run(config: object, **given: Any) -> None:
        for name, group in groups.items():
            values = {key: given.pop(key) for key, _, _ in options_of(group)}
            given[name] = group(**{key: value for key, value in values.items() if value is not None})
        command(**given)

    vars(run)["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


def _flag(name: str, kind: Any, option: Option, default: Any, **more: Any) -> inspect.Parameter:
    """Of the types that Python may give, the command line takes the first below."""
    kinds, flag = get_args(kind) or (kind,), option.flag(name)
    typed: Any = next((each for each in (bool, Path, str, float, int) if each in kinds), str)
    if kind == Many:
        typed, default = list[str], None
    if option.metavar and len(words := option.metavar.split("|")) > 1:
        more["autocompletion"] = lambda: words
    made = typer.Option(
        f"{flag}/--no-{flag[2:]}" if typed is bool and default is not False else flag,
        *option.flags[1:],
        metavar=option.metavar,
        envvar="PULSE_" + flag[2:].replace("-", "_").upper(),
        help=option.help,
        hidden=not option.help,
        min=option.least,
        max=option.most,
        show_default=False,
        **more,
    )
    annotation = Annotated[typed, made]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
