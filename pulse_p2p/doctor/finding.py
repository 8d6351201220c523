"""What a check has found."""

from dataclasses import dataclass

OK, SKIP = "ok", "skip"
WARN = "warn"  # a node runs, but less well
FAIL = "fail"


@dataclass(frozen=True)
class Finding:
    check: str
    verdict: str
    text: str
    remedy: str | None = None
