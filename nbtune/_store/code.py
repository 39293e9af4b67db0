"""Compiled code on disk, so that a second process does not compile.

Numba can only save code as a pickle, and code is run in any case. So each file is signed with a
secret that only this user can read, and nothing is unpickled before its signature is checked.
"""

from __future__ import annotations

import contextlib
import hmac
import os
import pickle
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._settings import current_settings
from . import CODE
from .files import replacing

_HEADER = b"nbtune code 1\n"
_SIGNATURE_BYTES = 32


def load(digest: str) -> Any:
    """What `save` stored under `digest`, or None."""
    directory = current_settings().cache_dir / CODE
    try:
        content = (directory / f"{digest}.bin").read_bytes().removeprefix(_HEADER)
        signature, payload = content[:_SIGNATURE_BYTES], content[_SIGNATURE_BYTES:]
        if hmac.compare_digest(signature, _sign(directory, digest, payload)):
            return pickle.loads(payload)
    except Exception:  # Whatever is wrong with the file, compiling again is right.
        pass
    return None


def saver(digest: str) -> Callable[[Callable[[], bytes]], None]:
    """A function that stores `serialize()` under `digest`, by this thread's settings."""
    settings = current_settings()
    directory = settings.cache_dir / CODE
    wanted = settings.mode in ("tune", "online") or (settings.mode != "off" and directory.is_dir())

    def save(serialize: Callable[[], bytes]) -> None:
        # Code that links files or holds addresses cannot be saved, and the store reports a
        # folder that cannot be written.
        with contextlib.suppress(Exception):
            if wanted:
                payload = serialize()
                directory.mkdir(parents=True, exist_ok=True)
                if not _secret_path(directory).exists():
                    _write(_secret_path(directory), secrets.token_bytes(32))
                content = _HEADER + _sign(directory, digest, payload) + payload
                _write(directory / f"{digest}.bin", content)

    return save


def _secret_path(directory: Path) -> Path:
    return directory / f"secret-{getattr(os, 'getuid', int)()}"


def _sign(directory: Path, digest: str, payload: bytes) -> bytes:
    with open(_secret_path(directory), "rb") as file:
        status, secret = os.fstat(file.fileno()), file.read(32)
    if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o077):
        raise PermissionError("the secret is not private")
    # Whoever prepares a folder elsewhere knows its secret, but not when it will be unpacked here.
    return hmac.digest(secret + b"%d" % status.st_ctime_ns, digest.encode() + payload, "sha256")


def _write(path: Path, content: bytes) -> None:
    with replacing(path, 0o600) as draft:
        draft.write_bytes(content)
