"""The front door of every public function: which back end, which stream, and where results go.

    call = Call(out, stream, device, x=x, w=w)
    x, w = call.inputs                      # NumPy arrays, or Numba's if call.cuda
    y = call.output(shape, dtype)
    ...                                     # launch on flat(x), flat(w), flat(y) and call.stream
    return call.finish()

The view functions take both kinds of array, and never copy.
"""

from .call import Call
from .memory import empty, workspace
from .views import (
    address,
    alignment,
    bits,
    broadcast_to,
    flat,
    is_contiguous,
    memory_order,
    overlaps,
    reshape,
    transpose,
    view,
)

__all__ = [
    "Call",
    "address",
    "alignment",
    "bits",
    "broadcast_to",
    "empty",
    "flat",
    "is_contiguous",
    "memory_order",
    "overlaps",
    "reshape",
    "transpose",
    "view",
    "workspace",
]
