"""How Numba passes each type of argument to compiled code, on a GPU and on the CPU.

Numba's own launcher works this out anew at each launch, at 3 us for an array and 2 us for a
number. Here it becomes one generated call of `struct.pack`.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays import DeviceView, Layout, address, view_of
from .._call import Meta, Placement
from .native import SHAPE
from .pointers import pointer_value

NumbaType = Any

_FORMATS = {"bool": "?", "float16": "e", "float32": "f", "float64": "d"}
_FORMATS |= {f"int{8 * struct.calcsize(code)}": code for code in "bhiq"}
_FORMATS |= {f"uint{8 * struct.calcsize(code)}": code for code in "BHIQ"}


class Unpackable(Exception):
    """A type or a value that is left to Numba's own launcher."""


class Parameter(NamedTuple):
    """One parameter of the machine code. The texts are Python expressions of `operands`."""

    argument: str
    format: str  # As `struct` spells it.
    value: str
    origin: str = "None"  # The array that this is the address of, or the number that it is.
    is_address: bool = False


def parameters_of(names: Sequence[str], types: Sequence[NumbaType]) -> list[Parameter]:
    """The parameters that some arguments become. Raises `Unpackable`."""
    pairs = zip(names, types, strict=True)
    return [each for name, kind in pairs for each in _flattened(name, f"operands[{name!r}]", kind)]


def _flattened(argument: str, value: str, kind: NumbaType) -> Iterator[Parameter]:
    # numba-cuda has its own copies of Numba's type classes.
    classes = {base.__name__ for base in type(kind).__mro__}
    parameter = functools.partial(Parameter, argument)
    if "Array" in classes:
        yield from [parameter("Q", "0")] * 2  # What owns the memory: nothing.
        yield parameter("q", f"(layout := (view := viewed({value})).layout).size")
        yield parameter("q", "layout.dtype.itemsize")
        yield parameter("Q", "view.ptr", value, is_address=True)
        for name in ("shape", "strides"):
            yield from (parameter("q", f"layout.{name}[{axis}]") for axis in range(kind.ndim))
    elif "Record" in classes:
        yield parameter("Q", f"viewed({value}).ptr", value, is_address=True)
    elif "CPointer" in classes:
        yield parameter("Q", f"pointer_value({value})", value, is_address=True)
    elif "BaseTuple" in classes:
        for index, item in enumerate(kind):
            yield from _flattened(argument, f"{value}[{index}]", item)
    elif "EnumMember" in classes:
        yield from _flattened(argument, f"{value}.value", kind.dtype)
    elif "Complex" in classes:
        for part in ("real", "imag"):
            yield from _flattened(argument, f"{value}.{part}", kind.underlying_float)
    elif "_NPDatetimeBase" in classes:
        yield parameter("q", f"{value}.view('i8')")
    elif "NoneType" in classes:
        yield parameter("Q", "0")
    elif kind.name in _FORMATS:
        yield parameter(_FORMATS[kind.name], value, value)
    else:
        raise Unpackable


def host_view(array: object) -> DeviceView:
    if not isinstance(array, np.ndarray):
        raise Unpackable
    return DeviceView.at(address(array), Layout.of(array), array)


_PACK = """
def packed(operands, header, placement):
    (x, y, z), (width, height, depth), sharedmem, _ = placement
    return pack(header, x, y, z, width, height, depth, sharedmem, {})
"""


class Packer:
    """`pack(operands, header, placement)` gives a step, and `origins(operands)` its origins.

    `pack` raises one of `ERRORS` for an array that `viewed` gives no `DeviceView` of, and for a
    number that its type cannot hold.
    """

    ERRORS = (Unpackable, AttributeError, struct.error, OverflowError)

    def __init__(self, parameters: list[Parameter], viewed: Callable[[Any], Any] = view_of) -> None:
        self.parameters = parameters
        self.formats = "".join(each.format for each in parameters)
        words = "".join(f"{code}{8 - struct.calcsize(code)}x" for code in self.formats)
        scope: dict[str, Any] = {
            "pack": struct.Struct(f"={8 * SHAPE}s7Q{words}").pack,
            "viewed": viewed,
            "pointer_value": pointer_value,
        }
        exec(_PACK.format(", ".join(each.value for each in parameters)), scope)
        self.pack: Callable[[Meta, bytes, Placement], bytes] = scope["packed"]

    @functools.cached_property
    def origins(self) -> Callable[[Meta], list[object]]:
        return eval(f"lambda operands: [{', '.join(each.origin for each in self.parameters)}]")
