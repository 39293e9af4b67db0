"""The public functions' arguments, right and wrong."""

import operator

import numpy as np
import pytest

import kernels
from kernels.reduction._reference import reference
from tests.kernels.helpers import assert_close, both_devices, place, poisoned

from .forcing import random

X = random((19, 100))


@both_devices
def test_out_is_filled_and_returned(device):
    x, out = place(X, device), place(poisoned((38, 1), np.float32)[::2], device)
    assert kernels.sum(x, 1, keepdims=True, out=out) is out
    assert_close(out, X.sum(1, float, keepdims=True), atol=1e-5)


@both_devices
def test_softmax_in_place(device):
    x = place(X.copy(), device)
    assert kernels.softmax(x, out=x, device=device) is x
    assert_close(x, reference("softmax", X.astype(float)), rtol=1e-6)


def test_results_are_laid_out_like_numpys():
    x = random((3, 4, 5)).transpose(2, 0, 1)
    assert kernels.sum(x, 1, device="cpu").strides == x.sum(1).strides
    assert type(kernels.sum(X, device="cpu")) is np.float32


def test_softmax_of_integers_is_float64():
    result = kernels.softmax([1, 2, 3], device="cpu")
    assert_close(result, reference("softmax", np.arange(3.0)), rtol=1e-15)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: kernels.sum(X, 2), np.exceptions.AxisError, "axis 2 is out of bounds"),
        (lambda: kernels.sum(X, (1, -1)), ValueError, "duplicate value in 'axis'"),
        (lambda: kernels.sum(X, 1.0), TypeError, "axis must be None, an integer"),
        (lambda: kernels.sum(X, (True,)), TypeError, "axis must be None, an integer"),
        (lambda: kernels.max(X + 1j), TypeError, "x has dtype complex64"),
        (lambda: kernels.softmax(X + 1j), TypeError, "x has dtype complex64"),
        (lambda: kernels.var(X, ddof="1"), TypeError, "ddof must be a real number"),
        (lambda: kernels.argmax(X, 1, out=X[:, 0]), TypeError, "out must .* dtype int64"),
        (lambda: kernels.layer_norm(X, X[0, 1:]), ValueError, r"weight must .* shape \(100,\)"),
        (lambda: kernels.layer_norm(X, X[0], X), ValueError, r"bias must .* shape \(100,\)"),
        (lambda: kernels.layer_norm(X, 2.0), ValueError, r"weight must .* shape \(100,\)"),
        (lambda: kernels.rms_norm(X, eps=-1), ValueError, "eps must not be negative"),
        (lambda: kernels.rms_norm(1.0), ValueError, "x must have at least one axis"),
        (lambda: kernels.reduce(X, "add", 0), TypeError, "op must be a function"),
        (lambda: kernels.reduce(X, lambda a: a, 0), TypeError, "op must take two values"),
        (lambda: kernels.reduce(X, np.exp, 0), TypeError, "op must take two values"),
        (lambda: kernels.reduce(X, np.add, None), TypeError, "identity must be a real number"),
        (lambda: kernels.reduce(X, np.add, 5), ValueError, "identity must leave values unchanged"),
        (lambda: kernels.reduce([1], min, np.inf), ValueError, "identity must be .* int64"),
        (lambda: kernels.reduce(X, operator.sub, 0), ValueError, "associative and commutative"),
        (lambda: kernels.reduce(X, operator.xor, 0), TypeError, "op xor needs integers"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
