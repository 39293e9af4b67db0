"""What differs between CUDA, the CPU and plain Python: compiling, launching, copying, timing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np

from .._call import Call, leaves
from .base import Compiled, Device, Launch, Target
from .python import HostDevice, Launcher

__all__ = ["Compiled", "Device", "Launch", "Target", "device_for", "target_for"]


def target_for(function: Callable[..., Any]) -> Target:
    """The back end for a function, told by its decorator. Imports nothing that it does not use."""
    classes = {base.__name__ for base in type(function).__mro__ if "numba" in base.__module__}
    if "FakeCUDAKernel" in classes:
        from .simulator import SimulatedKernel

        return SimulatedKernel(function)
    if "MLIRDispatcher" in classes:
        from .mlir import MlirKernel

        return MlirKernel(function)
    if "CUDADispatcher" in classes and not find_spec("numba_cuda"):
        from .simulator import UnlaunchableKernel

        return UnlaunchableKernel(function)
    if "CUDADispatcher" in classes:
        from .cuda import CudaKernel

        return CudaKernel(function)
    if "CPUDispatcher" in classes:
        from .cpu import CpuFunction

        return CpuFunction(function)
    return Launcher(function)


def device_for(call: Call, targets: Sequence[Target]) -> Device:
    """The device that a call runs on and is timed by."""
    if call.on_gpu:
        from .cuda_device import CudaDevice

        on_host = any(isinstance(leaf, np.ndarray) for leaf in leaves([*call.operands.values()]))
        kinds = {target.needs_gpu for target in targets}
        return CudaDevice(call.streams()[0], target_for, mixed=on_host and len(kinds) > 1)
    return HostDevice(
        simulated=any(target.is_simulated for target in targets),
        may_use_gpu=not all(target.is_compiled for target in targets),
    )
