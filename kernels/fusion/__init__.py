"""NumPy code in, a few of the library's own kernels out.

`_tracer` runs a function on stand-ins, and `_numpy`, `_pytorch` and `_library` make its calls a
`_graph`. `_captured` finds what else that graph depends on. `_steps` divides it into kernels,
`_schedule` lays out their memory, and `_binding` binds them. `_state` stores a graph as JSON.
"""

from ._fuse import fuse
from ._plan import Plan

__all__ = ["Plan", "fuse"]
