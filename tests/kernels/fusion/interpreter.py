"""Runs a step's program in NumPy, and holds its operands to what the real kernels demand."""

import math

import numpy as np

from kernels._expr import dtype_of, is_float
from tests.kernels.helpers import poison

_SPECIAL = {
    "where": np.where,
    "fma": lambda a, b, c: a * b + c,
    "erf": np.vectorize(math.erf, otypes=[float]),
    "cast": lambda x: x,
}


def _first_extreme(op, x, position, axes):
    extreme = getattr(np, op[3:])(x, axes, keepdims=True)
    hits = (x == extreme) | (x != x)
    return np.where(hits, position, np.iinfo(position.dtype).max).min(axes, keepdims=True)


def _evaluate(program, inputs, shape, axes):
    values = list(inputs)
    for op, numbers, dtype, detail in program.steps:
        args = [values[number] for number in numbers]
        if op == "constant":
            value = float(detail) if is_float(dtype) else int(detail)
        elif op == "position":
            row = [size if axis in axes else 1 for axis, size in enumerate(shape)]
            value = np.arange(math.prod(row)).reshape(row)
        elif op == "reduce":
            whole = np.broadcast_to(args[0], shape)
            value = getattr(np, detail).reduce(whole, axes, dtype, keepdims=True, initial=args[1])
        elif op in ("argmax", "argmin"):
            value = _first_extreme(op, np.broadcast_to(args[0], shape), args[1], axes)
        else:
            value = (_SPECIAL.get(op) or getattr(np, op))(*args)
        values.append(np.asarray(value).astype(dtype_of(dtype)))
    return [values[number] for number in program.outputs]


def _check(inputs, outputs):
    for number, output in enumerate(outputs):
        assert not any(np.shares_memory(output, x) for x in (*inputs, *outputs[:number]))
        poison(output)
    assert all(min(array.strides, default=0) >= 0 for array in (*inputs, *outputs))


def run_rows(program, kernel, inputs, outputs, stream):
    _check(inputs, outputs)
    assert tuple(x.dtype.name for x in inputs) == program.inputs
    axes = kernel.axes if kernel else None
    shape = np.broadcast_shapes(*(array.shape for array in (*inputs, *outputs)))
    single = tuple(1 if axis in (axes or ()) else size for axis, size in enumerate(shape))
    with np.errstate(all="ignore"):
        results = _evaluate(program, inputs, shape, axes)
    for output, result in zip(outputs, results, strict=True):
        assert output.shape in (shape, single)
        np.copyto(output, result, casting="no")


def run_matmul(program, tf32, inputs, outputs, stream):
    _check(inputs, outputs)
    (a, b, *operands), [output] = inputs, outputs
    assert (
        not output.size
        or output.shape[-1:] in ((), (1,))
        or output[..., :2].strides[-1] == output.itemsize
    )
    given = [
        np.asarray(x).astype(t) for x, t in zip([a @ b, *operands], program.inputs, strict=True)
    ]
    assert given[0].shape == output.shape
    with np.errstate(all="ignore"):
        np.copyto(output, _evaluate(program, given, output.shape, None)[0], casting="no")
