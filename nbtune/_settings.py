"""Settings: environment variables, overridden inside `with nbtune.settings(...)`."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_CHOICES = {
    "mode": ("tune", "off", "cached", "strict", "online"),
    "device": ("auto", "cuda", "cpu"),
}
_VARIABLES = ("cache_dir", "mode", "results", "device", "verbose", "bundle")


@dataclasses.dataclass(frozen=True)
class Settings:
    """The settings in force, as `nbtune.current_settings()` returns them."""

    cache_dir: Path
    mode: str
    results: Path | None
    device: str
    verbose: bool
    bundle: Path | None = None
    _recorder: Any = dataclasses.field(default=None, repr=False)


# Overrides are frozensets of (name, value): those remember their hash, and a warm call hashes one.
_Overrides = frozenset[tuple[str, Any]]
_own: contextvars.ContextVar[_Overrides | None] = contextvars.ContextVar("nbtune", default=None)
_of_main_thread: list[_Overrides] = []

# `os.environ.get` takes 0.6 us for a name that is unset; the dict behind it takes 0.03 us.
ENVIRONMENT = os.environ._data  # type: ignore[attr-defined]
_lookup = ENVIRONMENT.get
_CACHE_DIR, _MODE, _RESULTS, _DEVICE, _VERBOSE, _BUNDLE = (
    os.environ.encodekey(f"NBTUNE_{name.upper()}") for name in _VARIABLES
)
DECIDING_VARIABLES = _CACHE_DIR, _MODE, _RESULTS, _DEVICE  # What a call launches depends on these.


def _overrides() -> _Overrides | None:
    """This thread's overrides. A thread with none of its own follows the main thread."""
    own = _own.get()
    if own is None and threading.get_ident() != threading.main_thread().ident:
        return next(iter(_of_main_thread[-1:]), None)
    return own


def token() -> tuple[Any, ...]:
    """A cheap value that changes whenever a call might get another winner."""
    overrides = _overrides() if _of_main_thread else _own.get()
    return overrides, _lookup(_CACHE_DIR), _lookup(_MODE), _lookup(_RESULTS)


# The same as source text, for the warm call: calling `token` and nesting its tuple cost 0.2 us.
TOKEN_SCOPE = {"overrides": _overrides, "shared": _of_main_thread, "own": _own.get, "get": _lookup}
TOKEN_SOURCE = "nb_overrides_() if nb_shared_ else nb_own_(), " + ", ".join(
    f"nb_get_({name!r})" for name in (_CACHE_DIR, _MODE, _RESULTS)
)


def current_settings() -> Settings:
    """The settings in force: `cache_dir`, `mode`, `results`, `bundle`, `device` and `verbose`."""
    return _resolve(token(), _lookup(_DEVICE), _lookup(_VERBOSE), _lookup(_BUNDLE))


@functools.lru_cache(maxsize=64)
def _resolve(state: tuple[Any, ...], *_other_variables: object) -> Settings:
    values = dict(state[0] or ())
    for name in _VARIABLES:
        variable = f"NBTUNE_{name.upper()}"
        if name not in values and (text := os.environ.get(variable, "").strip()):
            values[name] = _parse(name, text, variable)
    if "cache_dir" not in values:
        import platformdirs

        values["cache_dir"] = Path(platformdirs.user_cache_dir("nbtune", appauthor=False))
    defaults: dict[str, Any] = {"mode": "tune", "results": None, "device": "auto", "verbose": False}
    return Settings(**defaults | values)


def _parse(name: str, value: Any, label: str) -> Any:
    if name == "verbose":
        return str(value).lower() not in ("0", "false", "no", "off")
    if name in _CHOICES:
        if str(value).lower() not in _CHOICES[name]:
            raise ValueError(f"{label} is {value!r}; use one of {', '.join(_CHOICES[name])}")
        return str(value).lower()
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{label} must be a path, not {value!r}")
    return Path(os.path.abspath(os.path.expanduser(value)))


def settings(
    *,
    cache_dir: str | os.PathLike[str] | None = None,
    mode: str | None = None,
    results: str | os.PathLike[str] | None = None,
    bundle: str | os.PathLike[str] | None = None,
    device: str | None = None,
    verbose: bool | None = None,
) -> contextlib.AbstractContextManager[Settings]:
    """Override the `NBTUNE_*` environment variables inside a `with` block.

    The block covers the thread or task that enters it. Threads that are in no block of their own
    follow the main thread.
    """
    given = zip(_VARIABLES, (cache_dir, mode, results, device, verbose, bundle), strict=True)
    return override(**{k: _parse(k, value, k) for k, value in given if value is not None})


@contextlib.contextmanager
def override(**values: Any) -> Iterator[Settings]:
    """Override fields of `Settings` with values that are already valid."""
    overrides = frozenset((dict(_overrides() or ()) | values).items())
    shared = threading.current_thread() is threading.main_thread()
    previous = _own.set(overrides)
    if shared:
        _of_main_thread.append(overrides)
    try:
        yield current_settings()
    finally:
        _own.reset(previous)
        if shared:
            del _of_main_thread[max(i for i, o in enumerate(_of_main_thread) if o is overrides)]
