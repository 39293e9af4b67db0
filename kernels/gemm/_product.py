"""A product followed by any elementwise program: what `matmul` and fused code both launch."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from kernels._expr import Program, dtype_of
from kernels._operands import Call, alignment, flat
from kernels.gemm._plan import VECTOR_BYTES, computed_in, plan_of, result_shape

Array = Any

_UNALIGNED = (False, False)  # the CPU kernels load from any address


class Launch(NamedTuple):
    """A tuned operation set and its arguments. There is no set if the result is empty.

    It can be run again and again, on whatever the arrays hold by then.
    """

    result: Array
    tuned: Any
    args: tuple[Any, ...]

    def run(self, stream: Any = 0) -> None:
        if self.tuned is None:
            return
        if stream:
            self.tuned(*self.args, stream=stream)
        else:
            self.tuned(*self.args)


@cache
def _back_end(cuda: bool) -> Any:
    return importlib.import_module("kernels.gemm._cuda" if cuda else "kernels.gemm._cpu")


def bind_product(
    a: Array,
    b: Array,
    out: Array,
    epilogue: Program,
    operands: Sequence[Any] = (),
    tf32: bool = False,
) -> Launch:
    """Prepares `out[...] = epilogue(a @ b, *operands)`, and checks nothing.

    The arrays are all NumPy's or all Numba's, as `Call.inputs` are. `out` has the product's shape,
    has dense rows and overlaps no input. Operands broadcast to it, and may also be NumPy scalars,
    which are passed by value. Each is cast to the dtype of its input of the epilogue. The product
    of 16-bit floats is not rounded to them unless that input is.
    """
    if not out.size:
        return Launch(out, None, ())
    cuda = not isinstance(out, np.ndarray)
    layouts = tuple([(x.shape, x.strides, x.dtype) for x in (a, b, out, *operands)])
    aligned = _UNALIGNED
    if cuda:
        aligned = alignment(a) >= VECTOR_BYTES, alignment(b) >= VECTOR_BYTES
    plan = plan_of(layouts, aligned, epilogue, tf32 and cuda)
    if plan.swapped:
        a, b = b, a
    arrays = [_flat(x) for x in (a, b, out, *operands)]
    return Launch(out, *_back_end(cuda).bind(arrays, plan))


def prepare_product(
    call: Call,
    a: Array,
    b: Array,
    epilogue: Program,
    operands: Sequence[Any] = (),
    dtype: np.dtype | None = None,
    tf32: bool = False,
) -> Launch:
    """`bind_product` into `call.output`, which has `dtype`, by default the epilogue's."""
    shape = result_shape(a.shape, b.shape)
    dtype = dtype_of(epilogue.output_dtypes[0]) if dtype is None else dtype
    out = call.output(shape, dtype, strided=True, may_overlap=True)
    if out.size and shape and shape[-1] > 1 and out.strides[-1] != dtype.itemsize:
        out = call.output(shape, dtype, may_overlap=True)
    return bind_product(a, b, out, epilogue, operands, tf32)


def _flat(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.astype(computed_in(value.dtype))
    return flat(value)[0]
