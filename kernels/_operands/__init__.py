"""The way from a public function's arguments to its kernels' launches, and back to its result.

An operation is a function `bind(layouts, options)`, which checks and plans and gives a `Bound`.
An `Operation` stands before it: it takes in any kind of array, and keeps what was bound.

    def bind(layouts: Layouts, options: tuple) -> Bound:
        (x,) = layouts.inputs
        y = layouts.output(x.shape, x.dtype)
        return Bound([y], [x], tuned, lambda outputs, inputs: (flat(*inputs), flat(*outputs)))

    negate = Operation(bind, ["x"]).call        # negate((), out, stream, device, (x,))

The view functions take NumPy arrays and `DeviceView`s alike, and never copy.
"""

from .allocators import has_memory, is_tensor, take
from .bound import Bound, Input, Layouts, Operand, temporary
from .copies import copy
from .operation import Operation, check_numeric, release_memory, to_host
from .tensors import is_recorded
from .views import (
    Array,
    Shape,
    View,
    alignment,
    bits,
    components,
    dense,
    dense_unless,
    element_strides,
    flat,
    order_of,
    overlaps,
    reshaped_strides,
    view,
)

__all__ = [
    "Array",
    "Bound",
    "Input",
    "Layouts",
    "Operand",
    "Operation",
    "Shape",
    "View",
    "alignment",
    "bits",
    "check_numeric",
    "components",
    "copy",
    "dense",
    "dense_unless",
    "element_strides",
    "flat",
    "has_memory",
    "is_recorded",
    "is_tensor",
    "order_of",
    "overlaps",
    "release_memory",
    "reshaped_strides",
    "take",
    "temporary",
    "to_host",
    "view",
]
