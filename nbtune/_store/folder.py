"""The cache folder's layout, and what happens when it cannot be used."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

from .._errors import CacheWarning, warn

# nbtune keeps to these subfolders and these file names, so the cache folder may be shared.
RESULTS, CODE, LOCKS = "nbtune-results", "nbtune-code", "nbtune-locks"
_OWN_FILES = {
    RESULTS: re.compile(r"cache\.db(\.[0-9a-f]{8})?(-journal|-wal|-shm)?"),
    CODE: re.compile(r"[0-9a-f]{64}\.bin(\.[0-9a-f]+)?|secret-\d+(\.[0-9a-f]+)?"),
    LOCKS: re.compile(r"[0-9a-f]{32}\.lock"),
}

_warned: dict[Path, object] = {}


def own_files(root: Path, part: str) -> list[Path]:
    """nbtune's own files in one subfolder."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        named = (path for path in (root / part).iterdir() if _OWN_FILES[part].fullmatch(path.name))
        return [path for path in named if not path.is_dir()]
    return []


def compiled_code(root: Path) -> dict[Path, os.stat_result]:
    """The files of compiled code, each with its size and dates."""
    found = {}
    for path in own_files(root, CODE):
        if ".bin" in path.suffixes:
            with contextlib.suppress(FileNotFoundError):
                found[path] = path.lstat()
    return found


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


def forget_trouble(root: Path) -> None:
    """Let the folder be warned about again."""
    _warned.pop(root, None)
