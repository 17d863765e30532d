"""A sharedpq destination that writes JSON events into a SQLite table, each of them once."""

import asyncio
import contextlib
import sqlite3
from pathlib import Path

from sharedpq import Event, plugin

SCHEMA = """
CREATE TABLE IF NOT EXISTS events (
    id TEXT PRIMARY KEY,
    time REAL NOT NULL,
    data TEXT NOT NULL CHECK (json_valid(data))
)
"""
# After a crash some events come again, with the ids that they had. The primary key keeps those out.
INSERT = "INSERT INTO events VALUES (?, ?, ?) ON CONFLICT (id) DO NOTHING"


class Table(plugin.Destination):
    def __init__(self, path: Path, busy_seconds: float = 5.0) -> None:
        self._path, self._busy_seconds = path, busy_seconds

    async def send(self, events: list[Event]) -> None:
        try:
            await asyncio.to_thread(self._insert, events)  # sqlite3 blocks, and this runs on the node's event loop.
        except (sqlite3.IntegrityError, UnicodeDecodeError):
            # Any other error, such as a locked or a full database, is not the events' fault, and is retried.
            raise plugin.Refused("the event is not JSON") from None

    def _insert(self, events: list[Event]) -> None:
        """One transaction holds them all. Each call has its own connection, since several may run at once."""
        with contextlib.closing(sqlite3.connect(self._path, self._busy_seconds)) as database, database:
            database.execute(SCHEMA)
            database.executemany(INSERT, ((event.id, event.time, event.data.decode()) for event in events))
