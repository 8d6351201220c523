"""Frozen dataclasses to msgpack and back, checked once at the edge.

A record is an array of its fields in order. Its annotations are its schema: `int` means 0 to 2^63 - 1, and
`Annotated[..., Length(...)]` bounds a string, bytes or tuple. A reader fills in missing fields that have
defaults, which lets it read what earlier releases stored. Where a stored signature covers a record that is
packed again, a field that was added is made with `appended`, and is left out while it has its default.

msgspec does not fit here. It writes dataclasses as maps, which are other bytes than the released formats. Its
own Structs would replace every dataclass, some of which are public.
"""

import dataclasses
import functools
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Generic, TypeVar

import msgpack

from pulse_p2p.errors import Malformed, NewerFormat
from pulse_p2p.limits import MAX_BLOCKS

# Raised whenever anything that nodes send each other changes. What is stored has a `FORMAT` of its own.
PROTOCOL = 2

T = TypeVar("T")
_Check = Callable[[Any], Any]
_fields_of: Callable[[Any], Any] = functools.cache(dataclasses.fields)


@dataclass(frozen=True)
class Length:
    most: int
    least: int = 0


@dataclass(frozen=True)
class Array:
    """A flat numpy array, which is sent as its bytes. Light commands start faster without importing numpy."""

    itemsize: int
    from_bytes: Callable[[bytes], Any]

    def read(self, value: Any) -> Any:
        if len(_check_type(bytes, value)) % self.itemsize:
            raise Malformed("a list of numbers is cut short")
        return self.from_bytes(value)


Hash = Annotated[bytes, Length(32, 32)]


def appended(default: T) -> T:
    return dataclasses.field(default=default, metadata={"appended": True})


def pack(record: object) -> bytes:
    return msgpack.packb(record, default=_fields)


def unpack(kind: type[T], raw: bytes, *, format: int | None = None, oldest: int | None = None) -> T:
    """Parses one record. With `format`, its first field must be that version, or from `oldest` to it."""
    value = parse(raw)
    if format is not None and type(value) is tuple and value and type(value[0]) is int:
        check_format(kind.__name__, value[0], min(max(value[0], oldest or format), format))
    return convert(kind, value)


def check_format(what: str, found: int, known: int) -> None:
    if found > known:
        raise NewerFormat(f"{what} has format {found}, and this release reads {known}; upgrade pulse-p2p")
    if found != known:
        raise Malformed(f"{what} has the unknown format {found}")


def other_protocol(theirs: int) -> str:
    remedy = "upgrade pulse-p2p" if theirs > PROTOCOL else "it must upgrade pulse-p2p"
    return f"it speaks protocol {theirs}, and this release speaks {PROTOCOL}; {remedy}"


def parse(raw: bytes) -> object:
    """Plain msgpack values, not yet checked against a schema."""
    try:
        return msgpack.unpackb(
            raw, use_list=False, max_array_len=min(len(raw), MAX_BLOCKS), max_map_len=0, max_ext_len=0
        )
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise Malformed(f"not a record: {error or type(error).__name__}") from None


def convert(kind: type[T], value: object) -> T:
    return _checker(typing.cast(Any, kind))(value)


class Messages(Generic[T]):
    """A family of records that share a stream. Each is sent as `[its place in the family, its fields]`."""

    def __init__(self, *kinds: type[T]) -> None:
        self._kinds = kinds

    def encode(self, message: T) -> bytes:
        return pack((self._kinds.index(type(message)), message))

    def decode(self, frame: bytes) -> T:
        match parse(frame):
            case (int(number), fields) if 0 <= number < len(self._kinds):
                return convert(self._kinds[number], fields)
        raise Malformed("a frame is not a message")


def _fields(record: Any) -> list[object] | bytes:
    if getattr(record, "ndim", 0):  # a numpy array, and not one of its numbers
        return record.tobytes()
    fields = _fields_of(type(record))
    values = [getattr(record, field.name) for field in fields]
    while values and (last := fields[len(values) - 1]).metadata and values[-1] == last.default:
        values.pop()
    return values


@functools.cache
def _checker(kind: Any) -> _Check:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated and isinstance(arguments[1], Array):
        return arguments[1].read
    if origin is Annotated:
        return functools.partial(_check_length, _checker(arguments[0]), arguments[1])
    if origin in (typing.Union, types.UnionType):
        present = _checker(arguments[0])
        return lambda value: None if value is None else present(value)
    if origin is tuple:
        item = _checker(arguments[0])
        return lambda value: tuple(map(item, _check_type(tuple, value)))
    if dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind, include_extras=True)
        fields = dataclasses.fields(kind)
        required = sum(field.default is dataclasses.MISSING for field in fields)
        return functools.partial(_check_record, kind, [_checker(hints[f.name]) for f in fields], required)
    return functools.partial(_check_type, kind)


def _check_type(kind: Any, value: Any) -> Any:
    if type(value) is not kind:
        raise Malformed(f"expected {kind.__name__}, found {type(value).__name__}")
    if isinstance(value, int) and not 0 <= value < 1 << 63:
        raise Malformed(f"the number {value} is out of range")
    return value


def _check_length(inner: _Check, length: Length, value: Any) -> Any:
    if isinstance(value, str | bytes | tuple) and not length.least <= len(value) <= length.most:
        raise Malformed(f"a length of {len(value)} is outside {length.least} to {length.most}")
    return inner(value)


def _check_record(kind: Any, checks: list[_Check], required: int, value: Any) -> Any:
    if not required <= len(_check_type(tuple, value)) <= len(checks):
        raise Malformed(f"{kind.__name__} cannot have {len(value)} fields")
    return kind(*[check(field) for check, field in zip(checks, value, strict=False)])
