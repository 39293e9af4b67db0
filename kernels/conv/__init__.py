"""Depthwise convolution. See docs/depthwise.md."""

from ._depthwise import ConvOptions, bind, depthwise
from ._problem import ConvProblem, check_dtypes, describe, pair

__all__ = ["ConvOptions", "ConvProblem", "bind", "check_dtypes", "depthwise", "describe", "pair"]
