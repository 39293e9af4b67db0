"""Raw addresses, which a kernel with a `CPointer` in its signature takes in place of arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._arrays import DeviceView, view_of
from .._gpu import bindings


class Uncharted(int):
    """An address of which the driver cannot say what lies behind it."""


def pointer_value(argument: Any) -> int:
    """The address in a number, a pointer of ctypes or cuda-python, or a device array."""
    if isinstance(view := view_of(argument), DeviceView):
        return view.ptr
    if view is not None:
        raise TypeError("a CPointer parameter takes an address on the GPU, and got a host array")
    return int(getattr(argument, "value", argument) or 0)


def as_array(argument: Any, dtype: np.dtype[Any]) -> object:
    """The memory from an address to the end of its allocation, so that a race can copy it."""
    if view_of(argument) is not None or not (first := pointer_value(argument)):
        return argument
    error, start, size = bindings().cuMemGetAddressRange(first)
    if error:
        return Uncharted(first)
    return DeviceView(first, [(int(start) + size - first) // dtype.itemsize], None, dtype, None)
