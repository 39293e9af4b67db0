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
    """A tuned operation set and its arguments. There is no set if the result is empty."""

    result: Array
    tuned: Any
    args: tuple[Any, ...]


@cache
def _back_end(cuda: bool) -> Any:
    return importlib.import_module("kernels.gemm._cuda" if cuda else "kernels.gemm._cpu")


def prepare_product(
    call: Call,
    a: Array,
    b: Array,
    epilogue: Program,
    operands: Sequence[Any] = (),
    dtype: np.dtype | None = None,
    tf32: bool = False,
) -> Launch:
    """Prepares `epilogue(a @ b, *operands)`, to be written to `call.output`.

    `a`, `b` and the operands are arrays of `call`; operands broadcast to the product's shape, and
    may also be NumPy scalars, which are passed by value. Each is cast to the dtype of its input of
    the epilogue. The product of 16-bit floats is not rounded to them unless that input is. The
    result has `dtype`, by default the epilogue's.
    """
    shape = result_shape(a.shape, b.shape)
    dtype = dtype_of(epilogue.output_dtypes[0]) if dtype is None else dtype
    out = call.output(shape, dtype, strided=True, may_overlap=True)
    if not out.size:
        return Launch(out, None, ())
    if shape and shape[-1] > 1 and out.strides[-1] != dtype.itemsize:
        out = call.output(shape, dtype, may_overlap=True)

    layouts = tuple([(x.shape, x.strides, x.dtype) for x in (a, b, out, *operands)])
    aligned = _UNALIGNED
    if call.cuda:
        aligned = alignment(a) >= VECTOR_BYTES, alignment(b) >= VECTOR_BYTES
    plan = plan_of(layouts, aligned, epilogue, tf32)
    if plan.swapped:
        a, b = b, a
    arrays = [_flat(x) for x in (a, b, out, *operands)]
    return Launch(out, *_back_end(call.cuda).bind(arrays, plan))


def _flat(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.astype(computed_in(value.dtype))
    return flat(value)[0]


def run(call: Call, launch: Launch) -> Any:
    """Launches a prepared product, and returns what the public function should."""
    if launch.tuned is not None:
        if call.cuda:
            launch.tuned(*launch.args, stream=call.stream)
        else:
            launch.tuned(*launch.args)
    return call.finish()
