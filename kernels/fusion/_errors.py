"""The error for code that cannot be traced."""

from __future__ import annotations

import linecache
import sys

_NOT_THE_USERS = ("nbtune", "numpy")


def untraceable(what: str, fix: str) -> TypeError:
    """An error that names an operation, and the line of the user's code that is running it."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_USERS:
        frame = frame.f_back
    code, number = frame.f_code, frame.f_lineno
    line = linecache.getline(code.co_filename, number, frame.f_globals).strip()
    return TypeError(
        f"kernels.fuse cannot trace {what}; {fix}\n"
        f'  File "{code.co_filename}", line {number}, in {code.co_name}'
        + (f"\n    {line}" if line else "")
    )
