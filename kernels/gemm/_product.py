"""A product followed by any elementwise program: what `matmul` and fused code both launch."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from .._expr import Program
from .._operands import alignment
from ._plan import VECTOR_BYTES, ArrayLayout, problem_of

Array = Any


class Launch(NamedTuple):
    """A back end's `Product` and its arguments. There is none if the result is empty.

    It can be run again and again, on whatever the arrays hold by then.
    """

    result: Array
    product: Any
    args: tuple[Any, ...]

    @property
    def tuned(self) -> Any:
        """The tuned kernel or operation set, which takes `args`."""
        return self.product and self.product.tuned

    def run(self, stream: Any = 0) -> None:
        if self.product is None:
            return
        if stream:
            self.product.launch(*self.args, stream=stream)
        else:
            self.product.launch(*self.args)


@lru_cache(maxsize=4096)
def _product(
    layouts: tuple[ArrayLayout, ...],
    cuda: bool,
    traits: tuple[Any, ...],
    epilogue: Program,
    tf32: bool,
    is_smooth: bool,
) -> Any:
    """`traits` say on CUDA whether A and B start aligned, and on the CPU what is writeable."""
    back_end = importlib.import_module("._cuda" if cuda else "._cpu", __package__)
    if cuda:
        return back_end.Product(problem_of(layouts, traits, epilogue, tf32, is_smooth))
    problem = problem_of(layouts, (False, False), epilogue, False, is_smooth)
    return back_end.Product(problem, layouts, traits)


def bind_product(
    a: Array,
    b: Array,
    out: Array,
    epilogue: Program,
    operands: Sequence[Any] = (),
    tf32: bool = False,
    is_smooth: bool = False,
) -> Launch:
    """Prepares `out[...] = epilogue(a @ b, *operands)`, and checks nothing.

    The arrays are all NumPy's or all Numba's, as `Call.inputs` are. `out` has the product's shape,
    has dense rows and overlaps no input. Operands broadcast to it, and may also be NumPy scalars,
    which are passed by value. Each is cast to the dtype of its input of the epilogue. The product
    of 16-bit floats is not rounded to them unless that input is. A race compares the configs'
    results only if the epilogue `is_smooth`, as a bias and an activation are.
    """
    if not out.size:
        return Launch(out, None, ())
    cuda, arrays = not isinstance(out, np.ndarray), (a, b, out, *operands)
    if cuda:
        traits: tuple[Any, ...] = alignment(a) >= VECTOR_BYTES, alignment(b) >= VECTOR_BYTES
    else:
        traits = tuple([x.flags.writeable if isinstance(x, np.ndarray) else None for x in arrays])
    layouts = tuple([(x.shape, x.strides, x.dtype) for x in arrays])
    product = _product(layouts, cuda, traits, epilogue, tf32, is_smooth)
    return Launch(out, product, product.arguments(*arrays))
