"""How an option is defined: as one field of a frozen group, from which its keyword and its flag are made.

`pulse --help` imports the groups, so they import nothing slow.
"""

import difflib
import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import wraps
from numbers import Integral, Real
from typing import Annotated, Any, Concatenate, ParamSpec, TypeVar, dataclass_transform, get_args, get_origin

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
    help: str  # without one, it is not shown
    check: Callable[[Any], object] | None = None  # of a value other than None; its error follows the flag
    least: float | None = None
    most: float | None = None
    flags: tuple[str, ...] = ()  # if not just the field's name

    def flag(self, name: str) -> str:
        return self.flags[0] if self.flags else "--" + name.replace("_", "-")


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(field,))
class Group:
    """Holds what the user gave, once that has been checked. Rules between fields extend `__post_init__`."""

    def __init_subclass__(cls) -> None:
        dataclass(cls, frozen=True, kw_only=True, eq=False, repr=False)  # a repr would show keys and invites

    def __post_init__(self) -> None:
        for name, kind, option in options_of(type(self)):
            if (value := getattr(self, name)) is None:
                continue
            if kind == Many:  # it may be an iterator, which the check would use up
                object.__setattr__(self, name, value := (value,) if isinstance(value, str) else tuple(value))
            if option.least is not None:
                is_whole = float not in (kind, *get_args(kind))
                check_as(option.flag(name), _within(option.least, option.most, is_whole=is_whole), value)
            if option.check:
                check_as(option.flag(name), option.check, value)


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
        lines = [f"{name}: {option.help}" for name, _, option in options_of(group) if option.help]
        call.__doc__ = method.__doc__ or "\n".join(lines)
        return call

    return decorate


def must_be(words: str, holds: Callable[[Any], object]) -> Callable[[Any], None]:
    def check(value: Any) -> None:
        if not holds(value):
            raise InputError(f"must be {words}, not {plain(repr(value), 40)}.")

    return check


def check_as(name: str, check: Callable[[Any], object], value: object) -> None:
    try:
        check(value)
    except InputError as error:
        raise InputError(f"{name} {error}") from None


def _within(least: float, most: float | None, *, is_whole: bool) -> Callable[[Any], None]:
    kind: Any = Integral if is_whole else Real
    span = "up" if most is None else f"to {most:,}"
    return must_be(
        f"a {'whole ' * is_whole}number from {least:,} {span}",
        lambda value: isinstance(value, kind) and least <= value < math.inf and value <= (most or value),
    )


above_zero = must_be("a number above 0", lambda value: isinstance(value, int | float) and value > 0)
