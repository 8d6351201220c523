"""The rule for all that the API takes: a field is followed, means nothing here, or is refused by name."""

from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from pulse_p2p.errors import InputError
from pulse_p2p.limits import MAX_BODY_ITEMS, MAX_FIELDS, MAX_ROWS
from pulse_p2p.text import plain

T = TypeVar("T")
List = Annotated[list[T], Field(fail_fast=True)]  # an error for each of a million items would take gigabytes


class Fields(BaseModel):
    """A field that is null counts as absent."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    harmless: ClassVar[frozenset[str]] = frozenset()  # no value of these changes a result
    off: ClassVar[dict[str, object]] = {}  # unsupported, but clients send them with these neutral values

    @model_validator(mode="before")
    @classmethod
    def _drop_what_means_nothing(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if len(given) > MAX_FIELDS:
            raise ValueError(f"An object may have {MAX_FIELDS} fields at most")
        return {
            key: value
            for key, value in given.items()
            if not (value is None or key in cls.harmless or value == cls.off.get(key))
        }


def check_size(body: bytearray) -> None:
    """Before it is parsed, which takes some 100 bytes for each list, object and string."""
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    if (count := unescaped.count(b'"') // 2) <= MAX_BODY_ITEMS:
        outside = b"".join(unescaped.split(b'"')[::2])
        count += outside.count(b"[") + outside.count(b"{")
    if count > MAX_BODY_ITEMS:
        raise InputError(
            f"A request may have {MAX_BODY_ITEMS:,} lists, objects and strings at most, and"
            f" {MAX_ROWS} choices over all its prompts. Split it up."
        )


def refusal(error: ValidationError) -> InputError:
    errors = error.errors()
    # A field that takes several types has an error for each. The one for the type that was given says most.
    first = min(
        errors,
        key=lambda e: (e["loc"][:1] != errors[0]["loc"][:1], e["type"].endswith("_type"), len(e["loc"]) < 3),
    )
    is_unknown = first["type"] == "extra_forbidden"
    problem = "This field is not supported" if is_unknown else first["msg"].removeprefix("Value error, ")
    # Among the names, pydantic lists the type that it tried.
    steps = [step for step in first["loc"] if not ("[" in str(step) or step in ("str", "constrained-str"))]
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).lstrip(".")
    return InputError(f"{plain(path, 120) or 'The request'}: {problem}.")
