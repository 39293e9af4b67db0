"""Rows of text in a diskcache database. Only this file knows diskcache's insides.

Writes are diskcache's `transact`, `set` and `delete`. Two things go past its public API, because
opening a `Cache` on a folder commits some thirty times, waits a minute for a lock, expands `$NAME`
in the path, and obeys whatever the database's settings table holds:

- Reading is one SELECT on its table. So it creates nothing, works on a read-only disk, cannot
  unpickle, and finds one kernel's keys by the index, where `iterkeys` would walk them all.
- A `Cache` is handed a connection of ours, in place of its `_con`.

No connection outlives the operation that opened it, and a fork waits for that to end.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import diskcache

from .._threads import no_fork

BUSY_SECONDS = 10.0
_RAW = 1  # diskcache's flag for a value that stands in its row as it is.
_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR", "SQLITE_CONSTRAINT")


@contextlib.contextmanager
def connect(path: Path, *, create: bool = False) -> Iterator[sqlite3.Connection]:
    # `rw` creates nothing, lets SQLite undo a killed writer's half transaction, and falls back to
    # read-only by itself.
    uri = f"{path.absolute().as_uri()}?mode={'rwc' if create else 'rw'}"
    # SQLite tracks its locks in the process's memory. A child forked while another thread held one
    # would find the database locked for the rest of its life.
    with (
        no_fork,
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
) -> Iterator[tuple[object, object]]:
    """Keys and their values. The value of a pickled row, or of one kept in a file, is None."""
    query = f"SELECT key, CASE mode WHEN {_RAW} THEN value END FROM Cache WHERE {condition}"
    return connection.execute(query, values) if _has_table(connection) else iter(())


def _has_table(connection: sqlite3.Connection) -> bool:
    """False while the database's first writer is still at work, or if it died."""
    return bool(connection.execute("PRAGMA table_info(Cache)").fetchall())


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
def transaction(path: Path) -> Iterator[diskcache.Cache]:
    """A cache whose changes are kept, all at once, if the block ends normally."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        connect(path, create=True) as connection,
        contextlib.closing(sqlite3.connect(":memory:", isolation_level=None)) as scratch,
    ):
        import diskcache  # Here, so that no fork falls in the middle of the import.

        # A rollback journal and no memory map are safe on network file systems; WAL is not.
        connection.execute("PRAGMA journal_mode = truncate")
        connection.execute("PRAGMA mmap_size = 0")
        try:
            if not _has_table(connection):  # Opening a cache makes the tables.
                connection.execute("PRAGMA auto_vacuum = full")
                connection.execute("BEGIN IMMEDIATE")
                _cache_class()(connection)
                connection.execute("COMMIT")
            cache = _cache_class()(scratch)  # Opened here, it reads and writes no stored setting.
            cache._con = connection
        except (TypeError, ValueError, AttributeError):
            raise sqlite3.DatabaseError("the database's settings are damaged") from None
        try:
            with cache.transact():
                yield cache
        except ValueError as error:  # Such as two rows for one key, which diskcache cannot unpack.
            raise sqlite3.DatabaseError(f"the database is damaged: {error}") from None
        except (diskcache.Timeout, sqlite3.Error) as error:
            # diskcache calls any failure to begin a timeout, and hides others behind its rollback.
            raise (
                error.__context__ if isinstance(error.__context__, sqlite3.Error) else error
            ) from None


@functools.cache
def _cache_class() -> type[diskcache.Cache]:
    import diskcache  # It takes 24 ms, which reading is spared.

    if not isinstance(vars(diskcache.Cache).get("_con"), property):
        raise ImportError(f"nbtune needs diskcache 5.6, not {diskcache.__version__}")

    class TextDisk(diskcache.Disk):
        """Keeps text in the database's own rows, and never pickles or follows a file name."""

        def store(self, value: str, read: bool, key: object = None) -> tuple[int, int, None, str]:
            return 0, _RAW, None, value

        def fetch(self, mode: int, filename: object, value: object, read: bool) -> object:
            return value if mode == _RAW else None

        def remove(self, file_path: str) -> None:
            """No row of ours has a file, and a planted row must not delete one."""

    class ConnectedCache(diskcache.Cache):
        """A cache that never evicts, on a connection that is already open."""

        _con: sqlite3.Connection | None = None

        def __init__(self, connection: sqlite3.Connection) -> None:
            self._con = connection
            names = ("auto_vacuum", "journal_mode", "synchronous")
            pragmas = {
                f"sqlite_{n}": connection.execute(f"PRAGMA {n}").fetchone()[0] for n in names
            }
            super().__init__(
                os.sep,
                disk=TextDisk,
                eviction_policy="none",
                cull_limit=0,
                sqlite_mmap_size=0,
                **pragmas,
            )

    return ConnectedCache
