"""Text for people: sizes, and strings from elsewhere made safe to print."""


def plain(text: object, limit: int = 500) -> str:
    """One line without control characters, so that it cannot move a cursor or forge a log line."""
    line = "".join(c if c.isprintable() else " " if c.isspace() else "?" for c in str(text)[: limit + 1])
    return line if len(line) <= limit else line[: limit - 3] + "..."


def size(count: float) -> str:
    """A byte count in decimal units."""
    if count < 1000:
        return f"{count:.0f} B"
    for unit in ("kB", "MB", "GB", "TB"):
        count /= 1000
        if count < 999.5 or unit == "TB":
            break
    return f"{count:.{2 if count < 10 else 1 if count < 100 else 0}f} {unit}"
