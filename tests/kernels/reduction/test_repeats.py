"""A call like an earlier one skips the checks, which must never change what it does."""

import numpy as np
import pytest

import kernels
import nbtune
from kernels.reduction._reference import reference
from tests.kernels.helpers import assert_close, poisoned, repeats_only
from tests.kernels.reduction.forcing import random


@pytest.fixture(autouse=True)
def _untuned_on_the_cpu():
    with nbtune.settings(mode="off", device="cpu"):
        yield


def check(name, x, *args, out=None, **options):
    expected = reference(name, x.astype("f8"), *args, **options)
    result = getattr(kernels, name)(x, *args, out=out, **options)
    assert out is None or result is out
    assert_close(np.asarray(result), np.asarray(expected), rtol=1e-5, atol=1e-5)
    return result


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sum", {"axis": 1}),
        ("max", {"axis": None}),
        ("var", {"axis": (0,), "ddof": 1, "keepdims": True}),
        ("softmax", {"axis": 0}),
        ("layer_norm", {"bias": random(40), "eps": 0.5}),
    ],
)
@pytest.mark.parametrize("order", "CF")
def test_a_repeat_reads_its_own_arrays_and_skips_the_checks(name, options, order):
    one, two = (random((6, 5, 40), seed=seed).copy(order) for seed in range(2))
    first = check(name, one, **options)
    check(name, one, out=poisoned(first.shape, "f4"), **options)
    with repeats_only():
        second = check(name, two, **options)
        check(name, two, out=poisoned(first.shape, "f4"), **options)
    assert (type(second), second.strides) == (type(first), first.strides)
    assert not np.shares_memory(first, second)


def test_a_repeat_follows_its_options():
    x = random((40, 40))
    for value in 0, 1, 0, 1:
        check("sum", x, value)
        check("var", x, 1, ddof=value)
        check("layer_norm", x, eps=value)
    with pytest.raises(TypeError, match="axis"):
        kernels.sum(x, True)


def test_an_option_that_can_change_is_read_every_time():
    class Axis:
        def __index__(self):
            return self.number

    x, axis = random((40, 40)), Axis()
    for axis.number in 0, 1:
        check("sum", x, (axis,))


def test_a_call_that_needs_a_copy_or_a_warning_gets_it_every_time():
    for _ in range(2):
        x = random((40, 40))
        check("softmax", x, out=poisoned(x.shape, "f4"))
        check("softmax", x, out=x[::-1])
        check("softmax", x, out=x)
        check("sum", x[::-1], 1)
        assert kernels.sum(x * 1j) == pytest.approx(40j)
        with pytest.warns(RuntimeWarning, match="Degrees of freedom"):
            kernels.var(x, 1, ddof=40)
        with pytest.warns(RuntimeWarning, match="empty slice"):
            kernels.mean(x[:0], 0)


@pytest.mark.parametrize("axis", [(True,), (1.0,), np.array([0, 1])])
def test_a_wrong_axis_is_refused_after_a_right_one_that_equals_it(axis):
    x = np.ones((3, 4), np.float32)
    kernels.sum(x, (1,), device="cpu")
    with pytest.raises(TypeError, match="axis must be"):
        kernels.sum(x, axis, device="cpu")


@pytest.mark.filterwarnings("error::FutureWarning")
def test_what_broadcast_arrays_made_is_read_without_a_warning():
    x, _ = np.broadcast_arrays(random(5)[None], np.ones((5, 5)))
    for _ in range(2):
        assert_close(kernels.sum(x, 0, device="cpu"), 5.0 * x[0].astype(float), rtol=1e-6)
