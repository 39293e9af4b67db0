"""From NumPy's `matmul` rules to what the kernels take: sizes, strides and a `GemmSpec`.

Everything here depends only on shapes, strides and dtypes.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import numpy as np

from .._expr import HALVES, Program, is_float, variable
from ._spec import GemmSpec, MatrixAccess, spec_of

Ints = tuple[int, ...]
ArrayLayout = tuple[Ints, Ints, np.dtype]  # shape, strides in bytes, dtype

BATCH_AXES = 2  # at least: shapes with fewer are padded, so that they share compiled code
VECTOR_BYTES = 16  # on CUDA
M, N, K = -3, -2, -1


@dataclass(frozen=True, eq=False)
class GemmProblem:
    swapped: bool  # whether the kernel computes the transpose, as B.T @ A.T
    sizes: Ints  # (*batch, m, n, k)
    strides: tuple[Ints, ...]  # (*batch, row, column) in elements, for A, B, out and each operand
    spec: GemmSpec


def result_shape(a: Ints, b: Ints) -> Ints:
    """The shape of a product, as `np.matmul` has it."""
    problem = f"matmul cannot multiply shapes {a} and {b}"
    if not a or not b:
        raise ValueError(f"{problem}: a and b need at least one axis; scale by a number with *")
    depth = b[-2] if len(b) > 1 else b[0]
    if a[-1] != depth:
        raise ValueError(f"{problem}: a has {a[-1]} columns but b has {depth} rows")
    try:
        batch = np.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise ValueError(f"{problem}: batch axes {a[:-2]} and {b[:-2]} do not broadcast") from None
    return batch + a[-2:-1] + (b[-1:] if len(b) > 1 else ())


def computed_in(dtype: np.dtype | str) -> str:
    """The dtype that kernels hold an array's elements in."""
    name = dtype if isinstance(dtype, str) else dtype.name
    return "float32" if name in HALVES else name


def _accumulator(product: np.dtype) -> np.dtype:
    # Integers wrap, so the low bits of a wider sum are exact. Booleans are counted.
    if is_float(product.name):
        return np.dtype(computed_in(product))
    return np.dtype(np.int64 if product.itemsize == 8 else np.int32)


@cache
def _from_sum(epilogue: Program, product: np.dtype, operands: tuple[np.dtype, ...]) -> Program:
    """`epilogue`, taking and giving values as the kernels hold them."""
    inputs = [variable(_accumulator(product)), *(variable(computed_in(d)) for d in operands)]
    values = [inputs[0].astype(computed_in(product)), *inputs[1:]]
    [result] = epilogue(*(x.astype(d) for x, d in zip(values, epilogue.inputs, strict=True)))
    return Program.of(inputs, [result.astype(computed_in(result.dtype))])


def _strides(layout: ArrayLayout, axes: str, rank: int) -> list[int]:
    """An array's element strides along (*batch, m, n, k), given which of those it ends with.

    Axes that it lacks, or in which it has one element, get 0.
    """
    shape, strides, dtype = layout
    own = [0 if n == 1 else step // dtype.itemsize for n, step in zip(shape, strides, strict=True)]
    named = dict(zip(reversed(axes), reversed(own), strict=False))
    batch = own[: max(0, len(own) - len(axes))]
    return [0] * (rank - len(batch)) + batch + [named.get(axis, 0) for axis in "mnk"]


def _merge(sizes: list[int], table: list[list[int]]) -> None:
    """Joins neighbouring batch axes, and the last of them with m, where every array allows.

    A batch that shares one B so becomes a single tall product.
    """
    for outer in reversed(range(len(sizes) - 3)):
        inner, drop = outer + 1, outer
        if sizes[inner] == 1 and (inner < len(sizes) - 3 or not table[1][outer]):
            drop = inner
        elif sizes[outer] > 1 and any(row[outer] != row[inner] * sizes[inner] for row in table):
            continue
        sizes[outer] = sizes[inner] = sizes[outer] * sizes[inner]
        for row in (sizes, *table):
            del row[drop]


def _access(
    dtype: np.dtype, axes: dict[str, tuple[int, int]], batch: Ints, start: bool
) -> MatrixAccess:
    """`axes` has the (size, stride) of "k" and "mn", the one that kernels prefer first."""
    units = [name for name, (_, stride) in axes.items() if stride == 1]
    unit = next(iter(units or [name for name, (size, _) in axes.items() if size == 1]), "none")
    if unit == "none" or not start:
        return MatrixAccess(dtype, unit, False)
    steps = [*batch, *(stride for name, (_, stride) in axes.items() if name != unit)]
    vector = max(VECTOR_BYTES // dtype.itemsize, 4)
    return MatrixAccess(dtype, unit, not any(count % vector for count in (axes[unit][0], *steps)))


def problem_of(
    layouts: tuple[ArrayLayout, ...],
    starts_aligned: tuple[bool, bool],
    epilogue: Program,
    tf32: bool,
    is_smooth: bool = False,
) -> GemmProblem:
    """`layouts` are those of A, B, the output and the operands. Output rows must be dense."""
    a, b, out, *operands = layouts
    m, n = "m" * (len(a[0]) > 1), "n" * (len(b[0]) > 1)  # a vector has no such axis
    rank = len(out[0]) - len(m + n)
    sizes = [*out[0][:rank], a[0][-2] if m else 1, b[0][-1] if n else 1, a[0][-1]]
    table = [_strides(a, m + "k", rank), _strides(b, "k" + n, rank)]
    table += [_strides(layout, m + n, rank) for layout in (out, *operands)]

    _merge(sizes, table)
    # The kernels vectorise along n, so they take one column of results as one row.
    swapped = sizes[N] == 1 and table[2][M] == 1
    if swapped:
        a, b, table[0], table[1] = b, a, table[1], table[0]
        starts_aligned = starts_aligned[1], starts_aligned[0]
        for row in (sizes, *table):
            row[M], row[N] = row[N], row[M]
        _merge(sizes, table)
    padding = max(0, BATCH_AXES + 3 - len(sizes))
    matrix_axes = [(M, K), (K, N), *[(M, N)] * (1 + len(operands))]
    strides = tuple(
        (*[0] * padding, *row[:M], row[down], row[across])
        for row, (down, across) in zip(table, matrix_axes, strict=True)
    )

    a_axes = {"k": (sizes[K], table[0][K]), "mn": (sizes[M], table[0][M])}
    b_axes = {"mn": (sizes[N], table[1][N]), "k": (sizes[K], table[1][K])}
    product = np.promote_types(a[2], b[2])
    spec = spec_of(
        _access(a[2], a_axes, strides[0][:-2], starts_aligned[0]),
        _access(b[2], b_axes, strides[1][:-2], starts_aligned[1]),
        _accumulator(product),
        _from_sum(epilogue, product, tuple(dtype for _, _, dtype in operands)),
        tuple(row[N] if row[N] < 2 else None for row in table[3:]),
        a[2] == b[2] and (product.name in HALVES or (tf32 and product == np.float32)),
        is_smooth or not epilogue.steps,
    )
    return GemmProblem(swapped, (*[1] * padding, *sizes), strides, spec)
