"""A plan never serves a call for which the function would do something else."""

import enum
import functools
import types
from typing import NamedTuple

import numpy as np
import pytest

import kernels

from .checks import assert_like_numpy, assert_same, normal

pytestmark = pytest.mark.usefixtures("interpreted")

X = normal(3)


class Plain:
    def __call__(self, x):
        return x * self.w


class Slotted:
    __slots__ = ("w",)
    __call__ = Plain.__call__


class WithProperty(Plain):
    w = property(lambda self: self._w[::1], lambda self, w: setattr(self, "_w", w))


class LikeTorch(Plain):
    def __init__(self):
        vars(self)["buffers"] = {}

    def __setattr__(self, name, value):
        self.buffers[name] = value

    def __getattr__(self, name):
        if name not in self.buffers:
            raise AttributeError(name)
        return self.buffers[name]


WAYS = {
    "closure": lambda layer: kernels.fuse(lambda x: x * layer.w),
    "object": kernels.fuse,
    "method": lambda layer: kernels.fuse(layer.__call__),
    "partial": lambda layer: kernels.fuse(functools.partial(Plain.__call__, layer)),
    "argument": lambda layer: functools.partial(kernels.fuse(lambda f, x: f[0](x)), [layer]),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", [Plain, Slotted, WithProperty, LikeTorch])
def test_an_attribute_that_is_bound_anew(kind, way, monkeypatch):
    traces, trace = [], kernels.fusion._fuse.trace
    monkeypatch.setattr("kernels.fusion._fuse.trace", lambda *a: traces.append(1) or trace(*a))
    layer = kind()
    fused = WAYS[way](layer)
    for seed in range(2):
        layer.w = normal(3, seed=seed)
        for _ in range(2):
            assert_same(fused(X), X * layer.w)
    assert len(traces) == 2


@pytest.mark.parametrize("owner", [type("Options", (), {}), types.ModuleType("options")])
def test_an_attribute_of_a_class_or_a_module(owner):
    seen = owner() if isinstance(owner, type) else owner
    fused = kernels.fuse(lambda x: x * seen.gain)
    for owner.gain in (2.0, 3.0):
        assert_same(fused(X), X * owner.gain)


class Scale(NamedTuple):
    w: np.ndarray

    def apply(self, x):
        return x * self.w


class Shift(NamedTuple):
    w: np.ndarray

    def apply(self, x):
        return x + self.w


First, Second = enum.IntEnum("First", "A"), enum.IntEnum("Second", "A")


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (lambda x, layer: layer.apply(x), [Scale(X), Shift(X)]),
        (lambda x, mode: x + (mode is First.A), [First.A, Second.A]),
        (lambda x, table: x + isinstance(next(iter(table)), bool), [{1: None}, {True: None}]),
    ],
)
def test_equal_arguments_of_different_types(function, values):
    fused = kernels.fuse(function)
    for value in values * 2:
        assert_same(fused(X, value), function(X, value))
    with pytest.raises(ValueError, match="make a plan for these arguments"):
        fused.plan(X, values[0])(X, values[1])


def test_a_0d_array_is_written_and_a_scalar_is_replaced():
    def function(x):
        y, z, total, first = np.zeros_like(x[0]), np.ones_like(x[0]), x.sum(), x[0]
        same_z, old_total = z, total
        np.matmul(x, x, out=y)
        z += np.float64(2)
        total += np.float64(2)
        first *= 2
        return y * 1, same_z * 1, total, old_total, first

    assert_like_numpy(function, X)


def through_a_view(x):
    y = x * 1
    z = y[0, ...]
    z += 5
    return y


def scalar_or_array(x):
    y = (x * 1)[:1].reshape(())
    y += 1
    return y


def new_shape(x):
    y = x * 1
    y.shape = (3, 1)
    return y + x


@pytest.mark.parametrize("function", [through_a_view, scalar_or_array, new_shape])
def test_a_write_that_cannot_be_followed_is_refused(function):
    with pytest.raises(TypeError, match="cannot trace"):
        kernels.fuse(function)(X)
