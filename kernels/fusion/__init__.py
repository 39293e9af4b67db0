"""NumPy code in, a few of the library's own kernels out.

`_tracer` runs a function on stand-ins, and `_numpy` and `_library` turn its calls into a `_graph`.
`_grouping` divides the graph into `_steps`, `_schedule` lays out their memory, and `_launch` hands
them to the row, matmul and depthwise kernels. `_state` stores a graph as JSON.
"""

from ._fuse import fuse
from ._plan import Plan

__all__ = ["Plan", "fuse"]
