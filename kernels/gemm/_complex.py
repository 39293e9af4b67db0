"""A complex product, as one real product on the kernels that real numbers use.

A and the result are read as real matrices whose columns alternate between the two parts. B is
copied, with each `x + iy` as the block `[[x, y], [-y, x]]`. That takes the four multiplications
of the definition and no more, and rounds as they do.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtune.library import Layout

from .._expr import Expr, Program, constant, epilogue, variable
from .._operands import (
    Bound,
    Layouts,
    View,
    components,
    dense,
    dense_unless,
    element_strides,
    temporary,
    view,
)
from ..reduction import bind_rows
from ._plan import result_shape
from ._product import bind_product

_FEW_COLUMNS = 4  # Up to here the copy of B is dense along k, so that dot products can read it.


def _interleaved(x: View) -> View:
    """A complex array with dense rows, as a real one with rows twice as long."""
    if x.dtype.kind != "c":
        return x
    real = components(x)[0]
    return view(real, (*x.shape[:-1], 2 * x.shape[-1]), (*element_strides(real)[:-1], 1))


def _column(x: View) -> View:
    return view(x, (*x.shape, 1), (*element_strides(x), 1))


def _fill(
    targets: list[View], source: Any, build: Callable[[Expr, Expr], list[Expr]], stream: int
) -> None:
    """`targets[i][...] = build(source.real, source.imag)[i]`, for an array or a NumPy scalar."""
    parts = [source.real, source.imag] if isinstance(source, np.generic) else components(source)
    inputs, dtype = [variable(part.dtype) for part in parts], targets[0].dtype
    real, imaginary = [*(x.astype(dtype) for x in inputs), constant(0, dtype)][:2]
    program = Program.of(inputs, build(real, imaginary)[: len(targets)])
    reads = [part.dtype if isinstance(part, np.generic) else Layout.of(part) for part in parts]
    bind_rows([*map(Layout.of, targets)], reads, program, None).launch(targets, parts, stream)


class ComplexProduct(Bound):
    """`a @ b + bias`, of type `dtype`. A bias that is a Python `number` is not among the inputs."""

    def __init__(self, layouts: Layouts, dtype: np.dtype, number: Any, tf32: bool) -> None:
        a, b, bias = layouts.inputs
        out = layouts.output(result_shape(a.shape, b.shape), dtype, None, lambda out: False)
        fits = a.dtype.kind != "c" or a.strides[-1] == a.dtype.itemsize
        super().__init__([out], [dense_unless(fits, a), b, bias])
        self._number, self._tf32 = None if number is None else dtype.type(number), tf32

    def launch(self, outputs: Sequence[View], inputs: Sequence[Any], stream: int) -> None:
        (out,), (a, b, bias) = outputs, inputs
        if not out.size:
            return
        if b.ndim == 1:
            out, b, bias = _column(out), _column(b), None if bias is None else _column(bias)
        reads = [_interleaved(a), self._blocks(a, b, stream)]
        if (bias := self._number if bias is None else bias) is not None:
            shape = (*bias.shape[:-1], out.shape[-1])
            whole = temporary(dense(shape, out.dtype, self.device), stream)
            _fill(components(whole), bias, lambda x, y: [x, y], stream)
            reads.append(_interleaved(whole))
        result = _interleaved(out)
        program = epilogue(result.dtype, bias is not None)
        product = bind_product(
            Layout.of(result), [*map(Layout.of, reads)], program, self._tf32, is_smooth=True
        )
        product.launch([result], reads, stream)

    def _blocks(self, a: View, b: View, stream: int) -> View:
        """The real copy of B. A real A needs only the first row of each block."""
        (*batch, k, n), height = b.shape, len(components(a))
        dtype = np.finfo(np.promote_types(a.dtype, b.dtype)).dtype
        order = (*range(len(batch)), b.ndim - 1, b.ndim - 2) if n <= _FEW_COLUMNS else None
        blocks = temporary(dense((*batch, height * k, 2 * n), dtype, self.device, order), stream)
        *outer, down, across = element_strides(blocks)
        corners = [
            view(blocks, b.shape, (*outer, height * down, 2 * across), i * down + j * across)
            for i in range(height)
            for j in range(2)
        ]
        _fill(corners, b, lambda x, y: [x, y, -y, x], stream)
        return blocks
