"""Inputs for matmul's tests, the reference, and the checks that they share."""

import ctypes
import mmap

import ml_dtypes
import numpy as np

import kernels
from benchmarks._choices import BoundCall
from kernels._operands import flat
from kernels.gemm import bind, bind_product
from kernels.gemm._reference import matmul
from nbtune.library import address
from tests.kernels.helpers import assert_close, every_choice, fetch, place, poisoned

BF16 = np.dtype(ml_dtypes.bfloat16)
TF32_STEP = 2.0**-10

LAYOUTS = {
    "rows": lambda x: x,
    "columns": lambda x: np.ascontiguousarray(x.swapaxes(-1, -2)).swapaxes(-1, -2),
    "shifted": lambda x: np.concatenate([x.ravel()[:1], x.ravel()])[1:].reshape(x.shape),
    "strided": lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
}


def is_float(dtype):
    return dtype.kind not in "biu"


def random(shape, dtype="f4", layout="rows", seed=0):
    """Integers cover their dtype's whole range, so that products wrap."""
    generator, dtype = np.random.default_rng([seed, *shape]), np.dtype(dtype)
    if is_float(dtype):
        values = generator.standard_normal(shape)
    elif dtype.kind == "b":
        values = generator.random(shape) < 0.1
    else:
        values = generator.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
    return LAYOUTS[layout](np.asarray(values).astype(dtype))


def pair(m, n, k, dtype="f4", layouts=("rows", "rows"), batch=()):
    a = random((*batch, m, k), dtype, layouts[0], seed=1)
    return a, random((*batch, k, n), dtype, layouts[1], seed=2)


def fenced(x):
    """A copy with the same strides, after whose last element any access crashes the process."""
    span = flat(x)
    size = -(-span.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(address(memory) + size), mmap.PAGESIZE, 0)
    memory[size - span.nbytes : size] = span.view(np.uint8)
    return np.ndarray(x.shape, x.dtype, memory, size - span.nbytes, x.strides)


def expected(a, b, bias=None, tf32=False):
    """The reference, the result's dtype, and the error that rounding can explain."""
    dtype = np.result_type(a, b) if bias is None else np.result_type(np.result_type(a, b), bias)
    if not is_float(np.result_type(a, b)):
        product = a @ b if bias is None else a @ b + bias
        return product.astype("f8") if is_float(dtype) else product, dtype, {}
    step = TF32_STEP if tf32 else 4 * np.finfo(np.result_type(a, b, "f4")).eps
    magnitude = matmul(
        abs(a.astype("f8")),
        abs(b.astype("f8")),
        bias=None if bias is None else abs(np.asarray(bias, "f8")),
    )
    atol = step * magnitude + float(ml_dtypes.finfo(dtype).smallest_subnormal)
    bounds = {"rtol": float(ml_dtypes.finfo(dtype).eps) / 2, "atol": atol}
    return matmul(a, b, bias=bias), dtype, bounds


def check(device, a, b, bias=None):
    """Checks `kernels.matmul`, and returns its result on the host."""
    reference, dtype, tolerance = expected(a, b, bias)
    result = kernels.matmul(
        place(a, device), place(b, device), bias=place(bias, device), device=device
    )
    assert result.dtype == dtype
    assert_close(result, reference, **tolerance, label=f"{a.shape} @ {b.shape}")
    return fetch(result)


def bound(device, a, b, bias=None, precision="ieee"):
    """A product on `device`, whose arrays end where any further access faults."""
    dtype = np.result_type(a, b) if bias is None else np.result_type(a, b, bias)
    out = poisoned(np.matmul(np.zeros(a.shape, "f4"), np.zeros(b.shape, "f4")).shape, dtype, device)
    inputs = [place(x, device) for x in (a, b, bias)]
    if device == "cpu":
        *inputs, out = (x if x is None else fenced(x) for x in (*inputs, out))
    return BoundCall(bind, (None, precision, None), inputs, [out])


def bound_with(epilogue, inputs, out):
    """`epilogue(a @ b, *operands)`, as fused code binds it."""
    return BoundCall(
        lambda layouts, _: bind_product(*layouts.outs, layouts.inputs, epilogue), (), inputs, [out]
    )


def check_every_choice(device, a, b, bias=None, precision="ieee", **replaced):
    """Checks each legal config, and returns their labels."""
    reference, _, tolerance = expected(a, b, bias, precision == "tf32")
    labels = set()
    for label, result in every_choice(bound(device, a, b, bias, precision), **replaced):
        assert_close(result, reference, **tolerance, label=f"{a.shape} @ {b.shape}, {label}")
        labels.add(label)
    return labels
