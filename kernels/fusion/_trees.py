"""Tuples, lists and dicts, nested to any depth, as arguments and results may be."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def is_named_tuple(value: Any) -> bool:
    return issubclass(type(value), tuple) and hasattr(value, "_make")


def mapped(tree: Any, function: Callable[[Any], Any]) -> Any:
    """A copy of the containers, with `function` applied to everything else."""
    kind = type(tree)
    if kind is tuple or kind is list:
        return kind([mapped(item, function) for item in tree])
    if kind is dict:
        return {key: mapped(item, function) for key, item in tree.items()}
    if is_named_tuple(tree):
        return tree._make([mapped(item, function) for item in tree])
    return function(tree)


def leaves(tree: Any) -> list[Any]:
    """What `mapped` visits, in its order."""
    found: list[Any] = []
    mapped(tree, found.append)
    return found
