"""The records under a cache folder."""

from __future__ import annotations

import contextlib
import dataclasses
import fnmatch
import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path

from .._errors import CacheWarning, warn
from .._settings import Settings
from . import CODE, LOCKS, RESULTS, database, own_files, proofs, uses
from .files import replacing
from .locks import Lock
from .records import Address, FormatError, NewerFormat, Record

TROUBLE = (OSError, sqlite3.Error, FormatError)

_unsaved: dict[tuple[Path, str], Record] = {}  # Records that a cache folder did not take.
_warned: dict[Path, object] = {}  # The folders that there has been a warning about.


@dataclasses.dataclass
class Survey:
    """All that can be read from a database, and the first thing found wrong with it."""

    records: list[Record] = dataclasses.field(default_factory=list)
    newer: dict[str, str] = dataclasses.field(default_factory=dict)  # A later release's rows.
    trouble: Exception | None = None

    @property
    def is_damaged(self) -> bool:
        return self.trouble is not None and (
            isinstance(self.trouble, FormatError) or database.is_damage(self.trouble)
        )


class Store:
    """The records under one cache folder. Methods raise `TROUBLE` when the folder is unusable."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.database = root / RESULTS / "cache.db"

    def _rows(self, *query: str) -> list[tuple[object, object]]:
        if not self.database.exists():
            return []
        with database.connect(self.database) as connection:
            return list(database.rows(connection, *query))

    def get(self, address: Address) -> Record | None:
        """The record for `address`. One from a newer release reads as absent."""
        with contextlib.suppress(NewerFormat):
            for row in self._rows("key = ?", address.text):
                return _parse(*row)
        return None

    def records(self, kernel: str | None = None) -> Iterator[Record]:
        """Every readable record, or those of one kernel."""
        prefix = f"[{json.dumps(kernel)},"
        span = () if kernel is None else ("key > ? AND key < ?", prefix, prefix + "\x7f")
        for row in self._rows(*span):
            try:
                yield _parse(*row)
            except NewerFormat:
                continue
            except FormatError as error:
                report_trouble(self.root, error)

    def put(self, *records: Record) -> int:
        """Store `records` all at once, and return how many: a newer release's are not replaced."""
        stored = 0
        if records:
            with database.transaction(self.database) as cache:
                for record in records:
                    if not _is_newer(cache.get(key := record.address.text)):
                        stored += cache.set(key, json.dumps(record.to_json()))
        return stored

    def remove(self, records: Iterable[Record]) -> None:
        if self.database.exists():
            with database.transaction(self.database) as cache:
                for record in records:
                    cache.delete(record.address.text)
                    with contextlib.suppress(OSError):
                        uses.path_of(self.root, record.address.text).unlink()

    def try_writing(self) -> None:
        """Raise what `put` would raise on the database as it is, and change no record."""
        if self.database.exists():
            with database.transaction(self.database) as cache:
                for value in ("inserted", "updated"):
                    cache.set("", value)
                cache.delete("")

    def survey(self) -> Survey:
        """Read and check the whole database. Raises only if another process keeps it locked."""
        found = Survey()
        try:
            if self.database.exists():
                with database.connect(self.database) as connection:
                    for key, value in database.rows(connection):
                        try:
                            found.records.append(_parse(key, value))
                        except NewerFormat:
                            found.newer[str(key)] = str(value)
                        except FormatError as error:
                            found.trouble = found.trouble or error
                    database.verify(connection)
        except TROUBLE as error:
            if database.is_busy(error):
                raise
            found.trouble = error
        return found

    def compiled_code(self) -> dict[Path, os.stat_result]:
        """The files of compiled code, each with its size and dates."""
        found = {}
        for path in own_files(self.root, CODE):
            if ".bin" in path.suffixes:
                with contextlib.suppress(FileNotFoundError):
                    found[path] = path.lstat()
        return found

    def clear(self, pattern: str | None = None, *, dry_run: bool = False) -> list[Record]:
        """Remove and return the records of kernels that match, with their proofs and any damage.

        With no pattern, compiled code and the locks of dead processes go too.
        """
        found = self.survey()
        if found.trouble and not found.is_damaged and pattern is not None:
            raise found.trouble  # The other kernels' records may be fine, but cannot be saved.
        removed: list[Record] = []
        kept: list[Record] = []
        for record in found.records:
            fits = pattern is None or matches(record.address.kernel, pattern)
            (removed if fits else kept).append(record)
        if dry_run:
            return removed
        proofs.remove(self.root, lambda kernel: pattern is None or matches(kernel, pattern))
        if pattern is None:
            self._remove_code_and_locks()  # First: on a full disk, this makes room for the journal.
        if found.trouble or not self._remove_in_place(removed):
            self._rebuild({r.address.text: json.dumps(r.to_json()) for r in kept} | found.newer)
        _warned.pop(self.root, None)
        return removed

    def _remove_code_and_locks(self) -> None:
        for path in own_files(self.root, CODE):
            path.unlink(missing_ok=True)
        for path in own_files(self.root, LOCKS):
            lock = Lock(path)
            lock.try_acquire()
            lock.release()  # Deletes the file, unless a live process holds it.

    def _remove_in_place(self, records: list[Record]) -> bool:
        """Unlike replacing the file, this is safe while other processes write to it."""
        try:
            self.remove(records)
            self.try_writing()
        except sqlite3.Error as error:
            if database.is_busy(error):
                raise
            return False
        return True

    def _rebuild(self, rows: dict[str, str]) -> None:
        """Replace the database by one that holds `rows`. A failure leaves the old one."""
        if not rows:
            for path in own_files(self.root, RESULTS):
                path.unlink(missing_ok=True)
            if self.database.is_dir():
                self.database.rmdir()
            return
        with replacing(self.database, 0o644) as draft:
            try:
                with database.transaction(draft) as cache:
                    for key, value in rows.items():
                        cache.set(key, value)
            finally:
                Path(f"{draft}-journal").unlink(missing_ok=True)
            for path in {*own_files(self.root, RESULTS)} - {draft, self.database}:
                path.unlink(missing_ok=True)  # An old journal would be played into the new file.


