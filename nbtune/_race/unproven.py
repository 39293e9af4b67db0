"""Kernels that may hang or fault a device, and so run in a worker before they race here."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from .._candidates import Entry

F = TypeVar("F", bound=Callable[..., object])


def unproven(function: F) -> F:
    """Marks a plain Python launcher whose configs may hang or fault the device.

    A race runs them in a worker process with a time limit first, and leaves out those that do not
    finish there. List it after a safe candidate, since modes that do not race take the first.
    """
    vars(function)["_is_unproven"] = True
    return function


def is_unproven(entry: Entry) -> bool:
    return getattr(entry.candidate.target.python, "_is_unproven", False)
