"""What this process remembers between calls."""

from __future__ import annotations

import weakref
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._store.records import Record
    from ._tuned import Tuned

kernels: weakref.WeakSet[Tuned] = weakref.WeakSet()
unsaved: dict[tuple[Path, str], Record] = {}  # Records that a cache folder did not take.


def forget_plans() -> None:
    """Make every kernel look its winners up again, after they have changed."""
    for kernel in list(kernels):
        kernel._forget()


def forget(pattern: str | None = None) -> None:
    """Drop the winners of the kernels that match, so that their next call asks the cache."""
    from ._store.store import matches

    for kernel in list(kernels):
        if pattern is None or matches(kernel.__name__, pattern):
            kernel._forget()
    for place, record in list(unsaved.items()):
        if pattern is None or matches(record.address.kernel, pattern):
            del unsaved[place]
