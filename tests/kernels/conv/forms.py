"""Convolutions of any rank with their gradients, checked against the float64 reference."""

import math
from dataclasses import dataclass

import numpy as np

import kernels
import nbtune
from benchmarks._choices import BoundCall
from kernels.conv import ConvOptions, bind
from kernels.conv import _reference as reference
from kernels.conv._backward import transposed
from kernels.conv._forward import back_end, problem_of
from tests.kernels.conv.cases import EPSILON
from tests.kernels.helpers import assert_close, forced, place, poisoned

FUNCTIONS = {1: "depthwise1d", 2: "depthwise", 3: "depthwise3d"}


def bounds(magnitude, terms, dtype):
    """`assert_close`'s, for sums of so many terms whose absolute values add up to `magnitude`."""
    stored = EPSILON[np.dtype(dtype).name]
    atol = magnitude * (terms + 2) * min(stored, EPSILON["float32"])
    return {"atol": atol + 2.0**-25 * (dtype == np.float16), "rtol": stored}


@dataclass
class Form:
    """All of a convolution but its sizes. `draw` gives it random arrays."""

    layout: str
    filter: tuple
    padding: object = "same"
    stride: object = 1
    dilation: object = 1
    mode: str = "zeros"
    multiplier: int = 1
    dtype: object = np.float32
    weights: object = None  # their dtype, if it is not x's

    def __str__(self):
        return f"{self.layout}-{'x'.join(map(str, self.filter))}-{self.mode}"

    @property
    def options(self):
        names = "stride", "padding", "dilation", "layout"
        return {name: getattr(self, name) for name in names} | {"padding_mode": self.mode}

    @property
    def function(self):
        return getattr(kernels, FUNCTIONS[len(self.filter)])

    def draw(self, batch, channels, *image):
        random, outputs = np.random.default_rng(0), channels * self.multiplier
        shapes = (batch, channels, *image), (outputs, 1, *self.filter)
        if self.layout[-1] == "C":
            shapes = (batch, *image, channels), (*self.filter, outputs)
        self.x = random.standard_normal(shapes[0]).astype(self.dtype)
        self.w, self.bias = (
            random.standard_normal(shape).astype(self.weights or self.dtype)
            for shape in (shapes[1], outputs)
        )
        self.y = reference.depthwise(self.x, self.w, bias=self.bias, **self.options)
        self.dy = random.standard_normal(self.y.shape).astype(self.dtype)
        return self

    def bound(self, binder, device, *arrays):
        return BoundCall(binder, ConvOptions(**self.options), [place(a, device) for a in arrays])

    def check_forward(self, device, select):
        """The selected choices, each forced into a poisoned output."""
        size = reference.depthwise(abs(self.x), abs(self.w), bias=abs(self.bias), **self.options)
        allowed = bounds(size, math.prod(self.filter), self.dtype)
        call = self.bound(bind, device, self.x, self.w, self.bias)
        for choice in forced(call, select(call.choices())):
            label = f"{self!r} {self.x.shape} {choice.candidate} {choice.config}"
            assert_close(*call.outputs, self.y, label=label, **allowed)

    def gradients(self):
        """dx, dw and dbias, each with its bounds."""
        arrays = self.dy, self.x, self.w
        expected = reference.depthwise_backward(*arrays, **self.options)
        sizes = reference.depthwise_backward(*map(abs, arrays), **self.options)
        pixels = 32 + math.isqrt(self.dy.size // self.bias.size)  # No sum is one long chain.
        terms = math.prod(self.filter) * self.multiplier + 8, pixels, pixels
        dtypes = self.dtype, self.w.dtype, self.w.dtype
        return list(zip(expected, map(bounds, sizes, terms, dtypes), strict=True))

    def check_backward(self, device):
        """The public function, into poisoned outputs."""
        out = [poisoned(a.shape, a.dtype, device) for a in (self.x, self.w, self.bias)]
        arrays = (place(each, device) for each in (self.dy, self.x, self.w))
        with nbtune.settings(mode="off"):
            results = kernels.depthwise_backward(*arrays, **self.options, out=out, device=device)
        for name, got, own, (expected, allowed) in zip(
            ("dx", "dw", "dbias"), results, out, self.gradients(), strict=True
        ):
            assert got is own
            assert_close(got, expected, label=f"{self!r} {self.x.shape} {name}", **allowed)

    def _binder(self, make):
        def binder(layouts, options):
            dy, x, w = layouts.inputs
            problem = problem_of(x, w, None, options, [len(self.filter)])
            return make(back_end(layouts.device), problem, dy, x, w)

        return binder

    def check_transposed(self, device, select):
        """The choices for dx, with zeros for padding and one filter for each channel."""

        def make(back, problem, dy, x, w):
            bound = back.bind_problem(transposed(problem, x.shape), x, dy, w, None)
            arguments, bound.inputs = bound.arguments, [dy, x, w]
            bound.arguments = lambda outputs, given: arguments(outputs, [*given[::2], None])
            return bound

        rank, (expected, allowed) = len(self.filter), self.gradients()[0]
        flipped = np.flip(self.w, range(rank) if self.layout[-1] == "C" else range(-rank, 0))
        call = self.bound(self._binder(make), device, self.dy, self.x, flipped.copy())
        for choice in forced(call, select(call.choices())):
            label = f"{self!r} {self.x.shape} {choice.candidate} {choice.config}"
            assert_close(*call.outputs, expected, label=label, **allowed)

    def products(self, device):
        """The first of the weights' gradient's two kernels, which writes a sum for each part."""

        def make(back, problem, dy, x, w):
            bound = back.bind_products(problem, dy, x)
            arguments = bound.arguments
            bound.arguments = lambda outputs, given: arguments(outputs, given[:2])
            return bound

        return self.bound(self._binder(make), device, self.dy, self.x, self.w)
