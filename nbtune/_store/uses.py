"""Notes on which config needs which compiled code, so that a bundle can leave the losers' out.

Code is filed under a digest of its inputs, which does not tell. Beside it, each record has a file
with a line for each use. So does all the code that belongs to no race.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from . import CODE
from .records import fields_of


class Owner(NamedTuple):
    """The config whose winning makes some code necessary: `Address.text` and `Result.id`."""

    address: str
    config: str


PROGRAM = Owner("", "")  # For code that is needed whichever configs win.


class Use(NamedTuple):
    """One build of `kernel`. A launcher's has no `digest`, and needs none."""

    owner: Owner
    kernel: str
    digest: str | None
    not_stored: str | None
    toolchain: dict[str, str]  # What it was compiled by and for.
    files: dict[str, str]  # The one that defines it, if any, with a digest of its text.

    def to_json(self) -> dict[str, object]:
        return self.owner._asdict() | {name: getattr(self, name) for name in self._fields[1:]}

    @classmethod
    def from_json(cls, data: object, place: str) -> Use:
        needed = {"address": str, "config": str, "kernel": str, "toolchain": dict, "files": dict}
        found = fields_of(data, needed | {"digest": str, "not_stored": str}, place, needed)
        owner = Owner(found["address"], found["config"])
        return cls(owner, *(found.get(name) for name in cls._fields[1:]))  # type: ignore[arg-type]


def path_of(root: Path, address: str) -> Path:
    return root / CODE / f"{hashlib.sha256(address.encode()).hexdigest()}.uses"


def note(root: Path, use: Use) -> None:
    """Add a use, unless it is known. A cache that cannot be written gets no code either."""
    path, line = path_of(root, use.owner.address), f"\n{json.dumps(use.to_json())}\n".encode()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "ab+", buffering=0) as file:
            file.seek(0)
            if line not in file.readall():
                file.write(line)  # One write, so that the lines of two processes do not mix.


def noted(root: Path, address: str) -> Iterator[Use]:
    """The uses by any config of one record, less any that a full disk cut short."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        for line in filter(None, path_of(root, address).read_bytes().splitlines()):
            with contextlib.suppress(ValueError):
                yield Use.from_json(json.loads(line), "a use")


class _Caller(threading.local):
    """Whose are the kernels with one config that this thread launches.

    They show themselves only at their first launch, so each gives a function that undoes it.
    """

    owner: Owner | None = PROGRAM
    undo: list[Callable[[], None]]


caller = _Caller()


@contextlib.contextmanager
def on_behalf_of(owner: Owner | None) -> Iterator[list[Callable[[], None]]]:
    """Run launchers' configs that may lose. With None, what they launch is not noted at all.

    The list that it gives is left empty unless they launch something that a race does not note.
    """
    before = dict(vars(caller))
    undo: list[Callable[[], None]] = []
    caller.owner, caller.undo = owner, undo
    try:
        yield undo
    finally:
        vars(caller).clear()
        vars(caller).update(before)
        for each in undo:
            each()
