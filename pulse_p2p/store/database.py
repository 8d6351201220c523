"""The trainer's SQLite file, which commands can read and change beside a running trainer."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from pulse_p2p.errors import HomeError

FORMAT = 2  # format 1 had the first table alone

_TABLES = f"""
    BEGIN IMMEDIATE;
    CREATE TABLE IF NOT EXISTS volunteers (
        id TEXT PRIMARY KEY, name TEXT DEFAULT '', tokens INTEGER DEFAULT 0, rollouts INTEGER DEFAULT 0,
        audits INTEGER DEFAULT 0, withheld INTEGER DEFAULT 0, last_contact REAL,
        approved INTEGER DEFAULT 0, banned TEXT
    );
    CREATE TABLE IF NOT EXISTS runs (
        number INTEGER PRIMARY KEY, began REAL, ended REAL, first_version INTEGER, last_version INTEGER,
        is_on_grid INTEGER
    );
    CREATE TABLE IF NOT EXISTS counts (
        run INTEGER, volunteer TEXT, name TEXT, value REAL, PRIMARY KEY (run, volunteer, name)
    ) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS lately (id INTEGER PRIMARY KEY, json TEXT);
    PRAGMA user_version = {FORMAT};
    COMMIT;
"""


class Database:
    """Each call is one transaction, from any thread or process."""

    def __init__(self, home: Path) -> None:
        self.path = home / "volunteers.sqlite"

    def copy_to(self, other: "Database") -> None:
        with self._open() as own, other._open() as theirs:
            own.backup(theirs)

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self.path, timeout=10)) as database, database:
                (found,) = database.execute("PRAGMA user_version").fetchone()
                if found > FORMAT:
                    raise HomeError(f"{self.path} is from a later release. Upgrade pulse-p2p.")
                if found < FORMAT:
                    database.executescript(_TABLES)
                yield database
        except sqlite3.Error as error:
            raise HomeError(
                f"{self.path}, which holds the volunteers' totals and bans, cannot be used: {error}."
                " See that its folder can be written, or restore it."
            ) from None
