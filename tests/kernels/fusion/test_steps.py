"""What becomes one kernel."""

import numpy as np
import pytest

import kernels
from kernels.fusion._steps import MOST_ARRAYS

from .checks import assert_like_numpy, kinds, normal

X, Y, W, ROW, BIAS = normal(6, 8), normal(6, 8, seed=1), normal(8, 5), normal(8), normal(5)
SQUARE, IMAGES, FILTERS = normal(8, 8), normal(2, 4, 6, 6), normal(4, 3, 3)
CHANNELS = normal(4)


def softmax(x):
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def layer_norm(x, weight):
    mean = np.mean(x, axis=-1)[..., None]
    return (x - mean) / np.sqrt(x.var(axis=-1)[:, None] + 1e-5) * weight + 1


def gelu(x):
    return 0.5 * x * (1 + np.tanh(0.797885 * (x + 0.044715 * x**3)))


def shared(x, w, b):
    y = x @ w + b
    return y, np.maximum(y, 0)


def small_and_large(x, row):
    scale = np.exp(row)
    return scale, x * scale


def depthwise(x, w):
    return kernels.depthwise(x, w, padding=1)


E, M, R, B = "elementwise", "matmul", "reduce", "reduce_broadcasted"
CASES = {
    "a chain": (gelu, [X], [(E, 8)]),
    "several in and out": (lambda x, y, r: (x + y, x * r, x > y), [X, Y, ROW], [(E, 3)]),
    "through a transpose": (lambda x, y: (x * 2).T + y.T, [X, Y], [(E, 2)]),
    "equal work once": (lambda x: np.exp(x) + np.exp(x), [X], [(E, 2)]),
    "dead work never": (lambda x: (np.exp(x), x + 1)[1], [X], [(E, 1)]),
    "outputs of two shapes": (small_and_large, [X, ROW], [(E, 1), (E, 1)]),
    "a shifted copy of itself": (lambda x: (y := x * 2)[1:] - y[:-1], [X], [(E, 1), (E, 1)]),
    "its own transpose": (lambda x: (y := x * 2) + y.T, [SQUARE], [(E, 1), (E, 1)]),
    "an epilogue": (lambda x, w, b: gelu(x @ w + b), [X, W, BIAS], [(M, 10)]),
    "an epilogue's operand": (lambda x, w, b: x @ w - np.abs(b) * 2, [X, W, BIAS], [(M, 4)]),
    "no prologue": (lambda x, w: np.abs(x) @ w, [X, W], [(E, 1), (M, 1)]),
    "two products": (lambda x, y, w: x @ w + y @ w, [X, Y, W], [(M, 1), (M, 2)]),
    "a product that is kept": (shared, [X, W, BIAS], [(M, 2), (E, 1)]),
    "a product that grows": (lambda r, w, b: r @ w + b[:, None], [ROW, W, BIAS], [(M, 1), (E, 1)]),
    "the library's own": (
        lambda x, w, b: kernels.softmax(np.maximum(x @ w + b, 0)),
        [X, W, BIAS],
        [(M, 3), (B, 1)],
    ),
    "after a product": (lambda x, w: softmax(x @ w * 2), [X, W], [(M, 2), (B, 5)]),
    "before and after": (lambda x, y: np.sqrt(((x - y) ** 2).sum(1)) + 1, [X, Y], [(R, 5)]),
    "to one number": (lambda x, y: np.abs(x - y).mean() * 2, [X, Y], [(R, 4)]),
    "an operand for each row": (lambda x, r: x.sum(0) * r, [X, ROW], [(R, 2)]),
    "side by side": (lambda x: (x.min(1), x.argmax(1), x.std(1)), [X], [(R, 3)]),
    "across each other": (lambda x: (x.sum(0), x.sum(1)), [X], [(R, 1), (R, 1)]),
    "one of another": (lambda x: x.sum(1).max(), [X], [(R, 1), (R, 1)]),
    "not for every row": (lambda x, r: x * r.sum(), [X, ROW], [(R, 1), (E, 1)]),
    "softmax": (softmax, [X], [(B, 5)]),
    "layer norm": (layer_norm, [X, ROW], [(B, 8)]),
    "columns": (lambda x: (x - x.mean(0)) / x.std(0), [X], [(B, 4)]),
    "rows against columns": (lambda x: x - x.sum(1), [SQUARE], [(B, 2)]),
    "a row and its total": (lambda x: (x / (s := x.sum(1))[:, None], s), [X], [(B, 2)]),
    "residual and norm": (lambda x, y, r: kernels.rms_norm(x + y, r), [X, Y, ROW], [(B, 2)]),
    "only views": (lambda x: x.T[1:], [X], []),
    "depthwise": (
        lambda x, w, b: np.clip(depthwise(x, w) + b[:, None, None], 0, 6),
        [IMAGES, FILTERS, CHANNELS],
        [(M, 3)],
    ),
    "depthwise and a residual": (
        lambda x, w: np.maximum(depthwise(x, w), 0) + x,
        [IMAGES, FILTERS],
        [(M, 2), (E, 1)],
    ),
    "depthwise and a bias for columns": (
        lambda x, w: depthwise(x, w) + x[0, 0, 0],
        [IMAGES, FILTERS],
        [(M, 1), (E, 1)],
    ),
}


