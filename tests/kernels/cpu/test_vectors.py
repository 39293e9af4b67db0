"""Vectors, pointers and staged functions against NumPy."""

import ctypes
import mmap
import os
import pickle
import subprocess
import sys
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest
from numba import njit
from numba.core.errors import TypingError

from kernels import _simd as simd
from kernels._simd import as_storage, load, pointer, staged, store

LANES = simd.lanes_of(np.float32)


@njit
def copy(source, target, n):
    for i in range(0, n, LANES):
        store(target, i, load(source, i, LANES, n - i), n - i)


def test_operators_follow_numpy_and_scalars_do_not_widen():
    @njit
    def kernel(x, y, out):
        a, b = load(x, 0, 8), load(y, 0, 8)
        c = 0.1 * a - b / 3
        c += abs(-a)
        store(out, 0, c)
        store(out, 8, simd.where((a < b) & ~(a == 0), a, 7))
        store(out, 16, simd.minimum(a, b))
        store(out, 24, simd.maximum(a, b))
        store(out, 32, simd.cast(simd.bitcast(a, np.int32) >> 23, np.float32))

    x = np.array([1, -2, 0, np.nan, 5, np.inf, 7, 8], np.float32)
    y = np.array([3, 1, 4, 1, np.nan, 9, 2, 6], np.float32)
    out = np.empty((5, 8))
    kernel(x, y, out)
    first = 0.1 * x - y / 3 + abs(x)
    chosen = np.where((x < y) & (x != 0), x, 7)
    expected = [first, chosen, np.minimum(x, y), np.maximum(x, y), x.view(np.int32) >> 23]
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize(
    ("source", "target"),
    [("?", "f4"), ("i1", "i8"), ("u1", "f8"), ("f8", "i2"), ("f4", "?"), ("u8", "f2")],
)
def test_stores_convert_as_astype_does(source, target):
    x = np.array([0, 1, 100, -3 if source[0] in "if" else 200, 7] * 5).astype(source)
    out = np.ones(x.size, target)
    copy(x, as_storage(out), x.size)
    np.testing.assert_array_equal(out, x.astype(target))


def test_every_float16_converts_exactly_and_ties_round_to_even():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    wide = np.empty(halves.size, np.float32)
    copy(as_storage(halves), wide, wide.size)
    np.testing.assert_array_equal(wide, halves.astype(np.float32))

    finite = np.sort(wide[np.isfinite(wide)])
    ties = (finite[1:] + finite[:-1]) / 2
    edges = np.array([65519.9, 65520, 1e30, 1e-30], np.float32)
    x = np.concatenate([wide, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), edges])
    out = np.empty(x.size, np.float16)
    copy(x, as_storage(out), x.size)
    with np.errstate(over="ignore", invalid="ignore"):
        np.testing.assert_array_equal(out, x.astype(np.float16))


def test_every_bfloat16_converts_exactly_and_ties_round_to_even():
    upper = np.arange(1 << 16, dtype=np.uint32) << 16
    x = (upper[:, None] | np.array([0, 0x7FFF, 0x8000, 0x8001], np.uint32)).ravel().view(np.float32)
    out, back = np.empty(x.size, ml_dtypes.bfloat16), np.empty_like(x)
    copy(x, as_storage(out), x.size)
    copy(as_storage(out), back, x.size)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(back, x.astype(ml_dtypes.bfloat16).astype(np.float32))


def test_pickling_bfloat16_storage_leaves_the_plain_dtype_alone():
    x = np.ones(3, ml_dtypes.bfloat16)
    assert pickle.loads(pickle.dumps(as_storage(x))).dtype.names == as_storage(x).dtype.names
    assert pickle.loads(pickle.dumps(x)).dtype.names is x.dtype.names is None


