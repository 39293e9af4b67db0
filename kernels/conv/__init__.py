"""Depthwise convolution. See docs/depthwise.md."""

from kernels.conv._depthwise import depthwise

__all__ = ["depthwise"]
