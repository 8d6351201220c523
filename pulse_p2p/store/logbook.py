"""What each of a home's runs has cost and yielded."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pulse_p2p.limits import MAX_MEMBERS
from pulse_p2p.records import figures
from pulse_p2p.records.figures import Counts
from pulse_p2p.store.database import Database


@dataclass(frozen=True)
class LoggedRun:
    number: int
    began: float  # Unix seconds
    ended: float  # when anything was last counted
    first_version: int
    last_version: int
    is_on_grid: bool


class Logbook(Database):
    def runs(self) -> list[LoggedRun]:
        with self._open() as database:
            return [LoggedRun(*row) for row in database.execute("SELECT * FROM runs ORDER BY number")]

    def counts(self, run: int) -> Counts:
        found = figures.counts()
        with self._open() as database:
            rows = database.execute("SELECT volunteer, name, value FROM counts WHERE run = ?", [run])
            found.update(((peer, name), value) for peer, name, value in rows)
        return found

    def lately(self) -> dict[str, Any] | None:
        """As the trainer last wrote it."""
        with self._open() as database:
            return next((json.loads(text) for (text,) in database.execute("SELECT json FROM lately")), None)

    def add(self, run: LoggedRun, counts: Mapping[tuple[str, str], float], lately: object) -> None:
        """A run keeps the beginning that it was first stored with, and ends with its last count."""
        with self._open() as database:
            if counts:
                database.execute(
                    "INSERT INTO runs VALUES (?1, ?2, ?3, ?4, ?5, ?6)"
                    " ON CONFLICT (number) DO UPDATE SET (ended, last_version, is_on_grid) = (?3, ?5, ?6)",
                    [*vars(run).values()],
                )
            database.executemany(
                "INSERT INTO counts VALUES (?1, ?2, ?3, ?4)"
                " ON CONFLICT (run, volunteer, name) DO UPDATE SET value = value + ?4",
                ((run.number, *key, value) for key, value in counts.items()),
            )
            database.execute("REPLACE INTO lately VALUES (1, ?)", [json.dumps(lately)])

    def trim(self, run: int) -> None:
        """Identities cost nothing. Beyond the most, those that gave least stay in the run's totals only."""
        with self._open() as database:
            surplus = database.execute(
                "SELECT run, volunteer FROM counts WHERE run = ? AND volunteer != '' GROUP BY volunteer"
                " ORDER BY total(value * (name = ?)) DESC LIMIT -1 OFFSET ?",
                [run, figures.TOKENS, MAX_MEMBERS],
            ).fetchall()
            database.executemany(
                "INSERT INTO counts SELECT run, '', name, value FROM counts WHERE run = ? AND volunteer = ?"
                " ON CONFLICT (run, volunteer, name) DO UPDATE SET value = value + excluded.value",
                surplus,
            )
            database.executemany("DELETE FROM counts WHERE run = ? AND volunteer = ?", surplus)
