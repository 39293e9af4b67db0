"""Each piece of NumPy, and of the library, means under tracing what it means without."""

import itertools
import math

import numpy as np
import pytest

import kernels
from kernels._expr import ARITY

from .checks import assert_like_numpy, assert_same, normal

pytestmark = pytest.mark.usefixtures("interpreted")

SCOPE = {"np": np, "kernels": kernels, "math": math, "TABLE": normal(4, 5)}
ARGUMENTS = {
    "x": normal(3, 4, 5),
    "m": normal(5, 4),
    "v": normal(5),
    "h": normal(4, 5, dtype=np.float16),
    "i": (normal(4, 5) * 50).astype(np.int8),
    "u": (np.abs(normal(4, 5)) * 80).astype(np.uint8),
    "odd": np.array([np.nan, np.inf, -np.inf, -0.0, 2.5], np.float32),
    "none": np.zeros((0, 5), np.float32),
    "s": 0.5,
    "n": 3,
}
LINES = """
    np.clip(x, -1, s), x.clip(None, 0), x.clip(min=v), np.clip(odd, -1, 1), np.clip(x, np.nan, 1)
    np.clip(u, -5, 300), np.clip(u, n, 100), np.clip(i, -1, s), np.clip(x, 1, -1), np.clip(s, v, 1)
    np.where(x > 0, x, 0), np.where(x, 1, 2.5), np.where(u > 9, u, n), np.where(v > 0, s, n)
    np.where(n > 2, x, v), np.where(TABLE > 0, s, 1), np.where(x > 0, h, np.float64(1))
    u < 300, u == -n, u > n * 100, i < s, i <= 2**70, u != n**50
    x.astype(np.int16), x.astype("f8"), np.astype(i, bool), x.astype(x.dtype, copy=False) + 1
    np.round(x), x.round(1), np.around(x * 100, -1), np.round(i), np.nan_to_num(odd, nan=s)
    np.zeros_like(x), np.ones_like(i, dtype=float) + v, np.full_like(x, s), np.full_like(x, v)
    np.ones_like(x).sum(1), np.broadcast_to(v, (7, 5)).sum(0), np.broadcast_to(v, (2, 5)) * 2
    np.deg2rad(i), np.degrees(x), np.float_power(u, 2), np.heaviside(odd, s), divmod(i, 7)
    np.logaddexp(odd, odd), np.logaddexp(x, s), np.conjugate(x), x.real, np.add(i, u, dtype="f4")
    x**2, abs(x) ** s, i**n, 2**v, n**v, x**-1, +x, i << 1, i // n, n % (u | 1)
    x.sum(), x.sum((0, 2), keepdims=True), u.sum(0), np.sum(u, 0, np.uint8), x.prod(-1), x.sum(())
    x.mean(1), h.mean(), i.mean(0), x.mean(0, dtype="f8"), x.var(1, ddof=1), x.std(ddof=n), u.std(0)
    odd.max(), np.amin(x, 1), np.ptp(x, 0), x.argmax(), x.T.argmin(), odd.argmax(), i.argmin(0)
    (x > 0).any(1), np.all(u, keepdims=True), np.count_nonzero(i > 0, axis=1), (x > 0).sum(n - 1)
    np.nansum(odd[::4]), np.nanmean(odd[::4], dtype="f8"), np.nanmax(odd), np.nanmin(i, 0)
    np.fmax.reduce(odd), np.fmin.reduce(x, 1), np.logaddexp.reduce(x, 1), np.nanmean(u, 1)
    np.add.reduce(x), np.maximum.reduce(x, axis=None), np.logical_xor.reduce(x > 0, 1)
    np.bitwise_and.reduce(u, keepdims=True), np.multiply.reduce(x, 2, dtype=float)
    np.linalg.norm(x), np.linalg.norm(m, "fro"), np.linalg.norm(i, 1, 0), np.linalg.norm(v, np.inf)
    none + 1, none.sum(0), none.sum(1), none @ m, none.T @ none, none.T.max(0), none.reshape(5, 0)
    x @ m, v @ m, m.T @ v, v @ v, i @ i.T, h @ m, (u > 9) @ (m > 0), x @ TABLE.T, TABLE @ m
    np.dot(x, m), v.dot(v), np.dot(x, s), np.outer(v, m), np.matmul(x, x.mT)
    x.T, x.transpose(1, 0, 2), x.transpose((2, 0, 1)) + 1, np.moveaxis(x, 0, -1), x.swapaxes(0, 1)
    x.reshape(n, -1), (x + 1).reshape((6, 10)), (x + 1).T.ravel(), x.flatten(), np.reshape(x, 60)
    np.expand_dims(x, (0, -1)), x[None].squeeze(0), np.flip(x), np.flip(x * 2, 1) + 1
    x[1], x[-1, ..., None, 1:n], x[:, ::-2], x[2:1], x[0, 1, 2], x[...], (x * 2)[n - 1, 1:]
    np.split(x, 2, axis=1), np.array_split(x * 2, [1, 9], -1), [row * 2 for row in x]
    x.shape, x.ndim, len(x), x.size, np.shape(x), np.size(x, 1), x.itemsize, np.result_type(i, u)
    x + [1, 2, 3, 4, 5], x * TABLE, v * np.arange(5), TABLE * s + x, v * [s, n, s, n, s], TABLE
    x * np.sqrt(s), x * math.sqrt(n), x * n**-0.5, x * np.float32(s), x * (n > 2), i * n**2, s * n
    x * max(s, 1), x * round(s + n), x * (np.float32(2) * s), x * np.exp(np.float32(1) + s)
    x + v if isinstance(v, np.ndarray) and np.isscalar(s) else x, (x > 0) ** 2, (x > 0) ** n
    {"a": x + 1, "b": [x + 1, None, "text"]}
    kernels.sum(x, (0, 1)), kernels.prod(x * 2, 1), kernels.mean(u), kernels.var(x, 1, ddof=1)
    kernels.max(x=x, keepdims=True), kernels.argmin(x, (0, 2)), kernels.reduce(x, np.hypot, 0, 1)
    kernels.std(x, 1, ddof=n), kernels.any(x > 1, 0), kernels.all(u), kernels.logsumexp(x * s, 1)
    kernels.nansum(x, 0), kernels.nanmean(x), kernels.nanmax(odd), kernels.nanmin(x, keepdims=True)
    kernels.softmax(x, 1), kernels.log_softmax(x * s), kernels.softmax(TABLE) + x
    kernels.layer_norm(x, v, v * 2, s), kernels.layer_norm(x, bias=TABLE), kernels.rms_norm(h)
    kernels.matmul(x, m, bias=s, activation="silu") * 2, kernels.matmul(i, i.T, bias=m[0])
"""


