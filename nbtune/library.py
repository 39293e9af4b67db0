"""For the authors of kernel libraries: what it takes to make a warm call cost only its launches.

`nbtune.kernels` is built on these. See docs/architecture.md.
"""

from ._arrays import DeviceView, Layout, address, dense_strides, extent, view_of
from ._backends.binding import Binding
from ._backends.native import functions as _functions
from ._dynamo import hide_from_dynamo
from ._errors import warn
from ._gpu import (
    PER_THREAD_STREAM,
    DriverError,
    call_driver,
    capture_of,
    choose_stream,
    common_device,
    current_device,
    despite_capture,
    on_device,
    ordered,
)
from ._race.ahead import compiling_ahead
from ._race.unproven import unproven

__all__ = [
    "PER_THREAD_STREAM",
    "Binding",
    "DeviceView",
    "DriverError",
    "Layout",
    "address",
    "call_driver",
    "capture_of",
    "choose_stream",
    "common_device",
    "compiling_ahead",
    "current_device",
    "dense_strides",
    "despite_capture",
    "extent",
    "hide_from_dynamo",
    "on_device",
    "ordered",
    "signature",
    "unproven",
    "view_of",
    "warn",
]

# `signature(*values)` is bytes that are equal only for equal values of equal types, in 0.1 us. It
# takes None, bool, int, float, str and tuples; of a NumPy array it counts all but the address, and
# of a NumPy scalar the type. For anything else it gives None.
signature = _functions().signature
