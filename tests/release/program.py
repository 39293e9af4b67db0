"""A user's program, written for release 0.1.0. After changing its code, run `write.py`."""

import math

import numpy as np
from numba import cuda, njit, prange
from numba.extending import overload, register_jitable

import kernels
import kernels.primitives
import nbtune
from kernels.primitives import fma, index, load, pointer, registers, store, unroll
from nbtune import Config, OperationSet, autotune, bucket, cdiv, constexpr, heuristics, space

WEIGHTS = np.array([1.0, 2.0, 3.0], np.float32)
OFFSET = 5


@njit(fastmath=True)
def weighed(value):
    return value * WEIGHTS.sum()


@register_jitable
def shifted(value):
    return value + OFFSET


def negated(value):
    raise NotImplementedError


@overload(negated)
def _negated(value):
    return lambda value: -value


@autotune(space(STEP=[1, 2, 3]), key=[bucket("x")], when=lambda meta: meta["STEP"] != 3)
@njit
def with_helpers(x, out, STEP):
    for start in range(0, x.size, STEP):
        for i in range(start, min(start + STEP, x.size)):
            out[i] = negated(shifted(weighed(x[i])))


def scaled_by(factor):
    @autotune([Config(PARTS=1), Config(PARTS=4)], key=["x"])
    @njit(parallel=True)
    def closure(x, out, PARTS):
        size = cdiv(x.size, PARTS)
        for part in prange(PARTS):
            for i in range(part * size, min(x.size, (part + 1) * size)):
                out[i] = factor * x[i]

    return closure


tripled = scaled_by(3)


@cuda.jit(device=True)
def root(value):
    return math.sqrt(value * value)


@autotune(
    space(ITEMS=[1, 2], block=[32, 2048]),  # The larger block is stored as refused.
    key=["x"],
    grid=lambda meta: cdiv(meta["x"].size, meta["block"] * meta["ITEMS"]),
)
@heuristics({"EVEN": lambda meta: meta["x"].size % 2 == 0})
@cuda.jit
def through_shared(x, out, ITEMS, EVEN, BIAS: constexpr = 1):
    tile = cuda.shared.array((32, ITEMS), np.float32)
    for j in range(ITEMS):
        i = cuda.grid(1) * ITEMS + j
        if i < x.size:
            tile[cuda.threadIdx.x, j] = root(x[i])
            out[i] = tile[cuda.threadIdx.x, j] + BIAS + EVEN


@autotune(
    space(WIDTH=[2, 4], block=[32]),
    key=["x"],
    grid=lambda meta: cdiv(meta["x"].size, meta["block"] * meta["WIDTH"]),
)
@cuda.jit
def with_primitives(x, out, WIDTH):
    i = (index(cuda.blockIdx.x) * cuda.blockDim.x + cuda.threadIdx.x) * WIDTH
    tile = registers(WIDTH, x)
    store(tile, load(pointer(x) + i, WIDTH, i < x.size))
    for j in unroll(WIDTH):
        tile[j] = fma(tile[j], 0.5, kernels.primitives.shuffle_xor(np.float32(1), 1))
    store(pointer(out) + i, load(tile, WIDTH), i < x.size)


PRIMITIVES = tuple(getattr(kernels.primitives, name) for name in """
    commit_copies convert copy_async fma index index_range is_aligned load load_matrices mma pointer
    registers round_to_tf32 shared shuffle shuffle_down shuffle_up shuffle_xor store unroll
    wait_copies
""".split())  # fmt: skip  # noqa: SIM905


@autotune([{"SPARE": 0}, {"SPARE": 1}], key=["x"])
def naming_every_primitive(x, out, SPARE):
    out[:] = x + len(PRIMITIVES)


@cuda.jit
def add_two(x, out):
    i = cuda.grid(1)
    if i < x.size:
        out[i] = x[i] + 2


@autotune(space(THREADS=[32, 64]), key=["x"])
def launcher(x, out, THREADS):
    add_two[nbtune.cdiv(x.size, THREADS), THREADS](x, out)


squares = OperationSet("squares", key=["x"], reference=lambda x, out: x * x)


@squares.candidate
def by_numpy(x, out):
    np.multiply(x, x, out=out)


@squares.candidate
def wrongly(x, out):  # Stored as having failed the check.
    out[:] = x


@squares.candidate
@autotune(space(BACKWARDS=[False, True]))
@njit
def by_loop(x, out, BACKWARDS):
    for i in range(x.size):
        j = x.size - 1 - i if BACKWARDS else i
        out[j] = x[j] ** 2


@kernels.fuse
def head(x, w):
    return kernels.softmax(np.maximum(x @ w + WEIGHTS, 0)) * 2, (x * x).sum(axis=1)


X = np.arange(256, dtype=np.float32)
CALLS = [  # Each kernel, whether it takes device arrays, and what it makes of X.
    (with_helpers, False, -(6 * X + 5)),
    (tripled, False, 3 * X),
    (through_shared, True, X + 2),
    (with_primitives, True, X / 2 + 1),
    (naming_every_primitive, False, X + 21),
    (launcher, True, X + 2),
    (squares, False, X * X),
]
MATRICES = np.sin(X[:48]).reshape(6, 8), np.cos(X[:24]).reshape(8, 3)


def arguments(on_device):
    return [cuda.to_device(each) if on_device else each for each in (X, np.zeros_like(X))]


def call_own_kernels():
    for kernel, on_device, expected in CALLS:
        x, out = arguments(on_device)
        kernel(x, out)
        np.testing.assert_allclose(out.copy_to_host() if on_device else out, expected, rtol=1e-6)


def call_the_library():
    x, w = MATRICES
    image, filters = X.reshape(1, 4, 8, 8), X[:72].reshape(3, 3, 8)
    kernels.sum(x, axis=0, device="cpu")
    kernels.matmul(x, w, activation="relu", device="cuda")
    kernels.depthwise(image, filters, padding=1, layout="NHWC", device="cpu")
    head(x, w, device="cpu")
