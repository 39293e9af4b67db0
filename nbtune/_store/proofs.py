"""How the first run of each unproven config ended, on each device model.

A proof is a small file beside the compiled code. No export or bundle holds one, so results that
come from elsewhere never vouch for a config.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Callable
from pathlib import Path

from .._config import canonical
from . import CODE, own_files
from .files import replacing
from .records import Address, Result, check_version, fields_of

VERSION = 1
_FIELDS = {"kernel": str, "about": str, "passed": bool, "error": str}
_UNREADABLE = (OSError, ValueError, RecursionError)

_unsaved: dict[Path, tuple[str, Result]] = {}  # Those that only this process has, by their kernels.


def _place(root: Path, address: Address, config: Result) -> tuple[Path, str]:
    """A proof's file, and what it is about. Each version of the format has files of its own."""
    about = canonical([VERSION, address, config.candidate, config.config])
    return root / CODE / f"{hashlib.sha256(about.encode()).hexdigest()}.proof", about


def _read(path: Path) -> dict[str, object]:
    data = json.loads(path.read_bytes())
    check_version(data, VERSION, "a proof")
    return fields_of(data, _FIELDS, "a proof", ["kernel", "about", "passed"])


def crashed(config: Result, error: str) -> Result:
    """The result of a config that took a worker down. It gets no second chance."""
    return config.failed("crash", error, crashes=2)


def load(root: Path, address: Address, config: Result) -> Result | None:
    """`config` itself if it passed, its crash if it did not, and None if there is no telling."""
    path, about = _place(root, address, config)
    if kept := _unsaved.get(path):
        return kept[1]
    with contextlib.suppress(*_UNREADABLE):
        if (proof := _read(path))["about"] == about:
            return config if proof["passed"] else crashed(config, str(proof.get("error", "")))
    return None


def save(root: Path, address: Address, result: Result, on_disk: bool) -> None:
    """Store how a first run ended. If the cache does not take it, this process still remembers."""
    path, about = _place(root, address, result)
    _unsaved[path] = address.kernel, result
    if on_disk:
        proof = {"version": VERSION, "kernel": address.kernel, "about": about}
        proof |= {"passed": result.error is None, "error": result.error}
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path, 0o644) as draft:
                draft.write_text(json.dumps(proof))
            _unsaved.pop(path, None)


def remove(root: Path, is_chosen: Callable[[str], bool]) -> None:
    """Forget the proofs of the kernels whose names are chosen."""
    for path, (kernel, _) in list(_unsaved.items()):
        if is_chosen(kernel):
            _unsaved.pop(path, None)
    for path in own_files(root, CODE):
        with contextlib.suppress(*_UNREADABLE):
            if path.suffix == ".proof" and is_chosen(str(_read(path)["kernel"])):
                path.unlink()
