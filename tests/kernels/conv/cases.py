"""Depthwise test cases, and running every choice against the reference."""

import math
from dataclasses import dataclass

import numpy as np

from benchmarks._choices import BoundCall
from kernels.conv import ConvOptions, bind
from kernels.conv._reference import depthwise as reference
from tests.kernels.helpers import assert_close, forced, place, poisoned

EPSILON = {"bfloat16": 2.0**-8, "float16": 2.0**-11, "float32": 2.0**-24, "float64": 2.0**-53}


@dataclass
class Case:
    """Random data, kept as NCHW. `layout` may also be "channels_last": NCHW in NHWC's memory."""

    shape: tuple
    filter: tuple = (3, 4)
    stride: tuple = (1, 1)
    padding: tuple | str = "same"
    dilation: tuple = (1, 1)
    multiplier: int = 1
    layout: str = "NCHW"
    dtype: object = np.float32
    biased: bool = True
    activation: str | None = None
    padding_mode: str = "zeros"

    def __post_init__(self):
        random, channels = np.random.default_rng(0), self.shape[1] * self.multiplier
        self.x = random.standard_normal(self.shape, np.float32).astype(self.dtype)
        self.w = random.standard_normal((channels, *self.filter)).astype(self.dtype)
        self.bias = random.standard_normal(channels).astype(self.dtype) if self.biased else None

    def arranged(self, images):
        """NCHW images as the caller would pass or receive them."""
        if self.layout == "NCHW":
            return images
        stored = np.ascontiguousarray(images.transpose(0, 2, 3, 1))
        return stored if self.layout == "NHWC" else stored.transpose(0, 3, 1, 2)

    def arguments(self, device):
        w = self.w.transpose(1, 2, 0).copy() if self.layout == "NHWC" else self.w[:, None]
        arrays = {"x": self.arranged(self.x), "w": w, "bias": self.bias}
        return {
            **{name: place(array, device) for name, array in arrays.items()},
            "stride": self.stride,
            "padding": self.padding,
            "dilation": self.dilation,
            "layout": "NHWC" if self.layout == "NHWC" else "NCHW",
            "activation": self.activation,
            "padding_mode": self.padding_mode,
            "device": device,
        }

    def bound(self, device, out=None, **replaced):
        given = self.arguments(device) | replaced
        options = ConvOptions(*(given[name] for name in ConvOptions._fields))
        return BoundCall(bind, options, [given["x"], given["w"], given["bias"]], [out])

    def expected(self):
        """The result, and `assert_close`'s bounds: a rounding for each addition and the store."""
        options = self.stride, self.padding, self.dilation
        result = reference(self.x, self.w, *options, self.bias, activation=self.activation)
        magnitude = reference(
            abs(self.x), abs(self.w), *options, abs(self.bias) if self.biased else None
        )
        stored = EPSILON[np.dtype(self.dtype).name]
        roundings = math.prod(self.filter) + (8 if self.activation else 2)
        atol = magnitude * roundings * min(stored, EPSILON["float32"])
        underflow = 2.0**-25 if self.dtype == np.float16 else 0
        return self.arranged(result), {"atol": self.arranged(atol) + underflow, "rtol": stored}

    def output(self, device):
        """A poisoned output in the case's layout."""
        options = self.stride, self.padding, self.dilation
        shape = reference(self.x[:1, :1], self.w[:1], *options).shape
        images = poisoned((len(self.x), len(self.w), *shape[2:]), self.dtype)
        return place(self.arranged(images), device)


def each_strategy(choices):
    """The first choice of each candidate: compile time is the tests' cost."""
    return list({choice.candidate: choice for choice in reversed(choices)}.values())


def only(candidate, config):
    return lambda choices: [c for c in choices if (c.candidate, c.config) == (candidate, config)]


def check(case, device, select=list, **replaced):
    """Force the selected choices, each into a poisoned output. Returns their names."""
    call = case.bound(device, **{"out": case.output(device), **replaced})
    expected, bounds = case.expected()
    names = []
    for choice in forced(call, select(call.choices())):
        names.append(f"{choice.candidate} {choice.config}")
        assert_close(*call.outputs, expected, label=f"{case} {names[-1]}", **bounds)
    return names