@pytest.mark.parametrize(("function", "args", "expected"), CASES.values(), ids=CASES)
def test_steps(interpreted, function, args, expected):
    assert kinds(function, *args) == expected
    assert_like_numpy(function, *args)


def test_no_kernel_gets_more_arrays_than_cuda_allows(interpreted):
    arrays = [normal(3, seed=seed) for seed in range(100)]
    steps = assert_like_numpy(lambda xs: sum(xs), arrays).plan(arrays).steps
    assert len(steps) == 4
    assert all(len(s._kernel.inputs) + len(s._kernel.outputs) <= MOST_ARRAYS for s in steps)


CHAINS = {
    "elementwise": lambda x: np.abs(x - 0.5) * 0.5,
    "reductions": lambda x: x - x.mean(1, keepdims=True) * 0.5,
    "an epilogue": lambda x: np.tanh(x + 0.5) * 0.5,
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_long_chain_is_cut_into_kernels_that_share_their_code(interpreted, name):
    def iterate(x, turns):
        x = x @ W if name == "an epilogue" else x
        for _ in range(turns):
            x = CHAINS[name](x)
        return x

    fused = assert_like_numpy(iterate, X, 340)
    shorter, longer = fused.plan(X, 170).steps, fused.plan(X, 340).steps
    assert sum(step.num_ops_fused for step in longer) == 1020 + (name == "an epilogue")
    assert max(step.num_ops_fused for step in longer) == max(s.num_ops_fused for s in shorter)
    assert 2 < len(longer) < 30
    assert len({step._kernel.program for step in longer}) <= 4


def test_printing_shows_the_steps_and_the_traffic():
    @kernels.fuse
    def head(x, w, b):
        return kernels.softmax(np.maximum(x @ w + b, 0))

    plan = head.plan(X, W, BIAS)
    result = 6 * 5 * 4
    first = X.nbytes + W.nbytes + BIAS.nbytes + result
    traffic = [(step.nbytes, step.nbytes_unfused) for step in plan.steps]
    assert traffic == [(first, first + 4 * result), (2 * result, 2 * result)]
    assert str(plan).splitlines() == [
        "Plan head(x: float32[6, 8], w: float32[8, 5], b: float32[5])",
        "  1. matmul -> float32[6, 5]: matmul, add, maximum",
        "  2. reduce_broadcasted -> float32[6, 5]: softmax",
        "4 operations in 2 kernels. Memory traffic: 732 B, against 1.21 kB unfused (40% saved)",
    ]


def test_the_source_can_be_read():
    plan = kernels.fuse(lambda x, w, scale: np.tanh(x @ w * scale)).plan(X, W, 0.5)
    assert plan.source.splitlines() == [
        "# matmul over [6, 5]",
        "# x0 = matmul(x: float32[6, 8], w: float32[8, 5])",
        "# x1 = scale: float32, by value",
        "def program(x0: float32, x1: float32):",
        "    t0: float32 = x0 * x1",
        "    t1: float32 = tanh(t0)",
        "    return t1",
    ]
