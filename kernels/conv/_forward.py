"""Binds a forward convolution of any rank to the kernels of the CPU or of CUDA."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from nbtune.library import Layout

from .._operands import Bound, Layouts, dense_unless
from ._problem import ConvProblem, check_dtypes, checked, describe
from ._spec import LAYOUTS


class Launches(Bound):
    """An operation of several kernels, which `launch(outputs, inputs, stream)` starts."""

    def __init__(
        self, outputs: Sequence[Layout], inputs: Sequence[Any], launch: Callable[..., None]
    ) -> None:
        super().__init__(outputs, inputs)
        self._launch = launch

    def launch(self, outputs: Sequence[Any], inputs: Sequence[Any], stream: int) -> None:
        self._launch(outputs, inputs, stream)


def back_end(device: int | None) -> ModuleType:
    """The module that binds problems on a device. Neither is imported until it is needed."""
    if device is None:
        from . import _cpu

        return _cpu
    from . import _cuda

    return _cuda


def problem_of(
    x: Layout, w: Layout, bias: Layout | None, options: Sequence[Any], ranks: Sequence[int]
) -> ConvProblem:
    options = checked(options, ranks)
    check_dtypes(x, w, bias)
    return describe(x.shape, x.strides, x.dtype, w.shape, bias and bias.shape, *options)


def bind(layouts: Layouts, options: Sequence[Any], ranks: Sequence[int] = tuple(LAYOUTS)) -> Bound:
    """The inputs are x, w and the bias or None, and the options are `ConvOptions`."""
    x, w, bias = layouts.inputs
    problem = problem_of(x, w, bias, options, ranks)
    out = layouts.output(problem.result_shape, x.dtype, problem.order, problem.is_dense)
    w, bias = dense_unless(False, w), bias and dense_unless(False, bias)
    if not out.size:
        return Bound([out], [x, w, bias])
    return back_end(layouts.device).bind_problem(problem, out, x, w, bias)
