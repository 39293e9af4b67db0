"""Runs a program over arrays, through `apply`, on the CPU or on CUDA."""

import numpy as np
from numba import njit

from kernels._expr import apply, dtype_of
from kernels._operands import bits
from kernels._simd import load, staged, store


@staged
def _read(arrays, i, lanes):
    return [load(array, i, lanes) if lanes > 1 else array[i] for array in arrays]


@staged
def _write(arrays, i, values):
    for array, value in zip(arrays, values if isinstance(values, tuple) else [values], strict=True):
        store(array, i, value) if value.lanes else array.__setitem__(i, value)


def _on_cpu(program, inputs, outputs, lanes):
    @njit
    def kernel(inputs, outputs):
        for i in range(0, inputs[0].size, lanes):
            _write(outputs, i, apply(program, _read(inputs, i, lanes)))

    kernel(tuple(inputs), tuple(outputs))


def _on_cuda(program, inputs, outputs):
    from numba import cuda

    @cuda.jit
    def kernel(inputs, outputs):
        for i in range(cuda.threadIdx.x, inputs[0].size, 32):
            _write(outputs, i, apply(program, _read(inputs, i, 1)))

    kernel[1, 32](tuple(inputs), tuple(outputs))


def run(program, inputs, target):
    """The program's outputs for 1-D inputs. `target` is "cuda", or the CPU's number of lanes."""
    size = inputs[0].size
    padded = [bits(np.resize(array, -(-size // 64) * 64)) for array in inputs]
    outputs = [np.zeros(padded[0].size, dtype_of(name)) for name in program.output_dtypes]
    if target == "cuda":
        _on_cuda(program, padded, map(bits, outputs))
    else:
        _on_cpu(program, padded, map(bits, outputs), target)
    return [output[:size] for output in outputs]
