"""Compiled code on disk, so that a second process does not compile.

Numba can only save code as a pickle, and code is run in any case. So nothing in the cache is
unpickled unless one of its two signatures shows that it was not planted there:

- The first takes a secret that only this user can read, and the moment when that reached this
  disk, which whoever prepares a folder elsewhere cannot know.
- The second survives being copied into a container's image, which the first does not. It takes
  the moment when nbtune was installed, and counts only in a file that nobody but this user or root
  can have written.
"""

from __future__ import annotations

import contextlib
import hmac
import os
import pickle
import secrets
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import _version
from .._settings import Settings, current_settings
from . import CODE, bundle
from .files import replacing

_HEADER = b"nbtune code 2\n"
_SIGNATURE_BYTES = 32
_MADE_UP_DATES = 1e9  # Reproducible builds date their files 1970 or 1980, which anyone can guess.


def load(digest: str) -> Any:
    """What `saver` stored under `digest`, from the bundle or else the cache, or None."""
    settings = current_settings()
    if (shipped := bundle.named(settings.bundle)) and (payload := shipped.code(digest)):
        try:
            return _unpickled(payload)
        except Exception as error:  # Such as a module that has been renamed.
            shipped.failures[digest] = f"{type(error).__name__}: {error}"
    with contextlib.suppress(Exception):  # Whatever is wrong with it, compiling again is right.
        if payload := cached(settings.cache_dir, digest):
            return _unpickled(payload)
    return None


def _unpickled(payload: bytes) -> Any:
    # Numba imports the module that code was compiled in, though it needs nothing from it. These are
    # its name for one that cannot be imported, such as a workload's script, and multiprocessing's.
    for name in ("<dynamic>", "__mp_main__"):
        if name not in sys.modules and name.encode() in payload:
            sys.modules.setdefault(name, types.ModuleType(name))
    return pickle.loads(payload)


def cached(root: Path, digest: str) -> bytes | None:
    """The pickle that the cache in `root` holds under `digest`, if it can be trusted."""
    with contextlib.suppress(OSError), open(root / CODE / f"{digest}.bin", "rb") as file:
        header, by_user, by_installation, payload = (
            file.read(size) for size in (len(_HEADER), _SIGNATURE_BYTES, _SIGNATURE_BYTES, -1)
        )
        if header != _HEADER:
            return None
        key = _installations_key() if _is_protected(os.fstat(file.fileno())) else None
        if key and hmac.compare_digest(by_installation, _sign(key, digest, payload)):
            return payload
        if hmac.compare_digest(by_user, _sign(_users_key(root / CODE), digest, payload)):
            return payload
    return None


def saver(digest: str) -> Callable[[Callable[[], bytes]], None]:
    """A function that stores `serialize()` under `digest`, by this thread's settings."""
    settings = current_settings()
    directory, wanted = settings.cache_dir / CODE, is_saved(settings)

    def save(serialize: Callable[[], bytes]) -> None:
        # Code that links files or holds addresses cannot be saved, and the store reports a
        # folder that cannot be written.
        with contextlib.suppress(Exception):
            if wanted:
                payload = serialize()
                directory.mkdir(parents=True, exist_ok=True)
                if not _secret_path(directory).exists():
                    _write(_secret_path(directory), secrets.token_bytes(32), 0o600)
                keys = _users_key(directory), _installations_key() or b""
                content = b"".join([_HEADER, *(_sign(k, digest, payload) for k in keys), payload])
                # An image is built by root, and often run by another user.
                _write(directory / f"{digest}.bin", content, 0o644 if _user() == 0 else 0o600)

    return save


def is_saved(settings: Settings) -> bool:
    """Whether code is written to the cache. The modes that never race start no new folder."""
    if settings.mode in ("cached", "strict"):
        return os.path.isdir(settings.cache_dir / CODE)
    return settings.mode != "off"


def _user() -> int:
    return getattr(os, "getuid", int)()


def _secret_path(directory: Path) -> Path:
    return directory / f"secret-{_user()}"


def _users_key(directory: Path) -> bytes:
    with open(_secret_path(directory), "rb") as file:
        status, secret = os.fstat(file.fileno()), file.read(32)
    if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o077):
        raise PermissionError("the secret is not private")
    return secret + b"%d" % status.st_ctime_ns


def _installations_key() -> bytes | None:
    """When nbtune was installed, in the whole seconds that an image's layers keep."""
    with contextlib.suppress(OSError):
        if (installed := os.stat(_version.__file__).st_mtime) > _MADE_UP_DATES:
            return b"%d" % installed
    return None


def _is_protected(status: os.stat_result) -> bool:
    return status.st_uid in (0, _user()) and not status.st_mode & 0o022


def _sign(key: bytes, digest: str, payload: bytes) -> bytes:
    return hmac.digest(key, digest.encode() + payload, "sha256")


def _write(path: Path, content: bytes, mode: int) -> None:
    with replacing(path, mode) as draft:
        draft.write_bytes(content)
