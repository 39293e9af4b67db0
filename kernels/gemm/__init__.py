"""Matrix products, with an elementwise epilogue fused in."""

from ._matmul import matmul

__all__ = ["matmul"]
