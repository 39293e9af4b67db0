"""Rows of text in a diskcache database.

Writes go through diskcache. Reads are plain SQL on its table, because opening a `Cache` writes to
the database: this way a read creates nothing, works on a read-only disk and has no code path that
unpickles. No connection outlives the operation that opened it, and a fork waits for that to end.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sqlite3
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

BUSY_SECONDS = 10.0
_RAW = 1  # diskcache's flag for a value that stands in its row as it is.
_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR", "SQLITE_CONSTRAINT")

# SQLite tracks its locks in the process's memory. A child forked while another thread held one
# would find the database locked for the rest of its life.
_turn = threading.RLock()
if sys.platform != "win32":
    os.register_at_fork(
        before=_turn.acquire, after_in_parent=_turn.release, after_in_child=_turn.release
    )


@contextlib.contextmanager
def connect(path: Path, *, create: bool = False) -> Iterator[sqlite3.Connection]:
    # `rw` creates nothing, lets SQLite undo a killed writer's half transaction, and falls back to
    # read-only by itself.
    uri = f"{path.absolute().as_uri()}?mode={'rwc' if create else 'rw'}"
    with (
        _turn,
        contextlib.closing(
            sqlite3.connect(uri, timeout=BUSY_SECONDS, isolation_level=None, uri=True)
        ) as connection,
    ):
        connection.text_factory = functools.partial(str, errors="replace")
        try:
            yield connection
        except UnicodeDecodeError:  # From an error message that quotes a damaged schema.
            raise sqlite3.DatabaseError("the database's schema is damaged") from None


def rows(
    connection: sqlite3.Connection, condition: str = "1", *values: str
) -> Iterator[tuple[Any, Any]]:
    """Keys and their values. The value of a pickled row, or of one kept in a file, is None."""
    query = f"SELECT key, CASE mode WHEN {_RAW} THEN value END FROM Cache WHERE {condition}"
    try:
        return connection.execute(query, values)
    except sqlite3.OperationalError as error:
        if "no such table" in str(error):  # Its first writer is still at work, or died.
            return iter(())
        raise


def verify(connection: sqlite3.Connection) -> None:
    """Raise if any page or index is damaged, even one that reading the rows does not touch."""
    (verdict,) = connection.execute("PRAGMA integrity_check(1)").fetchone()
    if verdict != "ok":
        raise sqlite3.DatabaseError("the database is damaged")


def is_busy(error: BaseException) -> bool:
    return getattr(error, "sqlite_errorname", "").startswith(("SQLITE_BUSY", "SQLITE_LOCKED"))


def is_damage(error: BaseException) -> bool:
    """Whether an error is about the file's content, rather than about the disk or a lock."""
    name = getattr(error, "sqlite_errorname", _DAMAGE[0])
    return isinstance(error, sqlite3.DatabaseError) and name.startswith(_DAMAGE)


@contextlib.contextmanager
def transaction(path: Path) -> Iterator[Any]:
    """A `diskcache.Cache` whose changes are kept, all at once, if the block ends normally."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with connect(path, create=True) as connection:
        # A rollback journal and no memory map are safe on network file systems; WAL is not.
        connection.execute("PRAGMA journal_mode = truncate")
        connection.execute("PRAGMA mmap_size = 0")
        if not path.stat().st_size:
            connection.execute("PRAGMA auto_vacuum = full")
        connection.execute("BEGIN IMMEDIATE")
        try:
            cache = _cache_class()(connection)
        except (TypeError, ValueError, AttributeError):
            raise sqlite3.DatabaseError("the database's settings are damaged") from None
        try:
            yield cache
        except ValueError as error:  # Such as two rows for one key, which diskcache cannot unpack.
            raise sqlite3.DatabaseError(f"the database is damaged: {error}") from None
        connection.execute("COMMIT")


@functools.cache
def _cache_class() -> Any:
    import diskcache

    class TextDisk(diskcache.Disk):
        """Keeps text in the database's own rows, and never pickles or follows a file name."""

        def store(self, value: str, read: bool, key: Any = None) -> tuple[Any, ...]:
            return 0, _RAW, None, value

        def fetch(self, mode: int, filename: Any, value: Any, read: bool) -> Any:
            return value if mode == _RAW else None

        def remove(self, file_path: str) -> None:
            """No row of ours has a file, and a planted row must not delete one."""

    ours = {"eviction_policy": "none", "cull_limit": 0}
    ours |= {"sqlite_journal_mode": "truncate", "sqlite_mmap_size": 0}
    settings = diskcache.DEFAULT_SETTINGS | ours

    class Cache(diskcache.Cache):
        """A cache inside one open transaction.

        On a connection of its own, opening one commits a dozen times, waits a minute for a lock,
        expands `$NAME` in the path, and obeys whatever its settings table holds.
        """

        def __init__(self, connection: sqlite3.Connection) -> None:
            self._connection = connection
            super().__init__(os.sep, disk=TextDisk, **settings)
            self._txn_id = threading.get_ident()

        @property
        def _con(self) -> sqlite3.Connection:
            return self._connection

        def reset(self, key: str, value: Any = None, update: bool = True) -> None:
            if key in settings:
                setattr(self, key, settings[key])

    return Cache
