"""Records in a diskcache database.

Writes go through diskcache. Reads are plain SQL on its table, because opening a `Cache` writes to
the database: this way a read creates nothing, works on a read-only disk and has no code path that
unpickles. No connection outlives the operation that opened it, so none crosses a fork.
"""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import json
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from . import folder
from .records import Address, FormatError, NewerFormat, Record

_BUSY_SECONDS = 10
_RAW = 1  # diskcache's flag for a value that stands in its row as it is.
TROUBLE = (OSError, sqlite3.Error, FormatError)


class Store:
    """The records under one cache folder. Methods raise `TROUBLE` when the folder is unusable."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.database = root / folder.RESULTS / "cache.db"

    def _rows(self, condition: str = "1", *values: str) -> list[tuple[Any, Any]]:
        if not self.database.exists():
            return []
        # `rw` creates nothing, lets SQLite undo a killed writer's half transaction, and falls
        # back to read-only by itself.
        uri = f"{self.database.as_uri()}?mode=rw"
        with contextlib.closing(sqlite3.connect(uri, _BUSY_SECONDS, uri=True)) as connection:
            connection.text_factory = functools.partial(str, errors="replace")
            try:
                return connection.execute(
                    f"SELECT key, CASE mode WHEN {_RAW} THEN value END FROM Cache WHERE {condition}",
                    values,
                ).fetchall()
            except sqlite3.OperationalError as error:
                if "no such table" in str(error):  # Its first writer is still at work, or died.
                    return []
                raise

    def get(self, address: Address) -> Record | None:
        """The record for `address`. One from a newer release reads as absent."""
        with contextlib.suppress(NewerFormat):
            for row in self._rows("key = ?", address.text):
                return _parse(*row)
        return None

    def records(self, kernel: str | None = None) -> Iterator[Record]:
        """Every readable record, or those of one kernel."""
        prefix = f"[{json.dumps(kernel)},"
        span = ("key > ? AND key < ?", prefix, prefix + "\x7f") if kernel else ()
        for row in self._rows(*span):
            try:
                yield _parse(*row)
            except NewerFormat:
                continue
            except FormatError as error:
                folder.report_trouble(self.root, error)

    def put(self, *records: Record) -> None:
        """Store all of `records` or none. A newer release's record is not replaced."""
        with self._writing() as cache:
            for record in records:
                if not _is_newer(cache.get(record.address.text)):
                    cache.set(record.address.text, json.dumps(record.to_json()))

    def remove(self, records: Iterable[Record]) -> None:
        self._remove_keys([record.address.text for record in records])

    def _remove_keys(self, keys: list[Any]) -> None:
        if keys:
            uri = f"{self.database.as_uri()}?mode=rw"
            with contextlib.closing(sqlite3.connect(uri, _BUSY_SECONDS, uri=True)) as connection:
                connection.executemany("DELETE FROM Cache WHERE key = ?", [(k,) for k in keys])
                connection.commit()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[Any]:
        import diskcache

        try:
            cache = _open(self.database.parent)
            try:
                with cache.transact():
                    yield cache
            finally:
                cache.close()
        except diskcache.Timeout:
            raise sqlite3.OperationalError("the database is locked") from None
        except (TypeError, ValueError, AttributeError) as error:  # From its settings table.
            raise FormatError(f"the database is damaged: {error}") from None

    def clear(self, pattern: str | None = None, *, dry_run: bool = False) -> list[Record]:
        """Remove and return the records of kernels that match, along with any damage."""
        removed, keys, keep_file = [], [], False
        try:
            for key, value in self._rows():
                try:
                    record = _parse(key, value)
                except NewerFormat:
                    keep_file = True
                except FormatError:
                    keys.append(key)
                else:
                    if pattern is None or matches(record.address.kernel, pattern):
                        removed.append(record)
                        keys.append(key)
                    else:
                        keep_file = True
        except sqlite3.Error as error:
            if "locked" in str(error):
                raise
        if not dry_run:
            if keep_file:
                self._remove_keys(keys)
            parts = [folder.RESULTS] * (not keep_file) + [folder.CODE] * (pattern is None)
            for part in parts:
                for path in folder.own_files(self.root, part):
                    path.unlink(missing_ok=True)
            folder.forget_trouble(self.root)
        return removed


def matches(kernel: str, pattern: str) -> bool:
    """Whether a kernel's name fits a pattern: its whole name, with `*`, `?` and `[]` as in a shell."""
    return kernel == pattern or fnmatch.fnmatchcase(kernel, pattern)


def _parse(key: Any, value: Any) -> Record:
    if not isinstance(value, str):
        raise FormatError("a row is not JSON text")
    try:
        record = Record.from_json(json.loads(value))
    except (json.JSONDecodeError, RecursionError):
        raise FormatError("a row is not valid JSON") from None
    if record.address.text != key:
        raise FormatError("a row is filed under another record's key")
    return record


def _is_newer(value: Any) -> bool:
    try:
        _parse(None, value)
    except FormatError as error:
        return isinstance(error, NewerFormat)
    return False


def _open(directory: Path) -> Any:
    import diskcache

    class TextDisk(diskcache.Disk):
        """Keeps text in the database's own rows, and never pickles or follows a file name."""

        def store(self, value: str, read: bool, key: Any = None) -> tuple[Any, ...]:
            return 0, _RAW, None, value

        def fetch(self, mode: int, filename: Any, value: Any, read: bool) -> Any:
            return value if mode == _RAW else None

        def remove(self, file_path: str) -> None:
            """No row of ours has a file, and a planted row must not delete one."""

    # A rollback journal and no memory map are safe on network file systems; WAL is not.
    return diskcache.Cache(
        str(directory),
        timeout=_BUSY_SECONDS,
        disk=TextDisk,
        eviction_policy="none",
        cull_limit=0,
        sqlite_journal_mode="truncate",
        sqlite_mmap_size=0,
    )
