"""Each primitive in a plain `@cuda.jit` kernel, as a user would write it."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from numba import cuda, float32
from numba.core.errors import TypingError

from kernels import primitives as p
from kernels.primitives import index, load, pointer, registers, store, unroll
from tests import standin
from tests.kernels.helpers import compile_for, fetch, launched_kernels, place, poisoned

BF16 = np.dtype(ml_dtypes.bfloat16)
jit = cuda.jit(lto=False)


def run(kernel, threads, *arrays):
    """Launches one block. Returns the last array as the kernel left it, and the kernel."""
    on_device = [place(array, "cuda") for array in arrays]
    with launched_kernels() as launched:
        kernel[1, threads](*on_device)
    return fetch(on_device[-1]), launched[0]


@jit
def copy_eights(x, out):
    i = index(cuda.threadIdx.x) * 8
    store(pointer(out) + i, load(pointer(x) + i, 8, i < x.size, 1), i < out.size)


@pytest.mark.parametrize(
    ("source", "target"),
    [("?", "i2"), ("i1", "f2"), (BF16, "f8"), ("f2", "u1"), ("c8", "c16"), ("u8", "?")],
)
def test_vectors_convert_and_predicates_keep_them_in_bounds(source, target):
    x = (np.arange(16) * 7 % 50).astype(source)
    result, _ = run(copy_eights, 32, x, poisoned(24, target))
    np.testing.assert_array_equal(result, np.append(x.astype(target), np.ones(8, target)))


@pytest.mark.parametrize("half", [np.dtype("f2"), BF16])
def test_halves_round_to_nearest_even_in_128_bit_accesses(half):
    step = float(ml_dtypes.finfo(half).eps)
    edges = [np.nan, np.inf, -np.inf, 3.4e38, 1e-41, 6e-8, -0.0, 65520]
    x = np.array([*edges, *(1 + np.arange(24) * step / 4)], np.float32)
    result, kernel = run(copy_eights, 4, x, poisoned(32, half))
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(result.astype("f8"), x.astype(half).astype("f8"))
    for sass in compile_for(kernel).values():
        assert (sass.count("LDG"), sass.count("LDG.128"), sass.count("STG.128")) == (2, 2, 1)


def test_index_arithmetic_is_32_bits_wide_until_it_meets_an_int64():
    @jit
    def kernel(given, out):
        i, total = index(given[0]), index(0)
        for j in p.index_range(3, i, 4):
            total += j
        values = total, i // 4, i % 4, -5 + min(i, 2), max(i, 30) << 1, (i ^ 1) & 7, i * given[1]
        for j in unroll(6):
            out[j] = values[:6][j]
        out[6] = values[6]
        out[7] = (pointer(given) + 1)[index(0) - 1]

    result, compiled = run(kernel, 1, np.array([13, 2**40]), poisoned(8, "i8"))
    assert result.tolist() == [3 + 7 + 11, 3, 1, -3, 60, 4, 13 * 2**40, 13]
    assert compiled.library.get_asm_str().count("mul.lo.s64") == 1


def test_large_tiles_stay_in_float32_registers():
    @jit
    def kernel(x, out):
        tile = registers(96, x)
        for k in p.index_range(x.size):
            for i in unroll(96):
                if i == 5:
                    continue
                tile[i] = p.fma(tile[i], 0.5, pointer(x)[k] * p.convert(i, x))
        for i in unroll(0, 96, 4):  # ends in a loop, which once cost the outer one its mark
            if p.is_aligned(pointer(out) + i, 4):
                store(pointer(out) + i, load(tile + i, 4))
            else:
                for j in unroll(4):
                    store(pointer(out) + i + j, (tile[i + j],), i + j < out.size)

    result, compiled = run(kernel, 1, np.array([4, 1], "f4"), poisoned(97, "f4")[1:])
    np.testing.assert_array_equal(result, np.where(np.arange(96) == 5, 0, np.arange(96) * 3))
    for sass in compile_for(compiled, [(7, 5), (12, 0)]).values():
        assert (sass.stack_bytes, sass.float64_instructions) == (0, 0)


@pytest.mark.parametrize("dtype", ["?", "i1", "f4", "i8", "c16"])
def test_shuffles_and_fma_take_any_scalar(dtype):
    @jit
    def kernel(x, out):
        lane = cuda.threadIdx.x
        value = x[lane]
        out[0, lane] = p.shuffle(value, 3, 8)
        out[1, lane], source = p.shuffle_xor((value, lane), 5)
        out[2, lane] = p.shuffle_down(value, 2, 16)
        out[3, lane] = p.shuffle_up(value, 1)
        out[4, lane] = p.fma(value, x[source], x[0])

    lanes = np.arange(32)
    x = ((lanes % 5 - 2) * {"i8": 2**33 + 1, "c16": 1 + 2j}.get(dtype, 1)).astype(dtype)
    down = np.where(lanes % 16 < 14, lanes + 2, lanes)
    sources = [lanes // 8 * 8 + 3, lanes ^ 5, down, np.maximum(lanes - 1, 0)]
    result, _ = run(kernel, 32, x, poisoned((5, 32), dtype))
    np.testing.assert_array_equal(result, [*x[sources], x * x[lanes ^ 5] + x[0]])


def test_async_copies_land_in_shared_memory_with_zeros_where_invalid():
    @jit
    def kernel(x, out):
        room, i = p.shared(128, x), index(cuda.threadIdx.x) * 4
        p.copy_async(room + i, pointer(x) + i, 4, i < x.size)
        p.commit_copies()
        p.wait_copies(0)
        cuda.syncthreads()
        store(pointer(out) + i, load(room + (124 - i), 4))

    x = np.arange(1, 101, dtype="f4")
    result, _ = run(kernel, 32, x, poisoned(128, "f4"))
    np.testing.assert_array_equal(result, np.pad(x, (0, 28)).reshape(32, 4)[::-1].ravel())


@jit
def half_product(a, b, out):
    lane = index(cuda.threadIdx.x)
    left, right = p.shared(256, a), p.shared(128, b)
    store(left + lane * 8, load(pointer(a) + lane * 8, 8))
    store(right + lane * 4, load(pointer(b) + lane * 4, 4))
    cuda.syncwarp()
    sums = registers(4, float32)
    rows = p.load_matrices(left + (lane % 16 * 16 + lane // 16 * 8), 4)
    p.mma(sums, rows, p.load_matrices(right + lane % 16 * 8, 2, True), a)
    store(pointer(out) + lane * 2, load(sums, 2))
    store(pointer(out) + (64 + lane * 2), load(sums + 2, 2))


def needs_ampere():
    if cuda.get_current_device().compute_capability < (8, 0):
        pytest.skip("these tensor cores came with sm_80")


@pytest.mark.parametrize("half", [np.dtype("f2"), BF16])
def test_fragments_multiply(half):
    if half == BF16:
        needs_ampere()
    random = np.random.default_rng(0)
    a, b = random.integers(-9, 9, (16, 16)), random.integers(-9, 9, (16, 8))
    result, _ = run(half_product, 32, a.astype(half), b.astype(half), poisoned((16, 8), "f4"))
    np.testing.assert_array_equal(result, a @ b)


def test_tf32_fragments_are_rounded_not_truncated():
    needs_ampere()

    @jit
    def kernel(a, b, out):
        r, w = cuda.threadIdx.x // 4, cuda.threadIdx.x % 4
        tf32, sums = p.round_to_tf32, registers(4, float32)
        left = tf32(a[r, w]), tf32(a[r + 8, w]), tf32(a[r, w + 4]), tf32(a[r + 8, w + 4])
        p.mma(sums, left, (tf32(b[w, r]), tf32(b[w + 4, r])), float32)
        for i in unroll(4):
            out[r + i // 2 * 8, 2 * w + i % 2] = sums[i]

    random = np.random.default_rng(0)
    a, b = random.integers(1, 9, (16, 8)), random.integers(-9, 9, (8, 8))
    result, _ = run(kernel, 32, (a - 1e-4).astype("f4"), b.astype("f4"), poisoned((16, 8), "f4"))
    np.testing.assert_array_equal(result, a @ b)


def test_mistakes_are_explained():
    x = cuda.device_array(8, "f4")
    with pytest.raises(TypingError, match="count must be a literal or a config value"):
        jit(lambda x: store(pointer(x), load(pointer(x), x.size)))[1, 1](x)
    with pytest.raises(TypingError, match=r"takes a pointer.*pass pointer\(array\)"):
        jit(lambda x: store(x, (1,)))[1, 1](x)


@pytest.mark.sweep
@pytest.mark.standin
def test_the_fallbacks_for_sm_75():
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "halves or async or multiply"]
    done = subprocess.run(command, env=standin.environment(devices="T4"), capture_output=True)
    assert b"4 passed, 1 skipped" in done.stdout, done.stdout.decode()
