"""`@cuda.jit` kernels that reach no GPU: under Numba's simulator, or without numba-cuda."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping
from typing import Any

from .._call import Meta, Placement
from .._errors import Refused
from .._gpu import no_package
from .._source.replacing import with_constants
from .base import Compiled, Launch, Target, nothing

_MAX_THREADS = 1024


class SimulatedKernel(Target):
    is_kernel = is_simulated = is_compiled = True

    def __init__(self, kernel: Any) -> None:
        super().__init__(kernel, kernel.py_func)

    def compile(self, constants: Mapping[str, Any], operands: Meta) -> Compiled:
        kernel = copy.copy(self.function)
        kernel.fn = with_constants(self.function, constants)
        return _Simulated(kernel, [n for n in self.signature().parameters if n not in constants])


class _Simulated(Compiled):
    def __init__(self, kernel: Any, names: list[str]) -> None:
        self._kernel, self._names = kernel, names

    def prepare(self, operands: Meta, placement: Placement) -> Launch:
        grid, block, sharedmem, _ = placement
        if block[0] * block[1] * block[2] > _MAX_THREADS:
            raise Refused(f"a block of {block} has more than {_MAX_THREADS} threads")
        if 0 in grid:
            return nothing
        configured = copy.copy(self._kernel)[grid, block, 0, sharedmem]
        return functools.partial(configured, *(operands[name] for name in self._names))


class UnlaunchableKernel(Target):
    """It can be defined, so that its module can be imported."""

    is_kernel = is_compiled = True

    def __init__(self, dispatcher: Any) -> None:
        super().__init__(dispatcher, dispatcher.py_func)

    def compile(self, constants: Mapping[str, Any], operands: Meta) -> Compiled:
        raise no_package()