@pytest.mark.parametrize("line", [line.strip() for line in LINES.strip().splitlines()])
def test_like_numpy(line):
    assert_like_numpy(eval(f"lambda {', '.join(ARGUMENTS)}: ({line})", SCOPE), *ARGUMENTS.values())


@pytest.mark.parametrize(
    "name", [name for name in ARITY if isinstance(getattr(np, name, 0), np.ufunc)]
)
def test_every_ufunc_has_numpys_dtypes(name):
    ufunc = getattr(np, name)
    fused = kernels.fuse(lambda *args: ufunc(*args))
    arrays = [np.array([1, 2, 3], dtype) for dtype in ("bool", "uint8", "int64", "f2", "f4")]
    others = [()] if ufunc.nin == 1 else [(x,) for x in (2, 0.5, True, np.float64(2), arrays[1])]
    for array, other in itertools.product(arrays, others):
        try:
            with np.errstate(all="ignore"):
                expected = ufunc(*other, array)
        except TypeError:
            with pytest.raises(TypeError):
                fused(*other, array)
        else:
            assert_same(fused(*other, array), expected, f"{other} {array.dtype}")


def test_work_in_place():
    def function(x, v):
        y = alias = x * 2
        y += v.astype(np.float64)
        y[y < 0] = 0.5
        np.tanh(y, out=y)
        total = before = x.sum()
        total += v
        sums = np.zeros_like(v)
        for row in x[0]:
            sums += row
        filled = x.copy()
        filled[:] = v
        return alias, before, total, sums, np.clip(filled, 0, 1, out=filled)

    assert_like_numpy(function, ARGUMENTS["x"], ARGUMENTS["v"])


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("x + m", ValueError),
        ("x @ x", ValueError),
        ("x.sum(3)", np.exceptions.AxisError),
        ("x[3]", IndexError),
        ("x.reshape(7)", ValueError),
        ("none.max(0)", ValueError),
        ("none.argmin()", ValueError),
        ("i ** -n", ValueError),
        ("u + 100 * n", OverflowError),
        ("u - -1", OverflowError),
        ("(x > 0) - (x > 1)", TypeError),
        ("x & x", TypeError),
        ("np.add(i, s, out=i * 2)", TypeError),
        ("x.nothing", AttributeError),
        ("kernels.layer_norm(x, m)", ValueError),
        ("kernels.matmul(x, m, bias=v)", ValueError),
        ("kernels.matmul(x, m, activation='swish')", ValueError),
        ("kernels.depthwise(x, x, stride=0)", ValueError),
        ("kernels.depthwise(x, x, layout='NC')", ValueError),
    ],
)
def test_mistakes_raise_what_they_do_unfused(line, error):
    function = eval(f"lambda {', '.join(ARGUMENTS)}: {line}", SCOPE)
    for each in (function, kernels.fuse(function)):
        with pytest.raises(error):
            each(*ARGUMENTS.values())


def test_scipys_ufuncs():
    special = pytest.importorskip("scipy.special")
    assert_like_numpy(
        lambda x, i: (special.erf(x), special.expit(i)), ARGUMENTS["x"], ARGUMENTS["i"]
    )
