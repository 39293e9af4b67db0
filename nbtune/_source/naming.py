"""How values are written in keys and records: as JSON that is the same in every process."""

from __future__ import annotations

import dataclasses
import enum
import json
import math
import sys
from typing import Any


def frozen(value: Any, label: str) -> Any:
    """`value` as a compile-time constant: lists become tuples and signed integers become ints."""
    if type(value) in (list, tuple):
        return tuple(frozen(item, label) for item in value)
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.signedinteger | numpy.bool_ | numpy.float64):
        return value.item()
    try:
        hash(value)
    except TypeError:
        raise TypeError(
            f"{label} must be hashable, like a number, string or tuple, "
            f"not a {type(value).__name__}"
        ) from None
    return value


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
    from .checksum import checksum

    name = getattr(value, "__name__", kind.__name__)
    has_words = dataclasses.is_dataclass(kind) and kind.__str__ is not object.__str__
    if has_words or kind.__name__ == "dtype":
        name = str(value)
    return f"{name}#{checksum(value)[:12]}"


def canonical(value: Any) -> str:
    """One spelling for each JSON value."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def spelled(values: dict[str, Any]) -> str:
    """A config or a key for people to read: `ITEMS=4 block=256`."""
    return " ".join(f"{name}={_spelled(value)}" for name, value in values.items())


def _spelled(value: Any) -> str:
    return f"({','.join(map(_spelled, value))})" if isinstance(value, list) else str(value)
