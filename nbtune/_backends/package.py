"""The installed CUDA package for Numba: numba-cuda, or else its successor numba-cuda-mlir."""

from __future__ import annotations

import importlib
from importlib.util import find_spec
from typing import Any

from .missing import no_package

if find_spec("numba_cuda"):
    _PUBLIC = _PRIVATE = "numba.cuda"
elif find_spec("numba_cuda_mlir"):
    _PUBLIC, _PRIVATE = "numba_cuda_mlir.cuda", "numba_cuda_mlir.numba_cuda"
else:
    raise no_package()

cuda: Any = importlib.import_module(_PUBLIC)
driver: Any = importlib.import_module(f"{_PRIVATE}.cudadrv.driver").driver
