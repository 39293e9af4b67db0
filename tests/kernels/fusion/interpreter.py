"""Runs a step's program in NumPy, and holds its operands to what the real kernels demand."""

import math
from functools import partial

import numpy as np

from kernels._expr import dtype_of, is_float
from kernels._operands import Bound
from nbtune.library import Binding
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


def _run_rows(program, axes, outputs, inputs):
    _check(inputs, outputs)
    pairs = list(zip(inputs, program.inputs, strict=True))
    assert all(isinstance(x, np.generic) or x.dtype.name == name for x, name in pairs)
    inputs = [x.astype(dtype_of(name)) for x, name in pairs]
    shape = np.broadcast_shapes(*(array.shape for array in (*inputs, *outputs)))
    single = tuple(1 if axis in (axes or ()) else size for axis, size in enumerate(shape))
    with np.errstate(all="ignore"):
        results = _evaluate(program, inputs, shape, axes)
    for output, result in zip(outputs, results, strict=True):
        assert output.shape in (shape, single)
        np.copyto(output, result, casting="no")


def _run_matmul(program, outputs, inputs):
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


def _bound(run, outputs, inputs):
    def launch(*sides):
        with Binding([], 0):  # The binding around this one gives up, so every call comes here.
            run(*sides)

    return Bound(outputs, inputs, launch, lambda *sides: sides)


def bind_rows(outputs, inputs, program, axes, operator=None):
    return _bound(partial(_run_rows, program, axes), outputs, inputs)


def bind_product(out, inputs, epilogue, tf32):
    return _bound(partial(_run_matmul, epilogue), [out], inputs)
