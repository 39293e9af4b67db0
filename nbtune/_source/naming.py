"""How values are written in keys and records: as JSON that is the same in every process."""

from __future__ import annotations

import dataclasses
import enum
import math
import sys
from collections.abc import Mapping
from typing import Any

from .._config import Config, Space, canonical
from .checksum import checksum


def plain(value: Any) -> Any:
    """`value` as JSON. What JSON cannot hold becomes a name and a digest of its content."""
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else f"float({value})"
    if kind in (tuple, list):
        return [plain(item) for item in value]
    if isinstance(value, enum.Enum):
        return f"{kind.__name__}.{value.name}"
    if numpy := sys.modules.get("numpy"):
        if isinstance(value, numpy.number | numpy.bool_):
            return f"{value.dtype}({value})"
        if isinstance(value, numpy.dtype):
            return f"dtype({value})"
        if isinstance(value, type) and issubclass(value, numpy.generic):
            return f"np.{value.__name__}"
    name = getattr(value, "__name__", kind.__name__)
    has_words = dataclasses.is_dataclass(kind) and kind.__str__ is not object.__str__
    if has_words or kind.__name__ == "dtype":
        name = str(value)
    return f"{name}#{checksum(value)[:12]}"


def stored_form(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config as it stands in a record."""
    return {name: plain(value) for name, value in config.items()}


def find_stored(space: Space, stored: Mapping[str, Any]) -> Config | None:
    """The config of `space` that has the given stored form."""
    if stored.keys() != space.axes.keys():
        return None
    values = []
    for name, axis in space.axes.items():
        wanted = canonical(stored[name])
        values += [value for value in axis if canonical(plain(value)) == wanted]
    return space.get(values) if len(values) == len(space.axes) else None
