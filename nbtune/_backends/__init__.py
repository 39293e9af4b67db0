"""What differs between CUDA, the CPU and plain Python."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np

from .._call import Call, leaves
from .base import Compiled, Device, Launch, Target

__all__ = ["Compiled", "Device", "Launch", "Target", "device_for", "target_for"]


def target_for(function: Any) -> Target:
    """The back end for a function, told by its decorator. Imports nothing that it does not use."""
    kind = type(function)
    if kind.__name__ == "FakeCUDAKernel":
        from .simulator import SimulatedKernel

        return SimulatedKernel(function)
    if kind.__name__ == "MLIRDispatcher":
        from .mlir import MlirKernel

        return MlirKernel(function)
    if kind.__name__ == "CUDADispatcher" and not find_spec("numba_cuda"):
        from .missing import UnlaunchableKernel

        return UnlaunchableKernel(function)
    if kind.__name__ == "CUDADispatcher":
        from .cuda import CudaKernel

        return CudaKernel(function)
    if kind.__name__ == "CPUDispatcher":
        from .cpu import CpuFunction

        return CpuFunction(function)
    from .python import Launcher

    return Launcher(function)


def device_for(call: Call, targets: Sequence[Target]) -> Device:
    """The device that a call runs on and is timed by."""
    if call.on_gpu:
        from .cuda_device import CudaDevice

        on_host = any(isinstance(leaf, np.ndarray) for leaf in leaves([*call.operands.values()]))
        kinds = {target.needs_gpu for target in targets}
        return CudaDevice(call, mixed=on_host and len(kinds) > 1)
    from .host_device import HostDevice

    return HostDevice(
        simulated=any(target.is_simulated for target in targets),
        may_use_gpu=not all(target.is_compiled for target in targets),
    )
