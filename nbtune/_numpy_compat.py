"""Lets numba-cuda 0.30 compile under NumPy 2.5.

One of its modules reads `np.row_stack`, which NumPy 2.5 removed, and no kernel compiles without
that module. The name is put back only while the module is being imported.
"""

from __future__ import annotations

import sys
from typing import Any

_MODULE = "numba.cuda.np.arrayobj"


class _Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != _MODULE or hasattr(sys.modules["numpy"], "row_stack"):
            return None
        others = (finder for finder in list(sys.meta_path) if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module
            loader.exec_module = lambda module: _execute_with_row_stack(execute, module)
        return spec


def _execute_with_row_stack(execute: Any, module: Any) -> None:
    numpy: Any = sys.modules["numpy"]
    numpy.row_stack = lambda tup: numpy.vstack(tup)
    try:
        execute(module)
    finally:
        del numpy.row_stack


def install() -> None:
    """Watch for the import. Neither Numba nor NumPy is imported here."""
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
