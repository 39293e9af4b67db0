"""Matrix products, with an elementwise epilogue fused in."""

from ._matmul import PRECISIONS, bind, epilogue_for, matmul
from ._plan import result_shape
from ._product import bind_product

__all__ = ["PRECISIONS", "bind", "bind_product", "epilogue_for", "matmul", "result_shape"]
