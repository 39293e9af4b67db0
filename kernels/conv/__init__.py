"""Depthwise convolution. See docs/depthwise.md."""

from ._depthwise import depthwise
from ._problem import ConvProblem, check_dtypes, describe, pair

__all__ = ["ConvProblem", "check_dtypes", "depthwise", "describe", "pair"]
