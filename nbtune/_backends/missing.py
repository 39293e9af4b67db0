"""`@cuda.jit` kernels where numba-cuda is not installed: they can be defined but not launched."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .._driver import cuda_extra
from .base import Compiled, Target

if TYPE_CHECKING:
    from .._call import Meta


def no_package() -> ImportError:
    extra = cuda_extra()
    advice = f"pip install 'nbtune[{extra}]'" if extra else "run `nbtune doctor`, which sees no GPU"
    return ImportError(f"a CUDA kernel needs a GPU and numba-cuda: {advice}")


class UnlaunchableKernel(Target):
    is_kernel = is_compiled = True

    def __init__(self, dispatcher: Any) -> None:
        super().__init__(dispatcher, dispatcher.py_func)

    def compile(self, constants: Mapping[str, Any], operands: Meta) -> Compiled:
        raise no_package()
