"""What differs between CUDA, the CPU and plain Python."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .base import Compiled, Device, Target

if TYPE_CHECKING:
    from .._call import Call

__all__ = ["Compiled", "Device", "Target", "device_for", "target_for"]


def target_for(function: Any) -> Target:
    """The back end for a function, told by its decorator. Imports nothing that it does not use."""
    kind = type(function)
    if kind.__name__ == "FakeCUDAKernel":
        from .simulator import SimulatedKernel

        return SimulatedKernel(function)
    if kind.__name__ == "CUDADispatcher":
        from .cuda import CudaKernel

        return CudaKernel(function)
    if kind.__name__ == "CPUDispatcher":
        from .cpu import CpuFunction

        return CpuFunction(function)
    from .python import Launcher

    return Launcher(function)


def device_for(call: Call, simulated: bool) -> Device:
    """The device that a call runs on and is timed by."""
    if call.on_gpu:
        from .cuda_device import CudaDevice

        return CudaDevice(call)
    from .host_device import HostDevice

    return HostDevice(simulated)
