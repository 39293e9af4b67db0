"""Depthwise convolution. See docs/depthwise.md."""

from ._depthwise import depthwise

__all__ = ["depthwise"]