def load_record(settings: Settings, address: Address) -> Record | None:
    """The cache's record for `address`. Trouble with the cache is a warning and a miss."""
    root = settings.cache_dir
    if (record := _unsaved.get((root, address.text))) is not None:
        return record
    try:
        return Store(root).get(address)
    except TROUBLE as error:
        report_trouble(root, error)
        return None


def save_record(settings: Settings, record: Record) -> None:
    """Store a record. If the cache does not take it, this process still remembers it."""
    place = settings.cache_dir, record.address.text
    _unsaved[place] = record
    try:
        if Store(settings.cache_dir).put(record):
            _unsaved.pop(place, None)
    except TROUBLE as error:
        report_trouble(settings.cache_dir, error)


def report_trouble(root: Path, error: BaseException) -> None:
    """Warn, once for each folder, that the cache is not working."""
    mine = object()
    if _warned.setdefault(root, mine) is mine:  # One step, so that two threads do not both warn.
        warn(
            f"nbtune cannot use its cache in {root} ({error}). Results are still right, but each "
            f"process may tune again. Run `nbtune clear` to repair it, or set NBTUNE_CACHE_DIR to "
            f"a writable folder.",
            CacheWarning,
        )


def forget_unsaved(pattern: str | None = None) -> None:
    """Drop the records that only this process remembers, for the kernels that match."""
    for place, record in list(_unsaved.items()):
        if pattern is None or matches(record.address.kernel, pattern):
            _unsaved.pop(place, None)


def matches(kernel: str, pattern: str) -> bool:
    """Whether a kernel's whole name fits a pattern, with `*`, `?` and `[]` as in a shell."""
    return kernel == pattern or fnmatch.fnmatchcase(kernel, pattern)


def _parse(key: object, value: object) -> Record:
    if not isinstance(key, str) or not isinstance(value, str):
        raise FormatError("a row is not JSON text")
    try:
        data = json.loads(value)
    except (ValueError, RecursionError):
        raise FormatError("a row is not valid JSON") from None
    record = Record.from_json(data)
    if record.address.text != key:
        raise FormatError("a row is filed under another record's key")
    return record


def _is_newer(value: object) -> bool:
    try:
        _parse("", value)
    except FormatError as error:
        return isinstance(error, NewerFormat)
    return False
