"""`@cuda.jit` kernels under `NUMBA_ENABLE_CUDASIM=1`."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .._errors import Refused
from .._source.folding import fold
from . import geometry
from .base import Compiled, Launch, Target

if TYPE_CHECKING:
    from .._call import Call, Meta
    from .._candidates import Entry

_MAX_THREADS = 1024


class SimulatedKernel(Target):
    is_kernel = is_simulated = is_compiled = True

    def __init__(self, kernel: Any) -> None:
        super().__init__(kernel, kernel.py_func)

    def compile(self, constants: Mapping[str, Any], operands: Meta) -> Compiled:
        kernel = copy.copy(self.function)
        kernel.fn = fold(self.python, constants)
        return _Simulated(kernel, [n for n in self.signature().parameters if n not in constants])


class _Simulated(Compiled):
    def __init__(self, kernel: Any, names: list[str]) -> None:
        self._kernel, self._names = kernel, names

    def prepare(self, meta: Meta, operands: Meta, call: Call, entry: Entry) -> Launch:
        grid, block, sharedmem = geometry.resolve(self._kernel.__name__, meta, call.geometry, entry)
        if block[0] * block[1] * block[2] > _MAX_THREADS:
            raise Refused(f"a block of {block} has more than {_MAX_THREADS} threads")
        if 0 in grid:
            return geometry.nothing
        configured = copy.copy(self._kernel)[grid, block, 0, sharedmem]
        return functools.partial(configured, *(operands[name] for name in self._names))
