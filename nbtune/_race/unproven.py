"""Marks kernels that may hang or fault a device, and so run in a worker before they run here."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

F = TypeVar("F", bound=Callable[..., object])


def unproven(function: F) -> F:
    """Marks a plain Python launcher whose configs may hang or fault the device.

    However a config is chosen, its first run on a device model is in a worker process with a time
    limit, on made-up arrays. One that does not finish there is left out, with a warning. The cache
    remembers the outcome for each checksum, set of argument types and value of the constexprs.
    """
    vars(function)["_is_unproven"] = True
    return function
