"""Which records a command is about."""

from __future__ import annotations

from collections.abc import Iterable

from .._settings import current_settings
from .._store.records import Record
from .._store.store import Store, matches


def cache() -> Store:
    return Store(current_settings().cache_dir)


def matching(records: Iterable[Record], pattern: str | None) -> list[Record]:
    return [r for r in records if pattern is None or matches(r.address.kernel, pattern)]


def nothing_found(records: Iterable[Record], pattern: str | None, place: object) -> str:
    """Why a selection is empty, with the names that may have been meant."""
    import difflib

    names = sorted({record.address.kernel for record in records})
    if pattern is None or not names:
        return f"no results in {place}"
    near = [name for name in names if pattern.lower() in name.lower()]
    if near := near[:5] or difflib.get_close_matches(pattern, names):
        return f"no kernel matches {pattern!r}; did you mean {' or '.join(map(repr, near))}?"
    return f"no kernel matches {pattern!r}; `nbtune list` shows their names"