@pytest.mark.skipif(sys.platform != "linux", reason="needs mprotect")
def test_masked_lanes_do_not_touch_memory():
    pages = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), np.float32)
    guard = ctypes.c_void_p(pages.ctypes.data + mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(guard, mmap.PAGESIZE, 0) == 0
    last = pages[: pages.size // 2][-3:]
    copy(np.array([1, 2, 3], np.float32), last, 3)
    out = np.zeros(4, np.float32)
    copy(last, out, 3)
    assert out.tolist() == [1, 2, 3, 0]


def test_fill_gather_and_pointer_arithmetic():
    @njit
    def kernel(x, out, n):
        p = pointer(x) + 2
        store(out, 0, simd.gather(p, 1, -1, 4, mask=n))
        room = simd.scratch(4, np.float32)
        simd.prefetch(p, 1 << 40)
        simd.store_streaming(room, 0, load(p, 0, 4, n, fill=-np.inf))
        simd.fence()
        room[0] = p[-1]
        v = load(room, 0, 4)
        return v[0], v[1], v[2], v[n]

    out = np.empty(4, np.float32)
    assert kernel(np.arange(8, dtype=np.float32), out, 3) == (1, 3, 4, -np.inf)
    assert out.tolist() == [3, 2, 1, 0]


@simd.compile_time
@dataclass(frozen=True)
class Shape:
    rows: int
    columns: int


SHAPE = Shape(3, 2)


@staged
def product(a, b, depth, shape):
    def step(k, tile):
        columns = [load(b, (k * shape.columns + j) * 4, 4) for j in range(shape.columns)]
        return [
            [simd.fma(a[i * depth + k], v, t) for v, t in zip(columns, row, strict=True)]
            for i, row in enumerate(tile)
        ]

    return simd.loop(0, depth, step, simd.full_tile(0, shape.rows, shape.columns, 4, a.dtype))


@staged
def store_rows(out, tile, rows):
    for i, row in enumerate(tile):
        with simd.when(i < rows):
            for j, vector in enumerate(row):
                store(out, (i * len(row) + j) * 4, vector)


def test_a_register_tile_passes_between_staged_functions():
    @njit
    def kernel(a, b, out, rows):
        store_rows(out, product(a, b, len(b), SHAPE), rows)

    a, b, out = np.arange(15.0).reshape(3, 5), np.arange(40.0).reshape(5, 8), np.zeros((3, 8))
    kernel(a, b, out, 2)
    np.testing.assert_array_equal(out, (a @ b) * [[1], [1], [0]])


def test_transpose():
    @staged
    def transposed(x, out):
        for i, row in enumerate(simd.transpose([load(x, i * 8, 8) for i in range(8)])):
            store(out, i * 8, row)

    x, out = np.arange(64, dtype=np.float32).reshape(8, 8), np.empty((8, 8), np.float32)
    njit(lambda x, out: transposed(x, out))(x, out)
    np.testing.assert_array_equal(out, x.T)


def test_branching_on_a_run_time_value_is_explained():
    @staged
    def sign(value):
        return 1 if value > 0 else -1

    with pytest.raises(TypingError, match="only known at run time"):
        njit(lambda x: sign(x))(1.0)
    with pytest.raises(RuntimeError, match="code that Numba compiles"):
        simd.broadcast(1.0, 4)


@pytest.mark.sweep
def test_without_avx():
    command = [sys.executable, "-m", "pytest", "-q", __file__]
    environment = {**os.environ, "NUMBA_CPU_NAME": "generic"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_large_scratch_memory_is_off_the_stack_and_freed_however_a_kernel_ends():
    @njit
    def kernel(n):
        total = 0.0
        for i in range(n):
            if i == 2:
                raise ValueError
            room = simd.scratch(1 << 24, np.float64)  # 128 MiB, of which a page is touched.
            room[i] = simd.address(room) % 64 + 1
            total += room[0]
        return total

    def mapped_pages():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[0])

    assert (kernel(0), kernel(2)) == (0, 2)
    before = mapped_pages()
    for _ in range(20):
        kernel(2)
        with pytest.raises(ValueError):
            kernel(3)
    assert (mapped_pages() - before) * mmap.PAGESIZE < 1 << 30
