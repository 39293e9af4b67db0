"""Warnings that point at the user's own line."""

from __future__ import annotations

import sys
import warnings


def warn(message: str, category: type[Warning]) -> None:
    """Issue a warning from the nearest frame outside the library and the tuner's wrappers."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("nbtune."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
