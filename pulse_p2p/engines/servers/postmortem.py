"""Picks the cause of an engine's end out of its log.

A log has three kinds of error. Some are harmless, such as an optional module that does not import, and the
engine carries on. One is the cause. The rest are its echoes, as each process reports that another has failed.
So the cause is the last error that is not an echo, unless the engine went on with its work after it.
"""

import re

_ERROR = re.compile(r"\b\w*(Error|Exception|error|ERROR): (?!Traceback)")
_PREFIX = re.compile(r"(\(\S+ pid=\d+\) |\[rank\d+\]: )*(?P<level>ERROR \S+ \S+ \[\S+\]( |$))?")
_ECHO = re.compile(
    r"root cause|stack trace|EngineDeadError|(died|exited) (during|unexpectedly)|by peer|Broken pipe|EOFError"
)
_VALIDATION = re.compile(r"\d+ validation errors? for ")  # pydantic gives the reason on the next lines
_VALIDATION_END = re.compile(r" \[type=.*")
_CARRIED_ON = 8  # ordinary lines; an engine that is going down prints fewer between two errors
_MOST_CHARS = 1000


class Postmortem:
    def __init__(self) -> None:
        self.cause = ""
        self._ordinary = 0
        self._is_continued = self._is_ignored = False

    def read(self, line: str) -> None:
        prefix = _PREFIX.match(line)
        assert prefix is not None
        text = line[prefix.end() :]
        error = None if text[:1].isspace() or "WARNING" in line else _ERROR.search(text)
        if self._is_continued and not error:
            text, is_last = _VALIDATION_END.subn("", text.strip())
            self.cause += f": {text.removeprefix('Value error, ')}"
            self._is_continued = not is_last and len(self.cause) < _MOST_CHARS
        elif text.startswith("Exception ignored"):  # what Python cannot raise, mostly while it exits
            self._is_ignored = True
        elif error:
            if not (self._is_ignored or (self.cause and _ECHO.search(text))):
                self.cause, self._is_continued = text[error.start() :], bool(_VALIDATION.search(text))
            self._ordinary, self._is_ignored = 0, False
        elif not (prefix["level"] or text[:1].isspace()):
            self._ordinary += 1
            if self._ordinary >= _CARRIED_ON:
                self.cause = ""
