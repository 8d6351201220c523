"""The user's --engine-args, read as far as the node has to understand them."""

import shlex
from dataclasses import dataclass

from pulse_p2p.errors import InputError


@dataclass(frozen=True)
class Arguments:
    words: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Arguments":
        try:
            return cls(tuple(shlex.split(text)))
        except ValueError as error:
            raise InputError(f"--engine-args cannot be read: {str(error).lower()}.") from None

    def value(self, *flags: str) -> str | None:
        """Of the last of these that is given, in any spelling that the engines take.

        Both take the start of a flag for the whole, and vLLM also takes `--a_b` and `--a-b.key`.
        """
        found = None
        for word, following in zip(self.words, (*self.words[1:], ""), strict=False):
            name, equals, value = word.partition("=")
            name = name.partition(".")[0].replace("_", "-")
            is_long = name.startswith("--") and len(name) > len("--")
            if name in flags or (is_long and any(flag.startswith(name) for flag in flags)):
                found = value if equals else following
        return found

    def has(self, *flags: str) -> bool:
        return self.value(*flags) is not None

    def number(self, *flags: str, default: float) -> float:
        try:
            return default if (value := self.value(*flags)) is None else float(value)
        except ValueError:
            raise InputError(f"In --engine-args, {flags[0]} needs a number.") from None

    def unless_given(self, flag: str, value: object) -> list[str]:
        return [] if self.has(flag) else [flag, str(value)]
