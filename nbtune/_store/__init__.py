"""What is kept on disk: records of races, compiled code and locks, each in its own subfolder."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path

# nbtune keeps to these subfolders and these file names, so the cache folder may be shared.
RESULTS, CODE, LOCKS = "nbtune-results", "nbtune-code", "nbtune-locks"
_OWN_FILES = {
    RESULTS: re.compile(r"cache\.db(\.[0-9a-f]{8})?(-journal|-wal|-shm)?"),
    CODE: re.compile(r"[0-9a-f]{64}\.(uses|(bin|proof)(\.[0-9a-f]+)?)|secret-\d+(\.[0-9a-f]+)?"),
    LOCKS: re.compile(r"[0-9a-f]{32}\.lock"),
}


def own_files(root: Path, part: str) -> list[Path]:
    """nbtune's own files in one subfolder."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        named = (path for path in (root / part).iterdir() if _OWN_FILES[part].fullmatch(path.name))
        return [path for path in named if not path.is_dir()]
    return []
