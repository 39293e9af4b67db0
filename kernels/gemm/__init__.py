"""Matrix products, with an elementwise epilogue fused in."""

from kernels.gemm._matmul import matmul

__all__ = ["matmul"]
