"""A call's arguments as JSON.

Numbers, strings, booleans and null stand for themselves, and a list for a tuple. Anything else is
an object with one field, whose name says what it is.
"""

from __future__ import annotations

import ast
import enum
import math
from typing import Any

import numpy as np

from .._arrays import bfloat16, extent
from .._pickling import import_path, imported
from .._store.records import FormatError, fields_of
from .jobs import Tabulated
from .layouts import Layout

_LAYOUT = {"shape": list, "strides": list, "dtype": str, "on_gpu": bool, "library": str}
_LAYOUT |= {"readonly": bool, "buffer": int, "offset": int, "fill": str}
_MOST_NUMBERS = 32  # A longer sequence is no shape.


class Unsaveable(ValueError):
    """No file can hold this argument."""


def encode(value: Any, label: str) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return value
    if kind in (tuple, list):
        numbers = [item for item in value if isinstance(item, int | float | complex | np.number)]
        if len(numbers) > _MOST_NUMBERS or (kind is list and {*map(type, numbers)} - {int}):
            raise Unsaveable(f"{label} is a list of data, which stays out of files. Pass an array")
        items = [encode(item, label) for item in value]
        return items if kind is tuple else {"list": items}
    if kind is dict:
        return {"dict": encode(tuple(value.items()), label)}
    if kind in (float, complex):
        return {kind.__name__: repr(value)}
    if isinstance(value, np.number | np.bool_):
        return {"scalar": [_dtype_text(value.dtype), encode(value.item(), label)]}
    if isinstance(value, np.dtype):
        return {"dtype": _dtype_text(value)}
    if isinstance(value, Layout):
        if value.fill == "real":
            raise Unsaveable(
                f"it needs real data: {label} holds {value.dtype} values, which may be indices, "
                f"and a workload file has no array's values. Give the kernel inputs= to make them"
            )
        fields = {name: getattr(value, name) for name in _LAYOUT}
        return {"array": fields | {"dtype": _dtype_text(value.dtype)}}
    if isinstance(value, Tabulated):
        return {"table": vars(value)}
    if isinstance(value, enum.Enum):
        return {"import": f"{_path(kind, label)}.{value.name}"}
    if hasattr(kind, "to_state") and hasattr(kind, "from_state"):
        return {"state": [_path(kind, label), value.to_state()]}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return {"named": [_path(kind, label), encode(tuple(value), label)]}
    if isinstance(value, np.ufunc):
        return {"import": f"numpy:{value.__name__}"}
    return {"import": _path(value, label)}


def _path(value: Any, label: str) -> str:
    path = import_path(value) if callable(value) else None
    if path is None or path.startswith("__main__:"):
        what = getattr(value, "__name__", f"a {type(value).__name__}")
        raise Unsaveable(
            f"a file cannot hold {label} ({what}). Pass arrays, numbers, strings, tuples and what "
            f"can be imported from a module, or tune in the process that recorded"
        )
    return path


def _dtype_text(dtype: np.dtype[Any]) -> str:
    return str(dtype.name if dtype.kind == "f" else dtype)


def _dtype(text: str) -> np.dtype[Any]:
    if text == "bfloat16":
        return bfloat16()
    dtype = np.dtype(ast.literal_eval(text) if text[:1] in "[{" else text)
    if dtype.hasobject:
        raise ValueError("an array cannot hold objects")
    return dtype


def decode(data: Any, place: str) -> Any:
    """Raises `FormatError` for bad data, and `ImportError` for a name that is gone."""
    if isinstance(data, list):
        return tuple(decode(item, f"{place}[{i}]") for i, item in enumerate(data))
    if not isinstance(data, dict):
        return data
    try:
        [(tag, content)] = data.items()
        return _decode_tagged(tag, content, f"{place}.{tag}")
    except FormatError:
        raise
    except (ValueError, TypeError, SyntaxError, LookupError, OverflowError) as error:
        raise FormatError(f"{place} is not a valid argument ({error})") from None


def _decode_tagged(tag: str, content: Any, place: str) -> Any:
    match tag, content:
        case "list", list():
            return list(decode(content, place))
        case "dict", list():
            return dict(decode(content, place))
        case "float", str():
            return float(content)
        case "complex", str():
            return complex(content)
        case "scalar", [str(dtype), value]:
            return _dtype(dtype).type(decode(value, place))
        case "dtype", str():
            return _dtype(content)
        case "array", _:
            return _layout(fields_of(content, _LAYOUT, place, required=_LAYOUT))
        case "table", _:
            kinds: Any = {"names": list, "values": dict}
            return Tabulated(**fields_of(content, kinds, place, required=kinds))
        case "import", str():
            return imported(content)
        case "state", [str(path), state] if hasattr(kind := imported(path), "from_state"):
            return kind.from_state(state)
        case "named", [str(path), list(items)] if hasattr(kind := imported(path), "_fields"):
            return kind._make(decode(items, place))
    raise ValueError(f"{tag!r} with {str(content)[:40]}")


def _layout(fields: dict[str, Any]) -> Layout:
    shape, strides, dtype = (
        tuple(fields["shape"]),
        tuple(fields["strides"]),
        _dtype(fields["dtype"]),
    )
    if (
        {*map(type, shape + strides)} - {int}
        or len(shape) != len(strides)
        or min(shape, default=0) < 0
    ):
        raise ValueError("shape and strides must be as many whole numbers")
    if fields["offset"] + extent(shape, strides, dtype.itemsize)[0] < 0:
        raise ValueError("the array starts before its buffer")
    if fields["fill"] not in ("random", "zeros"):
        raise ValueError('fill must be "random" or "zeros"')
    fields.update(shape=shape, strides=strides, dtype=dtype)
    return Layout(**fields)
