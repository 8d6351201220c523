"""How an option is defined: as one field of a frozen group, from which its keyword and its flag are made.

`pulse --help` imports the groups, so they import nothing slow.
"""

import difflib
import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import wraps
from typing import Annotated, Any, Concatenate, ParamSpec, TypeVar, get_args, get_origin

from pulse_p2p.errors import InputError
from pulse_p2p.text import plain

P = ParamSpec("P")
S = TypeVar("S")
G = TypeVar("G")
R = TypeVar("R")

Many = Iterable[str] | str  # the type of an option that may be repeated


@dataclass(frozen=True, eq=False)
class Option:
    """Marks a field that is also a flag, a `PULSE_` variable and a config key. The rest are for Python."""

    metavar: str | None  # one like `a|b` gives the words that a shell completes
    help: str
    check: Callable[[Any, str], object] | None = None  # gets a value other than None, and the flag
    least: float | None = None
    most: float | None = None
    flags: tuple[str, ...] = ()  # if not just the field's name

    def flag(self, name: str) -> str:
        return self.flags[0] if self.flags else "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Group:
    """Holds what the user gave, once that has been checked. Rules between fields extend `__post_init__`."""

    def __post_init__(self) -> None:
        for name, kind, option in options_of(type(self)):
            if (value := getattr(self, name)) is None:
                continue
            if kind == Many:  # it may be an iterator, which the check would use up
                object.__setattr__(self, name, value := (value,) if isinstance(value, str) else tuple(value))
            if option.least is not None:
                _check_range(value, kind, option.flag(name), option.least, option.most)
            if option.check:
                option.check(value, option.flag(name))


def options_of(group: Any) -> Iterator[tuple[str, Any, Option]]:
    """Each one's name, type and definition, with a group's own before those that it inherits."""
    for owner in group.__mro__:
        for name, annotation in inspect.get_annotations(owner).items():
            if get_origin(annotation) is Annotated:
                kind, option = get_args(annotation)
                yield name, kind, option


def takes(group: Callable[P, G]) -> Callable[[Callable[[S, G], R]], Callable[Concatenate[S, P], R]]:
    """Callers give the method the group's fields, and it gets the group. `help` shows those fields."""
    fields = [
        each.replace(
            annotation=get_args(kind)[0] if get_origin(kind := each.annotation) is Annotated else kind
        )
        for each in inspect.signature(group).parameters.values()
    ]
    names = [each.name for each in fields]

    def decorate(method: Callable[[S, G], R]) -> Callable[Concatenate[S, P], R]:
        @wraps(method)
        def call(self: S, /, *given: P.args, **named: P.kwargs) -> R:
            if unknown := next((name for name in named if name not in names), None):
                close = difflib.get_close_matches(unknown, names, n=1)
                hint = f"Did you mean '{close[0]}'?" if close else f"It takes {', '.join(names)}."
                raise TypeError(
                    f"{method.__qualname__.removesuffix('.__init__')} takes no '{unknown}'. {hint}"
                )
            return method(self, group(*given, **named))

        own = inspect.signature(method)
        vars(call)["__signature__"] = own.replace(parameters=[own.parameters["self"], *fields])
        lines = [f"{name}: {option.help}" for name, _, option in options_of(group)]
        call.__doc__ = method.__doc__ or "\n".join(lines)
        return call

    return decorate


def above_zero(value: object, name: str) -> None:
    if not (isinstance(value, int | float) and value > 0):
        raise InputError(f"{name} must be a number above 0, not {plain(repr(value), 40)}.")


def _check_range(value: Any, kind: Any, flag: str, least: float, most: float | None) -> None:
    is_whole = float not in (kind, *get_args(kind))
    is_number = isinstance(value, numbers.Integral if is_whole else numbers.Real)
    if not (is_number and least <= value < math.inf and (most is None or value <= most)):
        span = f"from {least:,} {'up' if most is None else f'to {most:,}'}"
        raise InputError(
            f"{flag} must be a {'whole ' * is_whole}number {span}, not {plain(repr(value), 40)}."
        )
