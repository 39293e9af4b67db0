"""Depthwise convolution in one to three dimensions, and its gradients. See docs/depthwise.md."""

from ._backward import bind_backward
from ._depthwise import depthwise, depthwise1d, depthwise3d, depthwise_backward
from ._forward import bind
from ._problem import LARGEST_FILTER, ConvOptions, ConvProblem, check_dtypes, checked, describe

__all__ = [
    "LARGEST_FILTER",
    "ConvOptions",
    "ConvProblem",
    "bind",
    "bind_backward",
    "check_dtypes",
    "checked",
    "depthwise",
    "depthwise1d",
    "depthwise3d",
    "depthwise_backward",
    "describe",
]
